"""Labels keep their spelling from the table to the output, and a failed write is reported."""

import datetime
import json
import resource
import subprocess
import sys
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

import fastsb
from fastsb.cli import main
from fastsb.tabular import Table, split_target
from tests.helpers import ROOT

FIT = "fit t.csv --target y -q -o model --steps"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(labels):
    rows = (f"{i % len(labels) + i / 1000},{labels[i % len(labels)]}\n" for i in range(90))
    Path("t.csv").write_text("x,y\n" + "".join(rows))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("cells", "options", "labels"),
    [
        (["+", "-", ""], {}, ["+", "-"]),
        (["AS", "EU", "NA"], {}, ["AS", "EU"]),
        (["AS", "EU", "NA", ""], {"task": "classification"}, ["AS", "EU", "NA"]),
        (["?", "null", "a"], {"categorical": ["y"]}, ["?", "null", "a"]),
        (["1.1", "1.10", "1.2"], {"task": "classification"}, ["1.1", "1.10", "1.2"]),
        (["0", "1.0", "NA"], {"task": "classification"}, [0, 1]),
        (["0", "1", "NA"], {"categorical": ["y"]}, ["0", "1", "NA"]),
        (["1", "1.0", "2"], {"categorical": ["y"]}, ["1", "1.0", "2"]),
    ],
)
def test_which_cells_are_labels(cells, options, labels):
    frame = pd.DataFrame({"x": range(4 * len(cells)), "y": cells * 4})
    assert split_target(Table(frame, True), "y", **options)[1].tolist() == labels * 4


def test_a_label_that_is_taken_for_a_blank_is_named(capsys):
    write(["AS", "EU", "NA"])
    assert main(f"{FIT} 5".split()) == 0
    assert "if 'NA' is a class, name the target in --categorical" in capsys.readouterr().err


@pytest.mark.parametrize("labels", [["+", "-", "NA"], ["1.1", "1.10", "1.2"]])
def test_labels_survive_fit_evaluate_and_predict(labels, capsys):
    write(labels)
    assert main(f"{FIT} 60 --categorical y".split()) == 0
    assert [*fastsb.load("model").classes_] == labels
    capsys.readouterr()
    assert main(["evaluate", "model", "t.csv", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert (scores["rows"], scores["accuracy"]) == (90, 1)
    for name, read in (("o.csv", pd.read_csv), ("o.xlsx", pd.read_excel)):
        assert main(["predict", "model", "t.csv", "-o", name]) == 0
        found = read(name, dtype=str, keep_default_na=False)
        assert found.y.tolist() == found.prediction.tolist() == labels * 30


@pytest.fixture
def model():
    x = pd.DataFrame({"x": range(200)})
    x.to_csv("t.csv", index=False)
    fastsb.save(fastsb.SBRegressor(steps=5, width=8).fit(x, x.x), "model")


def test_unfamiliar_rows_are_named(model, capsys):
    Path("new.csv").write_text("x,note\n1,a\n,b\n9999,c\n")
    assert main(["predict", "model", "new.csv"]) == 0
    blank, far = capsys.readouterr().err.splitlines()
    assert blank.startswith("fastsb: warning: column 'x' is blank")
    assert "0 to 199, in 1 of 3 rows, from row 4" in far


@pytest.mark.parametrize("name", ["out.json", "out.XLS", "out.csv.gz"])
def test_a_name_that_promises_another_format_is_refused(name, model, capsys):
    assert main(["predict", "model", "t.csv", "-o", name]) == 1
    assert f"or .parquet file, got {name}" in capsys.readouterr().err
    assert not Path(name).exists()


def test_a_workbook_gets_real_dates_where_they_lose_nothing(model):
    Path("new.csv").write_text(
        "x,day,time,zoned,month\n1,31/12/2024,2024-01-02 03:04:05,2024-01-02T03:04Z,2024-01\n"
        "2,n/a,1850-01-01 12:00,2024-01-02T03:04Z,2024-02\n"
    )
    first = [datetime.datetime(2024, 12, 31), datetime.datetime(2024, 1, 2, 3, 4, 5)]
    for source, target in (("new.csv", "a.xlsx"), ("a.xlsx", "b.xlsx")):
        assert main(["predict", "model", source, "-o", target]) == 0
        _, *rows = (list(row[1:5]) for row in openpyxl.load_workbook(target).active.values)
        assert rows == [
            [*first, "2024-01-02T03:04Z", "2024-01"],
            ["n/a", "1850-01-01 12:00:00", "2024-01-02T03:04Z", "2024-02"],
        ]


@pytest.mark.parametrize(
    ("python", "output"),
    [
        ("-Bu", []),
        ("-B", ["-o", "out.xlsx"]),
        pytest.param("-B", [], marks=pytest.mark.full),
        pytest.param("-B", ["-o", "out.parquet"], marks=pytest.mark.full),
    ],
)
@pytest.mark.full
def test_a_full_disk_gives_one_line_and_a_failure(model, python, output, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with Path("printed").open("w") as printed:
        done = subprocess.run(
            [sys.executable, python, "-m", "fastsb", "predict", "model", "t.csv", *output],
            stdout=printed,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2048, 2048)),
            check=False,
        )
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1), done.stderr
    assert "too large" in done.stderr
    assert not [*Path().glob("out.*")]
