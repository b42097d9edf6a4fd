"""A table gives the same columns and values, however it was saved."""

import datetime
import io
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from fastsb.tabular import _grid, _workbook, read_column, read_table
from fastsb.tabular._columns import infer_column

CLEAN = """\
code,größe,city,day,price
007,1.5,Köln,2024-01-31,1200.25
012,,Zürich,2024-02-01,-3
007,2.125,Köln,,40
012,4,Zürich,2023-12-25,0.5
"""
EXPECTED = {
    "code": ("category", ("007", "012"), [1, 2, 1, 2]),
    "größe": ("number", (), [1.5, np.nan, 2.125, 4]),
    "city": ("category", ("Köln", "Zürich"), [1, 2, 1, 2]),
    "day": ("date", (), [19753, 19754, np.nan, 19716]),
    "price": ("number", (), [1200.25, -3, 40, 0.5]),
}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def dated(form):
    text = CLEAN
    for day in ("2024-01-31", "2024-02-01", "2023-12-25"):
        text = text.replace(day, datetime.date.fromisoformat(day).strftime(form))
    return text


def typed():
    return pd.read_csv(io.StringIO(CLEAN), dtype={"code": str}, parse_dates=["day"])


def workbook():
    book, file = openpyxl.Workbook(), io.BytesIO()
    sheet = book.create_sheet("sales")  # after an empty one
    sheet.append(["Sales"])
    sheet.append([])
    sheet.append([None, *EXPECTED])
    for code, *rest in typed().itertuples(index=False):
        sheet.append([None, int(code), *(None if pd.isna(cell) else cell for cell in rest)])
        sheet.cell(sheet.max_row, 2).number_format = "000"
    book.save(file)
    return file.getvalue()


SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "thousands": GERMAN.replace("1200,25", "1.200,25 €"),
    "quoted thousands": CLEAN.replace("1200.25", '"$1,200.25"'),
    "sep line": "sep=;\n" + GERMAN,
    "ctrl-z": CLEAN + "\x1a",
    "doubled carriage returns": CLEAN.replace("\n", "\r\r\n"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "title": "Sales, 2024\n\n" + CLEAN,
    "padded title": "Sales;;;;\n;;;;\n" + GERMAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,,\n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "spaces and case": CLEAN.replace(",", " , ").replace("city", "CITY"),
    "header twice": CLEAN.replace("007,2", CLEAN.splitlines()[0] + "\n007,2"),
    **{blank: CLEAN.replace(",,", f",{blank},") for blank in ("NA", "n/a", "NULL", "?", "#N/A")},
    **{form: dated(form) for form in ("%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d %b %Y")},
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")},
    "xlsx": workbook(),
    "parquet": typed().to_parquet(),
}


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        (tmp_path / "table").write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_table(tmp_path / "table", **options)

    return read


def values(table, name):
    i = table.find(name, "the column")
    column = infer_column(table, i, np.ones(len(table)))
    return column, read_column(table, i, column)


@pytest.mark.parametrize("form", SAVED)
def test_as_people_save_it(read, form):
    table = read(SAVED[form])
    assert len(table.names) == len(EXPECTED)
    for name, (kind, levels, expected) in EXPECTED.items():
        column, found = values(table, name)
        assert (column.kind, column.levels) == (kind, levels)
        assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("cells", "message", "given", "expected"),
    [
        (["7", "1,234"], "row 4: '1,234' may have decimals or thousands", {"decimal": ","}, 1.234),
        (["7", "1.234"], "row 4: '1.234' may have decimals or thousands", {"decimal": ","}, 1234),
        (["1/1/70", "2/1/1970"], "row 4: '2/1/1970' may have the day or", {"dates": "mdy"}, 31),
        (["1.5", "2,5"], "row 4: '2,5' is not written like '1.5' in row 2", None, None),
        (["2024-01-01", "2024-02-30"], "row 4: '2024-02-30' is not a date", None, None),
        (["1", "2", "3", "4", "5", "6o"], "row 12: '6o' is not a number", None, None),
    ],
)
def test_what_is_doubtful_names_its_column_and_row(read, cells, message, given, expected):
    table = read("a;b\n" + "\n\n".join(f"x;{cell}" for cell in cells))
    with pytest.raises(ValueError, match=f"column 'b', {message}"):
        values(table, "b")
    if given:
        table.given = given
        assert values(table, "b")[1][-1] == expected


