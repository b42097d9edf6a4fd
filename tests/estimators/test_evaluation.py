"""What the commands do, done in Python."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from sklearn import metrics

from fastsb import SBClassifier, SBRegressor
from fastsb.cli import main
from fastsb.estimators import evaluate
from fastsb.tabular import read_table, split_target, write_table
from tests.estimators.data import QUICK, band, classifier, houses, plane, regressor

X, PRICE = houses(60, seed=1)


def test_a_regression_has_one_score_however_its_rows_are_passed(tmp_path):
    model, weights = regressor(), np.arange(60) % 3
    frame = X.assign(price=PRICE, w=weights)
    frame.to_csv(tmp_path / "test.csv", index=False)
    found = evaluate(model, X, PRICE, sample_weight=weights)
    rmse = np.sqrt(np.average((model.predict(X) - PRICE) ** 2, weights=weights))
    assert (found.task, found.rows) == ("regression", 40)
    assert found.scores["fastsb"]["rmse"] == pytest.approx(rmse)
    table = read_table(tmp_path / "test.csv")
    assert evaluate(model, frame, sample_weight="w") == found
    assert evaluate(model, table, "price", sample_weight="w") == found
    assert evaluate(model, table, PRICE.to_list(), sample_weight=weights) == found
    assert len(table) == 60


def test_a_classifier_beside_the_baselines(tmp_path):
    x, price = houses(400)
    model, labels = classifier(), band(PRICE)
    found = evaluate(model, X, labels, train=(x, band(price)), plot=tmp_path / "checks.png")
    assert found.scores["fastsb"]["accuracy"] == pytest.approx(model.score(X, labels))
    assert [*found.scores] == ["fastsb", "linear", "boosted_trees", "constant"]
    assert [scores["accuracy"] > 0.8 for scores in found.scores.values()] == [1, 1, 1, 0]
    assert_array_equal(found.confusion, metrics.confusion_matrix(labels, model.predict(X)))
    auc = metrics.roc_auc_score(labels, model.predict_proba(X), multi_class="ovr")
    assert found.scores["fastsb"]["auc"] == pytest.approx(auc)
    assert (tmp_path / "checks.png").read_bytes().startswith(b"\x89PNG")


def test_a_rare_class_beside_always_saying_no():
    (x, y), (new, truth) = plane(100), plane(200, seed=1)
    model, labels = SBClassifier(**QUICK).fit(x, y > 2.5), truth > 2.5
    scores, rate = evaluate(model, new, labels).scores, labels.mean()
    precision = metrics.average_precision_score(labels, model.predict_proba(new)[:, 1])
    assert scores["fastsb"]["average_precision"] == pytest.approx(precision)
    constant = [scores["constant"][name] for name in ("accuracy", "auc", "average_precision")]
    assert constant == pytest.approx([1 - rate, 0.5, rate])
    assert "auc" not in evaluate(model, new[~labels], labels[~labels]).scores["fastsb"]


def test_arrays_and_what_is_refused():
    x, y = plane(60)
    model = SBRegressor(**QUICK).fit(x, y)
    rmse = np.sqrt(np.mean((model.predict(x) - y) ** 2))
    assert evaluate(model, x, y).scores["fastsb"]["rmse"] == pytest.approx(rmse)
    for arguments, message in [
        ((np.c_[y, x], y), "X has 4 features"),
        ((x, y[1:]), "inconsistent numbers"),
        ((x,), "without a name"),
    ]:
        with pytest.raises(ValueError, match=message):
            evaluate(model, *arguments)
    with pytest.raises(TypeError, match="must be an SBRegressor"):
        evaluate("model.fastsb", x, y)


def test_the_public_functions_give_what_the_commands_do(tmp_path, capsys):
    path, saved = tmp_path / "houses.csv", str(tmp_path / "model")
    X.assign(price=PRICE).to_csv(path, index=False)
    flags = ["--target", "price", "--ignore", "id", "--categorical", "rooms", "--steps", "20", "-q"]
    assert main(["fit", str(path), "-o", saved, *flags]) == 0
    capsys.readouterr()
    assert main(["predict", saved, str(path)]) == 0
    table, output = read_table(path), io.StringIO()
    rows = split_target(table, "price", ignore=["id"], categorical=["rooms"])
    model = SBRegressor(steps=20, random_state=0).fit(*rows)
    write_table(table, added := model.predict_frame(table), output)
    assert output.getvalue() == capsys.readouterr().out
    assert_array_equal(added[["lower", "upper"]], model.predict_interval(table))
    with pytest.raises(ValueError, match="the table's 60 rows, got 1"):
        write_table(table, pd.DataFrame({"a": [1]}), output)


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas], ids=["polars", "arrow"])
def test_other_libraries_frames(convert):
    assert_array_equal(regressor().predict(convert(X)), regressor().predict(X))
