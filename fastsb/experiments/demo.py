"""The demo: fits that infer their depth, and a training step timed against eager PyTorch."""

import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_digits
from torch import nn

from fastsb import _checks
from fastsb.datasets import Split, periodic
from fastsb.estimators import SBClassifier, evaluate
from fastsb.estimators.plots import check_figure
from fastsb.experiments._eager import EagerTrainer
from fastsb.experiments._panels import save_demo
from fastsb.experiments.studies.fitting import Fitted, TrainingSet
from fastsb.models import MLP
from fastsb.nn import Ensemble, summary
from fastsb.tabular import Table, split_target
from fastsb.training import GaussianLikelihood, Run, Settings, fit

ROWS, SAMPLES, WIDTH = 128, 5, 100
_PERIODIC_ROWS, _GAP = 400, (-0.35, 0.85)
_TABLE_ROWS, _TABLE_COLUMNS, _TABLE_NOISE = (1000, 20_000), 8, 0.3
_TEST_ROWS = 1000


class Result(NamedTuple):
    name: str
    depth: int
    metrics: dict[str, float]
    seconds: float


def _periodic_with_gap(seed: int) -> Split:
    x, y = periodic(2 * (_PERIODIC_ROWS + _TEST_ROWS), seed=seed)
    kept = np.flatnonzero((x[:, 0] < _GAP[0]) | (x[:, 0] > _GAP[1]))
    train, test = kept[:_PERIODIC_ROWS], kept[_PERIODIC_ROWS:]
    return Split(x[train], y[train], x[test], y[test])


def _noisy_table(rows: int, seed: int) -> Split:
    """Return a noisy table in which three of the columns decide the target."""
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(rows + _TEST_ROWS, _TABLE_COLUMNS))
    y = x[:, 0] * np.sin(x[:, 1]) + np.cos(2 * x[:, 2]) + generator.normal(0, _TABLE_NOISE, len(x))
    return Split(x[:rows], y[:rows], x[rows:], y[rows:])


def _fit_network(
    name: str, data: Split, make: Callable[[], nn.Module], seed: int
) -> tuple[Result, Fitted]:
    """Take a default `fit` on standardised rows."""
    start, train_set = time.perf_counter(), TrainingSet(data.x_train, data.y_train, "cpu")
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model, likelihood = make(), GaussianLikelihood()
    history = fit(model, likelihood, train_set.x, train_set.y, seed=seed, progress=False)
    seconds, fitted = time.perf_counter() - start, Fitted(train_set, model, likelihood, history)
    scores = fitted.scores(data.x_test, data.y_test, 100)
    del scores["gaussian_log_likelihood"]
    return Result(name, summary(model).depth, scores, seconds), fitted


def _fit_classifier(name: str, data: Split, seed: int) -> Result:
    """Fit and score a classifier, as `fastsb fit` and `fastsb evaluate` do."""
    start = time.perf_counter()
    constant = [str(i) for i in np.flatnonzero(np.ptp(np.asarray(data.x_train), axis=0) == 0)]
    table = Table(pd.DataFrame(data.x_train).assign(y=data.y_train))
    X, y, _ = split_target(table, "y", ignore=constant)
    estimator = SBClassifier(random_state=seed).fit(X, y)
    seconds, test = time.perf_counter() - start, pd.DataFrame(data.x_test).assign(y=data.y_test)
    scores = evaluate(estimator, test).scores["fastsb"]
    return Result(name, estimator.depth_, scores, seconds)


def fit_all(figure: Path, seed: int) -> Iterator[Result]:
    """Yield each fit as it ends, and save the figure of the regressions."""
    check_figure(figure)
    seed, stacks = _checks.seed(seed), {}
    name, curve = f"periodic, {_PERIODIC_ROWS} points", _periodic_with_gap(seed)
    result, ensemble = _fit_network(name, curve, lambda: Ensemble(lambda: MLP(1)), seed)
    yield result
    for rows in _TABLE_ROWS:
        name, data = f"table, {rows:,} rows", _noisy_table(rows, seed)
        result, fitted = _fit_network(name, data, lambda: MLP(_TABLE_COLUMNS), seed)
        stacks[rows] = summary(fitted.model).stacks[0]
        yield result
    save_demo(figure, curve, ensemble, stacks)
    # These are Alpaydin and Kaynak's 8 x 8 handwritten digits, as scikit-learn bundles them.
    x, y = load_digits(return_X_y=True)
    train, test = np.split(np.random.default_rng(seed).permutation(len(x)), [len(x) * 4 // 5])
    data = Split(x[train], y[train], x[test], y[test])
    yield _fit_classifier(f"digits, {len(train):,} images", data, seed % 2**32)


def time_steps() -> tuple[float, float]:
    """Return the median seconds of a new default model's training step, in fastsb and in eager
    PyTorch.
    """
    model, x, y, lr = MLP(8, width=WIDTH), torch.randn(ROWS, 8), torch.randn(ROWS, 1), 1e-5
    eager = EagerTrainer(model, 1000, SAMPLES, lr)
    settings = Settings(epochs=1, batch_size=ROWS, num_samples=SAMPLES, lr=lr, weight_decay=0.01)
    run = Run(model, GaussianLikelihood(), settings, rows=1000, seed=0)

    def seconds(step: Callable[[], object]) -> float:
        start = time.perf_counter()
        for _ in range(15):
            step()
        return (time.perf_counter() - start) / 15

    steps = (lambda: run.step_on(x, y, lr)), (lambda: eager.step(x, y))
    ours, theirs = zip(*[[seconds(step) for step in steps] for _ in range(9)], strict=True)
    return statistics.median(ours), statistics.median(theirs)
