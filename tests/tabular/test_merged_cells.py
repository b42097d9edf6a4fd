"""A worksheet with merged cells reads as it looks."""

import io
import zipfile

import openpyxl
import pandas as pd
import pytest

from fastsb.tabular import _workbook, read_table, split_target, write_table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
_ = None
BODY = [["north", 1.5, 2.5, 10], ["south", 3.5, 0.5, 20], ["north", 2.0, 4.5, 35]]


@pytest.fixture
def read(tmp_path):
    def read(rows, ranges, **options):
        """The ranges go straight into the XML, as openpyxl would visit each of their cells."""
        book, plain = openpyxl.Workbook(), io.BytesIO()
        for row in rows:
            book.active.append(row)
        book.save(plain)
        listed = "".join(f'<mergeCell ref="{cells}"/>' for cells in ranges.split())
        tail = f"</sheetData><mergeCells>{listed}</mergeCells>".encode()
        with zipfile.ZipFile(plain) as source, zipfile.ZipFile(tmp_path / "t.xlsx", "w") as merged:
            for name in source.namelist():
                merged.writestr(name, source.read(name).replace(b"</sheetData>", tail))
        return read_table(tmp_path / "t.xlsx", **options)

    return read


def cells(table):
    return table.frame.to_numpy().tolist()


@pytest.mark.parametrize(
    ("rows", "ranges", "expected"),
    [
        ([["x", 1, 2], [_, 3, 4], ["y", 5, 6]], "A2:A3", [["x", 1, 2], ["x", 3, 4], ["y", 5, 6]]),
        ([["x", 1, _], ["y", 3, 4]], "B2:C2", [["x", 1, 1], ["y", 3, 4]]),
        ([["x", 1], ["y"], ["z", 5, 6]], "B2:C3", [["x", 1, 1], ["y", 1, 1], ["z", 5, 6]]),
        ([["x", 1, 2], ["hidden", 3, 4]], "A2:A3", [["x", 1, 2], ["x", 3, 4]]),
        ([["x", 1, 2], [_, 3, 4], [_, 5, 6]], "A3:A4", [["x", 1, 2], [_, 3, 4], [_, 5, 6]]),
        ([["x", 1, 2], [], ["y", 3, 4]], "A2:A3 B2:B3 C2:C3", [["x", 1, 2], ["y", 3, 4]]),
        ([["x", 1, 2], ["y", 3]], "C2:XFD1048576", [["x", 1, 2], ["y", 3, 2]]),
    ],
    ids=["down", "across", "block", "hidden", "blank", "tall record", "huge"],
)
def test_a_value_counts_for_all_its_cells(read, rows, ranges, expected):
    table = read([["a", "b", "c"], *rows], ranges)
    assert (table.names, cells(table)) == (["a", "b", "c"], expected)


@pytest.mark.parametrize(
    ("header", "ranges", "names"),
    [
        ([["Report"], [], ["site", "w", "h", "y"]], "A1:D2", "site|w|h|y"),
        ([["Report"], ["site", "w", "h", "y"]], "A1:XFD1", "site|w|h|y"),
        ([["Report", _, _, "May"], ["site", "w", "h", "y"]], "A1:C1", "site|w|h|y"),
        ([["site", "size", _, "y"]], "B1:C1", "site|size|size_2|y"),
        ([["site", "size"]], "B1:D1", "site|size|size_2|size_3"),
        ([["site", "size", _, "y"], [_, "w", "h"]], "A1:A2 B1:C1 D1:D2", "site|w|h|y"),
        ([["site", "size", _, "y"], [_, "w", "h"]], "B1:C1", "site|w|h|y"),
        ([[_, "size"], ["site", "w", "h", "y"]], "B1:C1", "site|w|h|y"),
        ([["site", "sales"], [_, 2021, 2022, 2023]], "A1:A2 B1:D1", "site|2021|2022|2023"),
        ([["old", _, "new"], ["site", "w", "w", "y"]], "A1:B1 C1:D1", "site|old w|new w|y"),
        ([["site", "w", "h", "y"], [_, "cm", "cm"]], "A1:A2 D1:D2", "site|w cm|h cm|y"),
        ([["site", "w", "h", "y"], []], "A1:A2 B1:B2 C1:C2 D1:D2", "site|w|h|y"),
    ],
)
def test_titles_and_headers(read, header, ranges, names):
    table = read(header + BODY, ranges)
    assert (table.names, cells(table)) == (names.split("|"), BODY)


def test_a_column_is_also_found_with_its_group(read):
    table = read([[_, "size"], ["site", "w", "h", "y"], *BODY], "B1:C1")
    assert table.find("size h", "the column") == table.find("h", "the column") == 2


@pytest.mark.parametrize("header", [True, False])
def test_columns_that_only_widen_another_are_none(read, header):
    rows = [["a", _, "b"]] * header + [["x", _, 1], ["y", _, 2]]
    assert cells(read(rows, "A1:B1 A2:B2 A3:B3", header=header)) == [["x", 1], ["y", 2]]


def test_a_heading_or_a_note_across_the_table_is_no_row(read):
    rows = [["site", "w", "h", "y"], ["First half"], *BODY, ["Source: a survey"]]
    with pytest.warns(UserWarning, match="2 rows, from row 2, hold only a merged heading"):
        assert cells(read(rows, "A2:D2 A6:C6")) == BODY


def test_a_merged_target_labels_every_row_and_is_written_in_each(read, tmp_path):
    table = read([["x", "grade"], [1, "good"], [2], [3, "bad"], [4]], "B2:B3 B4:B5")
    labels = ["good", "good", "bad", "bad"]
    assert split_target(table, "grade")[1].tolist() == labels
    write_table(table, pd.DataFrame({"prediction": labels}), tmp_path / "out.xlsx")
    assert pd.read_excel(tmp_path / "out.xlsx").grade.tolist() == labels


def test_overlapping_ranges_are_refused(read):
    with pytest.raises(ValueError, match="merged ranges overlap in row 3"):
        read([["site", "w", "h", "y"], *BODY], "B2:B4 A3:C3")


def test_merged_text_counts_towards_the_limit(read, monkeypatch):
    monkeypatch.setattr(_workbook, "_MOST_CHARACTERS", 1 << 20)
    with pytest.raises(ValueError, match="unpacked, must be at most 1 MiB"):
        read([["n", "a", "b"], [0, "x" * 30_000], *([n] for n in range(20))], "B2:C22")
