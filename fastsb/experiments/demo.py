"""The demo: fits that infer their depth, and a training step timed against eager PyTorch."""

import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from sklearn.datasets import load_digits

from fastsb import _checks
from fastsb.datasets import Split, periodic
from fastsb.experiments._demo_figure import save_figure
from fastsb.experiments._eager import EagerTrainer
from fastsb.experiments._regression import Regression
from fastsb.models import MLP
from fastsb.nn._summary import summary
from fastsb.training import CategoricalLikelihood, GaussianLikelihood, fit, predict
from fastsb.training._run import Run
from fastsb.training._settings import Settings

ROWS, SAMPLES, WIDTH = 128, 5, 100


class Result(NamedTuple):
    name: str
    depth: int
    metrics: dict[str, float]
    seconds: float


def _periodic(rows: int, seed: int) -> tuple[Result, tuple[Split, Regression]]:
    x, y = periodic(rows + 1000, seed=seed)
    data, start = Split(x[:rows], y[:rows], x[rows:], y[rows:]), time.perf_counter()
    fitted = Regression(data, width=20)
    seconds, depth = time.perf_counter() - start, summary(fitted.model).depth
    return Result(f"periodic, {rows:,} points", depth, fitted.score(), seconds), (data, fitted)


def _digits(seed: int) -> Result:
    """Alpaydin and Kaynak's 8 x 8 handwritten digits, as scikit-learn bundles them."""
    x, y = map(torch.as_tensor, load_digits(return_X_y=True))
    train, test = np.split(np.random.default_rng(seed).permutation(len(x)), [len(x) * 4 // 5])
    model, likelihood = MLP(64, 10, width=WIDTH), CategoricalLikelihood()
    start = time.perf_counter()
    fit(model, likelihood, x[train] / 16, y[train], epochs=100)
    seconds, predictive = time.perf_counter() - start, predict(model, likelihood, x[test] / 16)
    metrics = {
        "accuracy": float((predictive.mode == y[test]).double().mean()),
        "log-likelihood": float(predictive.log_prob(y[test]).mean()),
    }
    return Result(f"digits, {len(train):,} images", summary(model).depth, metrics, seconds)


def fit_all(figure: Path, seed: int) -> Iterator[Result]:
    """Yields each fit as it ends, and saves the figure of the periodic ones."""
    _checks.choice("the figure's extension", figure.suffix.lower(), (".png", ".pdf", ".svg"))
    torch.manual_seed(_checks.seed(seed))
    curves = []
    for rows in (40, 1600):
        result, curve = _periodic(rows, seed)
        curves.append(curve)
        yield result
    save_figure(figure, curves)
    yield _digits(seed)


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
