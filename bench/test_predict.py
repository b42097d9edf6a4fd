"""Prediction with a trained `MLP`, and large table files."""

import pandas as pd
import pytest
import torch

import fastsb
from bench import jobs
from bench.rivals import inference
from bench.workloads import relative_error
from fastsb.cli import main as command
from fastsb.models import MLP
from fastsb.tabular import read_table
from fastsb.training import GaussianLikelihood, fit, predict

TABLE_ROWS = 300_000


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    model, likelihood = MLP(8), GaussianLikelihood()
    fit(model, likelihood, *jobs.kin8nm(), seed=0, progress=False)
    return model, likelihood


@pytest.fixture(scope="module")
def csv_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "table.csv"
    jobs.table(TABLE_ROWS).to_csv(path, index=False)
    return path


def new_rows(count):
    x, _ = jobs.kin8nm()
    return x[torch.randint(len(x), (count,))]


@pytest.mark.parametrize(("name", "rows"), [("one row", 1), ("100,000 rows", 100_000)])
@torch.no_grad()
def test_eval(race, trained, name, rows):
    model, x = trained[0], new_rows(rows)
    modules, tuned = inference.modules(model), inference.tuned(model)
    contenders = {
        "fastsb": lambda: model(x),
        "A plain torch net of that depth": lambda: modules(x),
        "The same, folded, in blocks and on oneDNN": lambda: tuned(x),
    }
    outputs = race("prediction", f"`eval()` of an `MLP`, {name}", contenders)
    for output in outputs.values():  # The rivals leave out the faint layers past the depth.
        torch.testing.assert_close(output, outputs["fastsb"], atol=0.05, rtol=0)


@torch.no_grad()
def test_interval(race, trained):
    x, modules = new_rows(100_000), inference.modules(trained[0])
    contenders = {
        "fastsb": lambda: sum(predict(*trained, x).interval()) / 2,
        "One pass of a plain torch net": lambda: modules(x)[:, 0],
    }
    results = race("costs", "`predict(...).interval()`, 100,000 rows, 100 samples", contenders)
    assert relative_error(*results.values()) < 0.1


def test_read_table(race, csv_file):
    contenders = {
        "fastsb": lambda: len(read_table(csv_file).frame),
        "`pandas.read_csv`": lambda: len(pd.read_csv(csv_file)),
    }
    rows = race("costs", f"`read_table`, {TABLE_ROWS:,} rows of 12 columns", contenders)
    assert set(rows.values()) == {TABLE_ROWS}


def test_predict_command(race, csv_file, tmp_path):
    train, frame = jobs.table(1000, seed=1), pd.read_csv(csv_file).drop(columns="y")
    model = fastsb.SBRegressor(random_state=0).fit(train.drop(columns="y"), train["y"])
    fastsb.save(model, tmp_path / "model")
    arguments = ["predict", str(tmp_path / "model"), str(csv_file), "-o", str(tmp_path / "out.csv")]
    rival = "`predict` in Python"
    contenders = {"fastsb": lambda: command(arguments), rival: lambda: model.predict(frame)}
    results = race("costs", f"`fastsb predict` after start-up, {TABLE_ROWS:,} rows", contenders)
    written = pd.read_csv(tmp_path / "out.csv", usecols=["prediction"])["prediction"]
    assert abs(written - results[rival]).max() < 1e-3
