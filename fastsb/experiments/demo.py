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

from fastsb import _checks
from fastsb.datasets import Split, periodic
from fastsb.estimators import SBClassifier, evaluate
from fastsb.estimators.plots import check_figure
from fastsb.experiments._eager import EagerTrainer
from fastsb.experiments._panels import PeriodicFit, save_demo
from fastsb.experiments.studies.fitting import Fitted, TrainingSet
from fastsb.models import MLP
from fastsb.nn import summary
from fastsb.tabular import Table, split_target
from fastsb.training import GaussianLikelihood, Run, Settings, fit

ROWS, SAMPLES, WIDTH = 128, 5, 100
PERIODIC_ROWS = 16, 1600  # the ends of the figure of K C et al.


class Result(NamedTuple):
    name: str
    depth: int
    metrics: dict[str, float]
    seconds: float


def _fit_periodic(rows: int, seed: int) -> tuple[Result, PeriodicFit]:
    """A default `MLP` and `fit`, on standardised rows."""
    x, y = periodic(rows + 1000, seed=seed)
    data, start = Split(x[:rows], y[:rows], x[rows:], y[rows:]), time.perf_counter()
    train_set = TrainingSet(data.x_train, data.y_train, "cpu")
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model, likelihood = MLP(1), GaussianLikelihood()
    history = fit(model, likelihood, train_set.x, train_set.y, seed=seed, progress=False)
    seconds, fitted = time.perf_counter() - start, Fitted(train_set, model, likelihood, history)
    scores = fitted.scores(data.x_test, data.y_test, 100)
    del scores["gaussian_log_likelihood"]
    result = Result(f"periodic, {rows:,} points", summary(model).depth, scores, seconds)
    return result, PeriodicFit(data, fitted)


def _fit_classifier(name: str, data: Split, seed: int) -> Result:
    """As `fastsb fit` and `fastsb evaluate` do."""
    start = time.perf_counter()
    constant = [str(i) for i in np.flatnonzero(np.ptp(np.asarray(data.x_train), axis=0) == 0)]
    table = Table(pd.DataFrame(data.x_train).assign(y=data.y_train))
    X, y, _ = split_target(table, "y", ignore=constant)
    estimator = SBClassifier(random_state=seed).fit(X, y)
    seconds, test = time.perf_counter() - start, pd.DataFrame(data.x_test).assign(y=data.y_test)
    scores = evaluate(estimator, test).scores["fastsb"]
    return Result(name, estimator.depth_, scores, seconds)


def fit_all(figure: Path, seed: int) -> Iterator[Result]:
    """Yields each fit as it ends, and saves the figure of the periodic ones."""
    check_figure(figure)
    seed, fits = _checks.seed(seed), []
    for rows in PERIODIC_ROWS:
        result, fitted = _fit_periodic(rows, seed)
        fits.append(fitted)
        yield result
    save_demo(figure, fits)
    # Alpaydin and Kaynak's 8 x 8 handwritten digits, as scikit-learn bundles them.
    x, y = load_digits(return_X_y=True)
    train, test = np.split(np.random.default_rng(seed).permutation(len(x)), [len(x) * 4 // 5])
    data = Split(x[train], y[train], x[test], y[test])
    yield _fit_classifier(f"digits, {len(train):,} images", data, seed % 2**32)


def time_steps() -> tuple[float, float]:
    """Median seconds for a training step of a new default model: fastsb's, and eager PyTorch's."""
    model, x, y, lr = MLP(8, width=WIDTH), torch.randn(ROWS, 8), torch.randn(ROWS, 1), 1e-5
    eager = EagerTrainer(model, 1000, SAMPLES, lr)
    settings = Settings(epochs=1, batch_size=ROWS, num_samples=SAMPLES, lr=lr, weight_decay=0.01)
    run = Run(model, GaussianLikelihood(), settings, rows=1000, seed=0)

    def seconds(step: Callable[[], object]) -> float:
        start = time.perf_counter()
        for _ in range(15):
            step()
        return (time.perf_counter() - start) / 15

    steps = (lambda: run.step(x, y, lr)), (lambda: eager.step(x, y))
    ours, theirs = zip(*[[seconds(step) for step in steps] for _ in range(9)], strict=True)
    return statistics.median(ours), statistics.median(theirs)