def test_one_column_with_decimal_commas(read):
    assert values(read("a\n1,5\n2,25\n"), "a")[1].tolist() == [1.5, 2.25]


def test_a_total_and_a_short_row_are_reported(read):
    with pytest.warns(UserWarning, match="row 6 is a total"):
        assert len(read(CLEAN + "Total,,,,1237.75\n")) == 4
    with pytest.warns(UserWarning, match="from row 6, have fewer cells"):
        assert np.isnan(values(read(CLEAN + "007,3"), "price")[1][-1])


def zipped():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("table.csv", CLEAN)
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "a header and at least one row"),
        ("a,b\n", "a header and at least one row"),
        (CLEAN + "007,1,5,Köln,,3\n", "row 6 has 6 cells and the header has 5"),
        (CLEAN.replace("Zürich", '"Zürich', 1), "row 3 cannot be split"),
        (bytes(range(256)) * 3, "is not text"),
        (CLEAN * 30 + "1,\0,,,\n", "row 151 has NUL bytes"),
        (b"\xd0\xcf\x11\xe0", r"an \.xls"),
        (zipped(), "not a whole xlsx"),
        (workbook()[:900], "not a whole xlsx"),
        (typed().to_parquet()[:900], "not a whole Parquet"),
        ("a,b\n" + "\n" * 5_000_001, "at most 5,000,000 rows"),
        (("1," * 2000 + "1\n") * 2, "at most 2,000 columns"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and "\n" not in value else "",
)
def test_what_is_no_table(read, data, message):
    with pytest.raises(ValueError, match=f"table: .*{message}"):
        read(data)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "table").open("wb") as file:
        file.truncate(1 << 36)  # sparse
    with pytest.raises(ValueError, match="at most 1,024 MiB, got 65,536"):
        read_table(tmp_path / "table")


def test_the_limits_hold_for_every_format(read, monkeypatch):
    monkeypatch.setitem(_grid._SIZE_LIMITS, "cells", 19)
    for form in ("clean", "xlsx", "parquet"):
        with pytest.raises(ValueError, match="at most 19 cells"):
            read(SAVED[form])
    monkeypatch.setattr(_workbook, "_MOST_UNPACKED_BYTES", 1000)
    with pytest.raises(ValueError, match="a workbook, unpacked, must be at most"):
        read(SAVED["xlsx"])


def test_sheets(read):
    with pd.ExcelWriter(file := io.BytesIO()) as book:
        typed().to_excel(book, sheet_name="old", index=False)
        typed()[:2].to_excel(book, sheet_name="new", index=False)
    with pytest.warns(UserWarning, match="reading the sheet 'old'"):
        assert len(read(file.getvalue())) == 4
    assert len(read(file.getvalue(), sheet="new")) == 2
    with pytest.raises(ValueError, match="one of 'old', 'new'; got 'other'"):
        read(file.getvalue(), sheet="other")


def test_a_cover_sheet_is_passed_over(read):
    with pd.ExcelWriter(file := io.BytesIO()) as book:
        pd.DataFrame({"Report": ["Exported in May"]}).to_excel(
            book, sheet_name="cover", index=False
        )
        typed().to_excel(book, sheet_name="data", index=False)
    with pytest.warns(UserWarning, match="reading the sheet 'data'"):
        assert len(read(file.getvalue())) == 4


@pytest.mark.parametrize("row", ["\ufeff", "\u200b, ,\ufeff", "\ufeff \ufeff"])
def test_a_row_of_invisible_characters_is_empty(tmp_path, row):
    (path := tmp_path / "table.csv").write_text(f"a,b\n1,2\n{row}\n3,4\n", encoding="utf-8")
    assert read_table(path).frame.to_numpy().tolist() == [["1", "2"], ["3", "4"]]


@pytest.mark.parametrize("delimiter", ";\t")
def test_commas_in_every_name_and_number_are_no_delimiter(read, delimiter):
    table = read("price, €;size, m²\n12,62;6,52\n-113,12;25,89\n".replace(";", delimiter))
    assert values(table, "size, m²")[1].tolist() == [6.52, 25.89]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_accent_comes_late(read, encoding):
    table = read(("BMI,city\n" + "21.5,Bern\n" * 40_000 + "22,Zürich\n").encode(encoding))
    assert table.frame.iloc[-1].tolist() == ["22", "Zürich"]
