import math

import numpy as np
import pytest

from fastsb.datasets import Split
from fastsb.experiments.runner import JobState
from fastsb.experiments.studies import uci
from fastsb.experiments.studies._data import load_table
from fastsb.experiments.studies._search import between, budgets, search
from fastsb.experiments.studies.fitting import TrainingSet, hold_out, train

SPACE = {"lr": between(1e-4, 1.0, 0.5), "depth": between(1, 40, 5, log=False)}


def test_budgets_are_thirds():
    assert budgets(200, 2000) == [222, 666, 2000]
    assert (budgets(1, 9), budgets(1, 3), budgets(2, 5)) == ([1, 3, 9], [1, 3], [5])


@pytest.mark.parametrize("pruner", ["hyperband", "halving"])
def test_a_search_starts_at_the_defaults_prunes_and_repeats_itself(pruner):
    calls = []

    def objective(values, budget):
        calls.append((values, budget))
        loss = abs(math.log(values["lr"] / 0.01)) + 1 / budget
        return None if values["lr"] > 0.3 else loss, budget - 1

    best = search(objective, SPACE, [2, 6, 18], 30, pruner, seed=3)
    assert calls[0] == ({"lr": 0.5, "depth": 5}, 2)
    assert 0.005 < best["values"]["lr"] < 0.02
    assert best["epochs"] == 17
    assert best["epochs_spent"] == sum(budget for _, budget in calls) < 30 * 26 * 0.7
    assert search(objective, SPACE, [2, 6, 18], 30, pruner, seed=3) == best


def test_a_search_in_which_all_diverge_says_so():
    with pytest.raises(FloatingPointError, match="all 3 trials diverged"):
        search(lambda values, budget: (None, budget), SPACE, [1], 3, "halving", 0)


def test_the_search_never_sees_a_test_row(tmp_path, monkeypatch):
    job, data = uci.jobs("quick")[1], load_table("diabetes", 0)
    results = []
    for i, split in enumerate([data, Split(*data[:2], -data.x_test, -data.y_test)]):
        monkeypatch.setattr(uci, "load_table", lambda *_, split=split: split)
        results.append(job.task(job.settings, job.seed, JobState(tmp_path / str(i), "cpu")))
    assert results[0]["search"] == results[1]["search"]
    assert results[0]["rmse"] < results[1]["rmse"]
    assert np.array_equal(hold_out(data, 0.15).y_test, data.y_train[-60:])


def test_scores_are_in_the_targets_units():
    data, scores = load_table("diabetes", 0), []
    recipe = {"method": "ensemble", "model": {"width": 4, "members": 2}, "fit": {"epochs": 2}}
    for unit in (1, 1000):
        x = np.c_[data.x_train * unit, np.full(len(data.x_train), 0.1)]  # with a constant column
        y = data.y_train * unit + 5
        scores.append(train(TrainingSet(x, y, "cpu"), recipe, 0).scores(x, y, 10))
    assert scores[1]["rmse"] == pytest.approx(1000 * scores[0]["rmse"], rel=1e-3)
    for key in ("log_likelihood", "gaussian_log_likelihood"):
        assert scores[1][key] == pytest.approx(scores[0][key] - math.log(1000), abs=1e-3)
