"""Jobs for a process of its own, which may import another version of fastsb: `python jobs.py`.

It reads a job's name from each line, and answers with a line of JSON. It uses only released API.
"""

import functools
import json
import sys
import warnings

import numpy as np
import torch
from sklearn.datasets import make_friedman1

import fastsb
from fastsb.training import CategoricalLikelihood, GaussianLikelihood, fit

FITTED = {}


@functools.cache
def friedman(rows: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    return make_friedman1(rows, noise=1.0, random_state=seed)


def regressor(rows: str, seed: str = "0") -> dict[str, float]:
    FITTED[rows] = fastsb.SBRegressor(random_state=int(seed)).fit(*friedman(int(rows)))
    x, y = friedman(5000, seed=1)
    predicted = FITTED[rows].predict_dist(x)
    rmse = np.sqrt(np.mean((predicted.mean() - y) ** 2))
    return {"rmse": float(rmse), "log_likelihood": float(predicted.logpdf(y).mean())}


def intervals(rows: str) -> dict[str, float]:
    x, y = friedman(1_000_000, seed=2)
    lower, upper = FITTED[rows].predict_interval(x).T
    return {"coverage": float(np.mean((lower < y) & (y < upper)))}


def mlp() -> float:
    x, y = ((v - v.mean(0)) / v.std(0) for v in friedman(5000))
    torch.manual_seed(0)
    return fit(fastsb.models.MLP(10), GaussianLikelihood(), x, y, seed=0).loss[-1]


def images(name: str, steps: str) -> float:
    """The first steps of a default fit."""
    torch.manual_seed(0)
    x, y = torch.randn(128 * int(steps), 1, 28, 28), torch.randint(10, (128 * int(steps),))
    model = getattr(fastsb.models, name)()
    return fit(model, CategoricalLikelihood(), x, y, epochs=1, seed=0).loss[-1]


def ready() -> str:
    friedman(1_000_000, seed=2)
    fastsb.SBRegressor(steps=5).fit(*friedman(100))
    return fastsb.__file__


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for line in sys.stdin:
        name, *arguments = line.split()
        print(json.dumps(globals()[name](*arguments)), flush=True)
