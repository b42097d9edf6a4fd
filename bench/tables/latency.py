"""The time of a prediction against CatBoost's, on one thread: `python -m bench.tables.latency`."""

import timeit
import warnings
from collections.abc import Callable

import pandas as pd
import torch

from bench.formatting import table
from bench.tables import data, methods

_TABLES, _BATCH_ROWS, _EXPLAINED_ROWS = ("abalone", "credit", "hotel_rates", "bank"), 100_000, 500


def _milliseconds(call: Callable[..., object], x: object, number: int) -> float:
    return 1e3 * min(timeit.repeat(lambda: call(x), number=number, repeat=3)) / number


def _row(name: str) -> list[str]:
    (x, y, new, _), classify = data.load(name, 0), name in data.CLASSIFICATIONS
    models = [make(x, classify, 0).fit(x, y) for make in (methods.ours, methods.catboost)]
    ours, theirs = (model.predict_proba if classify else model.predict for model in models)
    record, batch = x.iloc[0].to_dict(), pd.concat([new] * 100)[:_BATCH_ROWS]
    inputs = (x[:1], x[:1], 100), (record, [*record.values()], 100), (batch, batch, 1)
    times = [(_milliseconds(ours, a, n), _milliseconds(theirs, b, n)) for a, b, n in inputs]
    explained = _milliseconds(models[0].explain, new[:_EXPLAINED_ROWS], 1) / _EXPLAINED_ROWS
    return [name, str(x.shape[1]), *(f"{a:.3g} ({b:.3g})" for a, b in times), f"{explained:.2f}"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    header = ["Milliseconds (CatBoost's)", "Columns", "One row of a frame", "One record"]
    with warnings.catch_warnings(action="ignore"):
        print(table([*header, f"{_BATCH_ROWS:,} rows", "`explain`, a row"], [*map(_row, _TABLES)]))
