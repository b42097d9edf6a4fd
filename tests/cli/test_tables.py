import io
import json
import re
from pathlib import Path

import matplotlib.image
import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats

import fastsb
from fastsb.cli import main
from fastsb.tabular import Table, split_target
from tests.estimators.data import band, classifier, houses, regressor

FIT = "fit train.csv --target price -o new --steps 10"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, (x, y) in {"train": houses(400), "test": houses(300, seed=1)}.items():
        x.assign(price=y, band=band(y)).to_csv(f"{name}.csv", index=False)
    fastsb.save(regressor(), "prices")
    fastsb.save(classifier(), "bands")


@pytest.fixture
def run(capsys):
    def run(command):
        assert main(command.split()) == 0
        return capsys.readouterr()

    return run


def test_fit_reports_and_equals_the_python_estimator(run):
    shown, progress = run(f"{FIT} --ignore band --seed 3")
    assert re.search(r"price \(regression.*400 rows", shown)
    assert re.search(
        r"id +ignored.*\n +area +number\n +city +category \(3 levels\)\n +sold +date", shown
    )
    assert re.search(r"Held out: RMSE .* coverage 0\.\d+\nPredicts: numbers .*\nDepth: \d", shown)
    assert re.search(r"Importance:\n +area +\d+%", shown)
    assert "at length" in progress
    x, y = houses(400)
    expected = fastsb.SBRegressor(steps=10, random_state=3).fit(x, y).predict(x)
    assert_allclose(pd.read_csv(io.StringIO(run("predict new train.csv").out)).prediction, expected)


def test_groups_time_ranges_and_several_targets(run):
    flags = "--target area --group city --time sold --range 0:9999 --ignore band -q"
    shown, warned = run(f"{FIT} {flags}")
    assert shown.count("Held out (later rows): RMSE") == shown.count("from 0 up to 9999") == 2
    assert "only 3 groups" in warned
    found = pd.read_csv(io.StringIO(run("predict new test.csv --quantiles 0.05 0.5").out))
    assert_allclose(found["area_quantile_0.05"], found.area_lower)
    report = json.loads(run("evaluate new test.csv --target area --json").out)
    assert report["rmse"] == pytest.approx(
        np.sqrt(np.mean((found.area_prediction - found.area) ** 2))
    )


def test_sets_and_the_confusion_matrix(run):
    found = pd.read_csv(io.StringIO(run("predict bands test.csv --sets --level 0.98").out))
    assert (found.filter(like="in_set_") == classifier().predict_set(houses(300, 1)[0], 0.98)).all(
        axis=None
    )
    hits = ((found.band == "high") & (found.prediction == "high")).sum()
    assert re.search(
        rf"AUC.*\nconstant .*predicted +high +low +mid\nhigh +{hits} ",
        run("evaluate bands test.csv").out,
        re.S,
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict bands test.csv --quantiles 0.5", "--quantiles is not for a classifier"),
        ("predict prices test.csv --sets", "--sets is not for a regression"),
        (f"{FIT} --class-weight balanced", "--class-weight is not for a regression"),
        (f"{FIT} --target band", "the targets must be of one task"),
    ],
)
def test_a_flag_of_the_other_task(command, message, capsys):
    assert main(command.split()) != 0
    assert message in capsys.readouterr().err


def test_predictions_are_printed_in_an_ascii_locale(monkeypatch):
    houses(3)[0].assign(note="Köln 概").to_csv("notes.csv", index=False)
    with open("shown.csv", "w", encoding="ascii") as file, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", file)
        assert main(["predict", "prices", "notes.csv"]) == 0
    assert pd.read_csv("shown.csv").note.tolist() == ["Köln 概"] * 3


def test_a_messy_table_gives_the_same_model(run):
    run(f"{FIT} -q")
    frame = pd.read_csv("train.csv", dtype={"id": str}, parse_dates=["sold"])
    text = frame.rename(columns=lambda name: f" {name.upper()} ").to_csv(
        sep=";",
        decimal=",",
        na_rep="n/a",
        date_format="%d/%m/%Y",
        index=False,
        lineterminator="\r\n",
    )
    Path("messy.csv").write_bytes(f"Sales\r\n\r\n{text};;\r\n".encode("utf-16"))
    assert run("fit messy.csv --target price -o messy --steps 10 -q").err == (
        "fastsb: warning: fit ignores 1 of 7 columns: 'ID' (identifier or free text)\n"
    )
    assert run("predict messy test.csv") == run("predict new test.csv")


