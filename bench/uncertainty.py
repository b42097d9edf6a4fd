"""Whether a network knows what it has not seen, on MNIST against Fashion-MNIST:
`python -m bench.uncertainty`. It takes one core, and about ten minutes."""

import argparse
import time
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

import fastsb
from bench.formatting import table
from fastsb.datasets import load_fashion_mnist, load_mnist
from fastsb.models import create
from fastsb.training import CategoricalLikelihood, expected_calibration_error, fit, predict

METHODS: dict[str, tuple[str, dict[str, Any]]] = {
    "`MLP`": ("adaptive", {}),
    "`max_keep_rate=0.5`": ("adaptive", {"max_keep_rate": 0.5}),
    "`mask_input=True`": ("adaptive", {"mask_input": True}),
    "**Both**": ("adaptive", {"max_keep_rate": 0.5, "mask_input": True}),
    "MC dropout": ("mc_dropout", {"depth": 2}),
    "Ensemble of five": ("ensemble", {"depth": 2}),
}
COLUMNS = {
    "AUROC by entropy": ".3f",
    "By mutual information": ".3f",
    "Mutual information on Fashion-MNIST": ".3f",
    "Error": ".2%",
    "ECE": ".2%",
    "ECE, tempered": ".2%",
    "Fit, s": ".1f",
    "Prediction, s": ".2f",
}
_TRAINING_ROWS, _SAMPLES, _FIRST_SEED = 57_000, 32, 100


def _rows(images: np.ndarray) -> Tensor:
    return (torch.tensor(images).flatten(1) / 255 - 0.1307) / 0.3081


def measure(method: str, options: dict[str, Any], seed: int) -> list[float]:
    digits, clothes = load_mnist(), _rows(load_fashion_mnist().x_test)
    x, x_held = _rows(digits.x_train).split(_TRAINING_ROWS)
    y, y_held = torch.tensor(digits.y_train).split(_TRAINING_ROWS)
    x_test, y_test = _rows(digits.x_test), torch.tensor(digits.y_test)
    torch.manual_seed(seed)
    model, likelihood = create(method, 784, 10, **options), CategoricalLikelihood()
    start = time.process_time()
    fit(model, likelihood, x, y, seed=seed)
    fitted = time.process_time()
    seen = predict(model, likelihood, x_test, num_samples=_SAMPLES)
    seconds = fitted - start, time.process_time() - fitted
    unseen = predict(model, likelihood, clothes, num_samples=_SAMPLES)
    is_unseen = np.arange(len(x_test) + len(clothes)) >= len(x_test)
    aurocs = [
        roc_auc_score(is_unseen, torch.cat([getattr(p, score)() for p in (seen, unseen)]))
        for score in ("entropy", "mutual_information")
    ]
    with torch.no_grad():
        members = model.components(x_held) if method == "ensemble" else None
    draws = fastsb.sample(model, x_held, _SAMPLES, seed=0) if members is None else members
    likelihood.calibrate(draws, y_held)
    tempered = predict(model, likelihood, x_test, num_samples=_SAMPLES)
    error = float((seen.probs.argmax(1) != y_test).float().mean())
    eces = [expected_calibration_error(p, y_test) for p in (seen, tempered)]
    return [*aurocs, float(unseen.mutual_information().mean()), error, *eces, *seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds, rows = range(_FIRST_SEED, _FIRST_SEED + parser.parse_args().seeds), []
    torch.set_num_threads(1)
    for name, (method, options) in METHODS.items():
        runs = np.array([measure(method, options, seed) for seed in seeds])
        cells = [*map(format, runs.mean(0), COLUMNS.values())]
        for i in range(2):
            cells[i] += f" ± {runs[:, i].std(ddof=1):.3f}"
        rows.append([name, *cells])
    print(table(["Network", *COLUMNS], rows))


if __name__ == "__main__":
    main()
