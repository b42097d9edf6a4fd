"""The demo: fits that infer their depth, and a training step timed against eager PyTorch."""

import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_digits

from fastsb import _checks
from fastsb._tables._table import Table
from fastsb.datasets import Split, periodic
from fastsb.estimators._problems import pose
from fastsb.experiments._eager import EagerTrainer
from fastsb.experiments._evaluation import evaluate
from fastsb.experiments._figures import check_figure, save_demo
from fastsb.models import MLP
from fastsb.training import GaussianLikelihood
from fastsb.training._run import Run
from fastsb.training._settings import Settings

ROWS, SAMPLES, WIDTH = 128, 5, 100


class Result(NamedTuple):
    name: str
    depth: int
    metrics: dict[str, float]
    seconds: float


def _fit(name: str, data: Split, seed: int) -> tuple[Result, Any]:
    """As `fastsb fit` and `fastsb evaluate` do."""
    train, test = (
        Table(pd.DataFrame(x).assign(y=y))
        for x, y in ((data.x_train, data.y_train), (data.x_test, data.y_test))
    )
    start = time.perf_counter()
    constant = [str(i) for i in np.flatnonzero(np.ptp(np.asarray(data.x_train), axis=0) == 0)]
    estimator = pose(train, "y", ignore=constant).fit(random_state=seed)
    seconds, scores = time.perf_counter() - start, evaluate(estimator, test).scores()["fastsb"]
    return Result(name, estimator.depth_, scores, seconds), estimator


def fit_all(figure: Path, seed: int) -> Iterator[Result]:
    """Yields each fit as it ends, and saves the figure of the periodic ones."""
    check_figure(figure)
    state, curves = _checks.seed(seed) % 2**32, []
    for rows in (40, 1600):
        x, y = periodic(rows + 1000, seed=seed)
        data = Split(x[:rows], y[:rows], x[rows:], y[rows:])
        result, estimator = _fit(f"periodic, {rows:,} points", data, state)
        curves.append((data, estimator))
        yield result
    save_demo(figure, curves)
    # Alpaydin and Kaynak's 8 x 8 handwritten digits, as scikit-learn bundles them.
    x, y = load_digits(return_X_y=True)
    train, test = np.split(np.random.default_rng(seed).permutation(len(x)), [len(x) * 4 // 5])
    data = Split(x[train], y[train], x[test], y[test])
    yield _fit(f"digits, {len(train):,} images", data, state)[0]


def time_steps() -> tuple[float, float]:
    """Median seconds for a training step of a new default model: fastsb's, and eager PyTorch's."""
    model, x, y, lr = MLP(8, width=WIDTH), torch.randn(ROWS, 8), torch.randn(ROWS, 1), 1e-5
    eager = EagerTrainer(model, 1000, SAMPLES, lr)
    settings = Settings(1, ROWS, SAMPLES, "adamw", lr, 0.01, 0.9, "constant", None)
    run = Run(model, GaussianLikelihood(), 1000, settings, seed=0)

    def seconds(step: Callable[[], object]) -> float:
        start = time.perf_counter()
        for _ in range(15):
            step()
        return (time.perf_counter() - start) / 15

    steps = (lambda: run.step(x, y, lr)), (lambda: eager.step(x, y))
    ours, theirs = zip(*[[seconds(step) for step in steps] for _ in range(9)], strict=True)
    return statistics.median(ours), statistics.median(theirs)