@pytest.mark.parametrize(
    ("y", "task", "kind"),
    [
        (["a", "b", "c"] * 4, None, "category"),
        ([-1, 1] * 6, None, "category"),
        ([0, 1, 2] * 4, None, "category"),
        ([0, 1, 2] * 4, "regression", "number"),
        ([3, 4, 5] * 4, None, "number"),
        ([0.5, 4, 5] * 4, "classification", "category"),
        ([*range(12)], None, "number"),
    ],
)
def test_the_task(y, task, kind):
    assert (
        split_target(Table(pd.DataFrame({"x": range(12), "y": y})), "y", task=task)[0].target.kind
        == kind
    )


def test_weights_categories_and_blank_targets(run):
    frame = pd.read_csv("train.csv").assign(n=np.arange(400) % 2)
    frame.assign(band=frame.band.mask(frame.index < 4)).to_csv("train.csv", index=False)
    shown, warned = run(
        "fit train.csv --target band -o new --steps 5 -q --weight n --categorical rooms"
    )
    assert re.search(r"classification, 3 classes.*198 rows.*rooms +category.*accuracy", shown, re.S)
    assert warned.splitlines() == [
        "fastsb: warning: 4 of 400 rows have no 'band' and are left out, from row 2",
        "fastsb: warning: fit ignores 1 of 7 columns: 'id' (identifier)",
    ]


def test_predict_matches_by_name_and_keeps_the_table(run):
    x, _ = houses(30, seed=2)
    x = x.assign(city=x.city.mask(x.index == 3, "Oslo"))[::-1]
    x.iloc[:, ::-1].rename(columns=str.title).assign(note="NA").to_csv("new.csv", index=False)
    run("predict prices new.csv -o out.csv --level 0.5")
    before, after = (
        pd.read_csv(f, dtype=str, keep_default_na=False) for f in ("new.csv", "out.csv")
    )
    assert [*after] == [*before, "prediction", "std", "lower", "upper"]
    assert after[[*before]].equals(before)
    expected = *regressor().predict(x, return_std=True), regressor().predict_interval(x, 0.5)
    assert_allclose(after.iloc[:, -4:].astype(float), np.column_stack(expected))

    run("predict bands new.csv -o out.xlsx")
    after = pd.read_excel("out.xlsx")
    assert after.prediction.tolist() == classifier().predict(x).tolist()
    assert_allclose(after.probability_low, classifier().predict_proba(x)[:, 1])


def test_evaluate_a_regression(run):
    report = json.loads(run("evaluate prices test.csv --train train.csv --plot p.png --json").out)
    x, y = houses(300, seed=1)
    predictive = regressor().predict_dist(x)
    assert report["rmse"] == pytest.approx(np.sqrt(np.mean((predictive.mean() - y) ** 2)))
    assert report["log_likelihood"] == pytest.approx(predictive.logpdf(y).mean())
    a, b = np.split(predictive.sample(2000, random_state=0), 2)
    assert report["crps"] == pytest.approx(
        np.mean(abs(a - y.to_numpy()) - abs(a - b) / 2), rel=0.01
    )
    linear, trees, constant = report["baselines"].values()
    assert constant["rmse"] == pytest.approx(y.std(), rel=0.02)
    assert linear["log_likelihood"] == pytest.approx(-stats.norm(0, 90).entropy(), abs=0.1)
    assert linear["rmse"] < trees["rmse"] < 160
    assert all(0.85 < scores["coverage"] < 0.96 for scores in (report, linear, trees))
    assert matplotlib.image.imread("p.png").std() > 0.05


