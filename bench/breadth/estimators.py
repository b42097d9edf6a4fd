"""The estimators, in Python and through the command. `bench.rivals.tables` is their rival."""

import contextlib
import functools
import io
import json
import pickle
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from sklearn import metrics

import fastsb
from bench import jobs
from bench.breadth._registry import Pair, close, job, within
from bench.processes import Timed
from bench.rivals import tables
from fastsb.cli import main

STEPS, WIDTH, CLASSES = 300, 56, 3
ONE_RUN = "One of its runs, in PyTorch"
TRAINING_ROWS, NEW_ROWS = (211, 7001), (7, 50_021)


def labelled(rows: int, classes: int = 0, seed: int = 0) -> tuple[pd.DataFrame, pd.Series]:
    frame = jobs.table(rows, numbers=5, seed=seed)
    y = frame.pop("y")
    return frame, pd.Series(np.digitize(y, [-0.5, 0.7]), name="y") if classes else y


def new_estimators(classes: int) -> tuple[Any, tables.Estimator]:
    kind = fastsb.SBClassifier if classes else fastsb.SBRegressor
    rival = tables.Estimator(steps=STEPS, width=WIDTH, depth=2, classes=classes)
    return kind(steps=STEPS, width=WIDTH, random_state=0), rival


@functools.cache
def fitted(classes: int = 0) -> tuple[Any, tables.Estimator]:
    return tuple(model.fit(*labelled(1009, classes)) for model in new_estimators(classes))


def predict_alike(ours: Any, theirs: tables.Estimator) -> bool:
    frame, _ = labelled(1009, seed=1)
    predicted = (ours.predict_proba if theirs.classes else ours.predict)(frame)
    return close(0.5)(predicted, theirs.predict(frame))


@job("estimator", "`SBRegressor.fit`", ONE_RUN, TRAINING_ROWS, predict_alike)
@job("estimator", "`SBClassifier.fit`", ONE_RUN, TRAINING_ROWS, predict_alike, classes=CLASSES)
def fit(rows: int, classes: int = 0) -> Pair:
    data = labelled(rows, classes)
    return tuple(functools.partial(model.fit, *data) for model in new_estimators(classes))


ALIKE = close(0.4)  # They are different networks, trained on the same rows.


@job("estimator", "`predict`", ONE_RUN, NEW_ROWS, ALIKE, method="predict")
@job("estimator", "`predict_interval`", ONE_RUN, NEW_ROWS, ALIKE, method="predict_interval")
@job("estimator", "`predict_proba`", ONE_RUN, NEW_ROWS, ALIKE, method="predict_proba")
def predict(rows: int, method: str) -> Pair:
    (ours, theirs), (frame, _) = (
        fitted(CLASSES * (method == "predict_proba")),
        labelled(rows, seed=1),
    )
    rival = getattr(theirs, method, theirs.predict)
    return lambda: getattr(ours, method)(frame), lambda: rival(frame)


@job("estimator", "`predict_set`", "`predict_proba` and a threshold", NEW_ROWS, close(0.6))
def predict_set(rows: int) -> Pair:
    (model, _), (frame, _) = fitted(CLASSES), labelled(rows, seed=1)
    return lambda: model.predict_set(frame, 0.9), lambda: model.predict_proba(frame) > 0.25


@job("estimator", "`predict_quantiles`", "`predict` and SciPy", NEW_ROWS, close(0.2))
def predict_quantiles(rows: int) -> Pair:
    (model, _), (frame, _), levels = fitted(), labelled(rows, seed=1), [0.1, 0.25, 0.5, 0.75, 0.9]

    def theirs() -> np.ndarray:
        mean, std = model.predict(frame, return_std=True)
        return stats.t.ppf(levels, 20, mean[:, None], std[:, None])

    return lambda: model.predict_quantiles(frame, levels), theirs


@job(
    "estimator", "`evaluate`", "`predict_dist`, SciPy and scikit-learn", (211, 20_011), close(0.02)
)
def evaluate(rows: int) -> Pair:
    (model, _), (frame, y) = fitted(), labelled(rows, seed=1)
    levels = (np.arange(256) + 0.5) / 256

    def scores(predicted: Any) -> list[float]:
        gaps = y.to_numpy() - predicted.ppf(levels[:, None])
        crps = 2 * np.maximum(levels[:, None] * gaps, (levels[:, None] - 1) * gaps).mean()
        lower, upper = predicted.interval(0.9)
        rmse = metrics.root_mean_squared_error(y, predicted.mean())
        return [rmse, predicted.logpdf(y).mean(), crps, y.between(lower, upper).mean()]

    def theirs() -> list[float]:
        scores(stats.norm(np.full(rows, y.mean()), y.std()))  # `evaluate` has this baseline too.
        return scores(model.predict_dist(frame))

    return lambda: [*fastsb.estimators.evaluate(model, frame, y).scores["fastsb"].values()], theirs


