"""Predicts the strength of concrete on the standard UCI splits: python examples/concrete.py

The data comes from FASTSB_DATA, or else is downloaded once.
"""

import argparse
import statistics

import torch

import fastsb
from fastsb.datasets import load_uci
from fastsb.models import MLP
from fastsb.training import GaussianLikelihood, fit, predict


def run(split: int) -> float:
    data = load_uci("concrete", split)
    x_mean, x_std = data.x_train.mean(0), data.x_train.std(0)
    y_mean, y_std = data.y_train.mean(), data.y_train.std()
    x = torch.tensor((data.x_train - x_mean) / x_std).float()
    y = torch.tensor((data.y_train - y_mean) / y_std).float()

    torch.manual_seed(split)
    model, likelihood = MLP(x.shape[1]), GaussianLikelihood()
    fit(model, likelihood, x, y)

    predictive = predict(model, likelihood, (data.x_test - x_mean) / x_std)
    truth = torch.tensor((data.y_test - y_mean) / y_std)
    lower, upper = predictive.interval(0.9)
    rmse = float((predictive.mean - truth).square().mean().sqrt() * y_std)
    coverage = float(((lower <= truth) & (truth <= upper)).float().mean())
    depth = fastsb.summary(model).depth
    print(f"split {split}: depth {depth}, RMSE {rmse:.2f} MPa, 90% coverage {coverage:.0%}")
    return rmse


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", type=int, default=5, choices=range(1, 21), metavar="1..20")
    errors = [run(split) for split in range(parser.parse_args().splits)]
    print(f"mean RMSE {statistics.mean(errors):.2f}")