def test_evaluate_a_classifier(run):
    shown = run("evaluate bands test.csv --train train.csv --plot p.svg").out
    assert re.search(r"300 rows +accuracy +log-likelihood +Brier score +ECE", shown)
    accuracies = re.findall(r"\n(?:fastsb|linear|boosted trees) +([\d.]+)", shown)
    assert [float(accuracy) > 0.85 for accuracy in accuracies] == [True] * 3
    pd.read_csv("test.csv").assign(band="new").to_csv("test.csv")
    shown, warned = run("evaluate bands test.csv --json")
    assert json.loads(shown)["accuracy"] == 0
    assert "row 2: 'new' is none of the model's classes" in warned


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{FIT} --target prise", "'prise' is not in the table; did you mean 'price'"),
        (f"{FIT} --target sold", "holds dates"),
        (f"{FIT} --target city --task regression", "column 'city', row 2: .* is not a number"),
        (f"{FIT} --weight rooms", "column 'rooms', row 7: '' is not a weight"),
        (f"{FIT} --ignore area city sold rooms garden band", "a column to learn from"),
        (f"{FIT} -o train.csv", "must not be one of the inputs"),
        (f"{FIT} -o train.csv/model", "a folder that can be written to"),
        ("fit twice.csv --target y -o new", "columns 1 and 2 both have that name"),
        ("predict prices twice.csv -o new", "the model's column 'area' is not in the table"),
        ("predict prices missing.csv -o new", "No such file"),
        ("predict prices test.csv -o new --level 90", "--level must be between 0 and 1"),
        ("predict test.csv prices -o new", "not a fastsb model file"),
        ("predict network test.csv -o new", "must be an estimator"),
        ("evaluate prices test.csv --plot new", "the figure's extension"),
        ("evaluate prices test.csv --train twice.csv", "the training table: .* nor is any other"),
        ("compress prices --validation test.csv -o new", "holds an estimator"),
    ],
)
def test_an_error_is_one_line_and_changes_nothing(capsys, command, message):
    Path("new").write_text("old")
    Path("twice.csv").write_text("a,a,y\n1,2,3\n4,5,6\n")
    fastsb.save(torch.nn.Linear(1, 1), "network")
    before = {file: file.read_bytes() for file in Path().iterdir()}
    assert main(command.split()) == 1
    assert re.fullmatch(f"fastsb: .*{message}.*\n", capsys.readouterr().err)
    assert {file: file.read_bytes() for file in Path().iterdir()} == before


def test_a_usage_error_is_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["fit", "train.csv", "-o", "new"])
    assert re.fullmatch("fastsb: .*required: --target.*\n", capsys.readouterr().err)


@pytest.mark.full
def test_an_estimator_is_exported_but_not_compressed(run, capsys):
    size = json.loads(run("export bands -o bands.onnx --json").out)["bytes"]
    assert Path("bands.onnx").stat().st_size == size
    assert "probabilities" in [output.name for output in onnx.load("bands.onnx").graph.output]
    for command, message in (
        ("export bands -o bands.onnx --shape 3", "leave out --validation and --shape"),
        ("compress bands -o bands.onnx --validation test.csv", "holds an estimator"),
    ):
        assert main(command.split()) == 1
        assert message in capsys.readouterr().err
    assert Path("bands.onnx").stat().st_size == size


def test_tables_without_a_header(run, capsys):
    frame = pd.read_csv("train.csv")[["area", "price", "city"]]
    frame.to_csv("bare.csv", header=False, index=False)
    frame.drop(columns="price").to_csv("inputs.csv", header=False, index=False)
    assert "400 rows" in run("fit bare.csv --no-header --target 2 -o new --steps 10 -q").out
    whole, inputs = (
        pd.read_csv(io.StringIO(run(f"predict new {name}.csv --no-header").out))
        for name in ("bare", "inputs")
    )
    assert [*inputs.columns[:3]] == ["column_1", "column_3", "prediction"]
    pd.testing.assert_frame_equal(whole.drop(columns="column_2"), inputs)
    report = json.loads(run("evaluate new bare.csv --no-header --train bare.csv --json").out)
    assert report["rmse"] == pytest.approx(np.sqrt(np.mean((whole.prediction - frame.price) ** 2)))
    for command, message in {
        "fit bare.csv --target 2 -o new": "looks like data",
        "predict prices bare.csv": "if that is data, pass --no-header",
        "predict new bare.csv": "pass --no-header",
        "predict new train.csv": "named by position",
        "evaluate new inputs.csv --no-header": "the target 'column_2' is not in the table",
    }.items():
        assert main(command.split()) == 1
        assert message in capsys.readouterr().err


def test_a_model_with_names_reads_a_table_without_them(run):
    pd.read_csv("test.csv", dtype=str).drop(columns="band").to_csv(
        "bare.csv", header=False, index=False
    )
    bare = run(f"evaluate prices bare.csv --no-header --target {len(regressor().columns_) + 1}")
    assert bare.out == run("evaluate prices test.csv --target price").out
