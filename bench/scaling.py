"""An estimator's time and memory against the number of rows: `python -m bench.scaling`.

Each measurement has a process of its own. Memory is the peak of its resident set above what it
held with the table and the libraries loaded, which takes Linux.
"""

import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import make_friedman1

import fastsb
from fastsb import SBClassifier, SBRegressor
from fastsb.cli import main as command


def _table(rows: int, seed: int = 0) -> tuple[pd.DataFrame, np.ndarray]:
    """Friedman's first problem with noise of scale 1, blanks, and a category that shifts y."""
    x, y = make_friedman1(rows, noise=1, random_state=seed)
    group = np.random.default_rng(seed).integers(20, size=rows)
    x[::50, 9] = np.nan
    frame = pd.DataFrame(x).add_prefix("x")
    return frame.assign(group=pd.Categorical(group)), y + np.sin(group)


def _megabytes(field: str) -> float:
    return (
        int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 976.5625
    )


def _measured(work: Callable[[], object]) -> str:
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, start = _megabytes("VmRSS"), time.perf_counter()
    work()
    return f"{time.perf_counter() - start:.1f} | {_megabytes('VmHWM') - before:,.0f}"


def _fit(rows: int, folder: Path) -> str:
    (x, y), model = _table(rows), SBRegressor(random_state=0)
    cost, (x, y) = _measured(lambda: model.fit(x, y)), _table(20_000, seed=1)
    fastsb.save(model, folder / "model")
    error = np.sqrt(np.mean((model.predict(x) - y) ** 2))
    return f"`SBRegressor.fit` | {rows:,} | {cost} | RMSE {error:.3f}"


def _classify(rows: int, folder: Path) -> str:
    (x, y), model, cuts = _table(rows), SBClassifier(random_state=0), [12, 17]
    cost, (x, y) = _measured(lambda: model.fit(x, np.digitize(y, cuts))), _table(20_000, seed=1)
    accuracy = model.score(x, np.digitize(y, cuts))
    return f"`SBClassifier.fit` | {rows:,} | {cost} | accuracy {accuracy:.3f}"


def _predict(rows: int, folder: Path) -> str:
    (x, _), model = _table(rows), fastsb.load(folder / "model")
    x.to_csv(folder / "table.csv", index=False, float_format="%.6f")
    return f"`predict_interval` | {rows:,} | {_measured(lambda: model.predict_interval(x))} |"


def _predict_file(rows: int, folder: Path) -> str:
    model, table, output = (str(folder / name) for name in ("model", "table.csv", "out.csv"))
    cost = _measured(lambda: command(["predict", model, table, "-o", output]))
    if len(pd.read_csv(output, usecols=["prediction"])) != rows:
        raise RuntimeError("the output has lost rows")
    return f"`fastsb predict`, the table included | {rows:,} | {cost} |"


def main() -> None:
    runs = [(_fit, rows) for rows in (1000, 5000, 50_000, 500_000)]
    runs += [(_classify, 1000), (_classify, 50_000), (_predict, 10**6), (_predict_file, 10**6)]
    print("| Call | Rows | Seconds | Memory, MB | On new rows |", "| --- " * 5 + "|", sep="\n")
    with tempfile.TemporaryDirectory() as folder:
        for run, rows in runs:
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                print(f"| {process.submit(run, rows, Path(folder)).result()} |", flush=True)


if __name__ == "__main__":
    main()