@job("estimator", "`save` and `load`", "`pickle`", (0, CLASSES), lambda *kinds: len({*kinds}) == 1)
def save_and_load(classes: int) -> Pair:
    model, _ = fitted(classes)

    def ours() -> type:
        fastsb.save(model, "ours")
        return type(fastsb.load("ours"))

    def theirs() -> type:
        jobs.write_durably("theirs", pickle.dumps(model))
        return type(pickle.loads(Path("theirs").read_bytes()))

    return ours, theirs


def command(*arguments: str) -> str:
    """Run the command in this process, and return what it prints."""
    output, notes = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(notes):
        status = main([*arguments])
    if status:
        raise RuntimeError(f"fastsb {' '.join(arguments)} exited with {status}: {notes.getvalue()}")
    return output.getvalue()


def write_csv(rows: int, seed: int = 0) -> None:
    pd.concat(labelled(rows, seed=seed), axis=1).to_csv("table.csv", index=False)


def same_model(*paths: str) -> bool:
    frame, _ = labelled(101, seed=1)
    return close(0.3)(*(fastsb.load(path).predict(frame) for path in paths))


@job("command", "`fastsb fit`", "pandas and `SBRegressor`", (211, 3001), same_model)
def fit_command(rows: int) -> Pair:
    write_csv(rows)

    def ours() -> str:
        command("fit", "table.csv", "--target", "y", "--steps", "100", "-q", "-o", "ours")
        return "ours"

    def theirs() -> str:
        y = (frame := pd.read_csv("table.csv")).pop("y")
        fastsb.save(fastsb.SBRegressor(steps=100, random_state=0).fit(frame, y), "theirs")
        return "theirs"

    return ours, theirs


def same_predictions(*paths: str) -> bool:
    return close(1e-3)(*(pd.read_csv(path)["prediction"] for path in paths))


@job("command", "`fastsb predict`", "pandas and `predict_frame`", NEW_ROWS, same_predictions)
def predict_command(rows: int) -> Pair:
    write_csv(rows, seed=1)
    fastsb.save(fitted()[0], "model")

    def ours() -> str:
        command("predict", "model", "table.csv", "-o", "ours.csv")
        return "ours.csv"

    def theirs() -> str:
        frame = pd.read_csv("table.csv")
        frame = frame.join(fastsb.load("model").predict_frame(frame.drop(columns="y")))
        jobs.write_durably("theirs.csv", frame.to_csv(index=False).encode())
        return "theirs.csv"

    return ours, theirs


@job("command", "`fastsb evaluate`", "pandas and `evaluate`", (211, 20_011), within(1e-3))
def evaluate_command(rows: int) -> Pair:
    write_csv(rows, seed=1)
    fastsb.save(fitted()[0], "model")

    def ours() -> float:
        printed = command("evaluate", "model", "table.csv", "--target", "y", "--json")
        return json.loads(printed)["rmse"]

    def theirs() -> float:
        y = (frame := pd.read_csv("table.csv")).pop("y")
        return fastsb.estimators.evaluate(fastsb.load("model"), frame, y).scores["fastsb"]["rmse"]

    return ours, theirs


# Each has the arguments of Python for fastsb, and the imports of a script that does without it.
START_UPS = (
    (("-m", "fastsb", "info"), "import torch"),
    (("-c", "from fastsb import SBRegressor"), "import torch, pandas, sklearn.base"),
)


@job(
    "command", "Start-up: `info`, and an estimator", "Importing the libraries", START_UPS, within(0)
)
def start_up(size: tuple[tuple[str, ...], str]) -> Pair:
    def run(*arguments: str) -> Timed:  # It times itself, as a CPU clock would miss the child.
        start = time.perf_counter()
        done = subprocess.run([sys.executable, *arguments], capture_output=True, check=True)
        return Timed(done.returncode, time.perf_counter() - start)

    return lambda: run(*size[0]), lambda: run("-c", size[1])
