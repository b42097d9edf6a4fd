"""One fit on one split, with its scores kept in a file so that a stopped study resumes."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fastsb._files import write_atomically
from fastsb._metrics import score_regression
from fastsb.datasets import load_uci

Method = Callable[[np.ndarray, np.ndarray, int], Callable[[np.ndarray], Any]]


def run(method: Method, name: str, split: int, path: Path) -> dict[str, float]:
    if not path.exists():
        data, start = load_uci(name, split), time.perf_counter()
        predict = method(data.x_train, data.y_train, split)
        seconds, predictive, y = time.perf_counter() - start, predict(data.x_test), data.y_test
        scores = {**score_regression(predictive, y), "seconds": seconds}
        if name == "wine":  # no density spike can raise the probability of the whole grade
            above = np.minimum(predictive.sf(y - 0.5), predictive.cdf(y + 0.5))
            beyond = np.minimum(predictive.sf(y + 0.5), predictive.cdf(y - 0.5))
            scores["log_probability"] = np.log(above - beyond).mean()
        write_atomically(path, json.dumps({k: float(v) for k, v in scores.items()}).encode())
    return json.loads(path.read_text())
