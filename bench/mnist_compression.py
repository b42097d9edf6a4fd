"""Compresses LeNet-300-100 and LeNet-5 on MNIST, beside two baselines with as many weights.

    python -m bench.mnist_compression train     # resumes from what is in --out
    python -m bench.mnist_compression report    # the only step that scores the test images

Every method trains on the same 55,000 images for the same number of epochs, validates on the other
5,000, and ends in `fastsb.compress` with the same fine-tuning, so that all files are packed alike.
"""

import argparse
import itertools
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import prune

import fastsb
from bench.formatting import table
from fastsb._files import write_atomically
from fastsb._structure import affine_layers, lower
from fastsb.compression import BudgetError, CompressedModel
from fastsb.io import describe_layers, latencies
from fastsb.io._model_file import serialise
from fastsb.nn import UNPRUNED
from fastsb.training import CategoricalLikelihood, LabelledRows, fit

Pair = tuple[Tensor, Tensor]
SHAPE, HELD_OUT, PRUNING_ROUNDS = (1, 28, 28), 5000, 3
LATENCY_ROWS = 1, 256


def dense_300(share: float) -> list[nn.Module]:
    a, b = round(300 * share), round(100 * share**0.5)
    hidden = [nn.Linear(784, a), nn.ReLU(), nn.Linear(a, b), nn.ReLU()]
    return [nn.Flatten(), *hidden, nn.Linear(b, 10)]


def dense_5(share: float) -> list[nn.Module]:
    a, b, c = round(20 * share**0.5), round(50 * share), round(500 * share)
    layers = [nn.Conv2d(1, a, 5), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(a, b, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return [*layers, nn.Linear(16 * b, c), nn.ReLU(), nn.Linear(c, 10)]


class Schedule(NamedTuple):
    network: Callable[[], nn.Module]
    dense: Callable[[float], list[nn.Module]]  # with ReLU, and narrower for a share below 1
    epochs: int
    batch_size: int
    pruning: dict[str, float]
    tuning: dict[str, Any]


RECIPES = {
    "LeNet-300-100": Schedule(
        *(fastsb.models.LeNet300, dense_300, 30, 250),
        pruning={"budget": 0.002, "max_kept": 0.08},
        tuning={"epochs": 30, "batch_size": 250, "lr": 4e-3, "input_dropout": 0.2},
    ),
    "LeNet-5": Schedule(
        *(fastsb.models.LeNet5, dense_5, 6, 125),
        pruning={"budget": 0.001, "max_kept": 0.1},
        tuning={"epochs": 6, "batch_size": 250, "lr": 3e-3, "input_dropout": 0.1},
    ),
}


def scaled(x: np.ndarray, y: np.ndarray) -> Pair:
    return torch.tensor(x).float() / 255, torch.tensor(y).long()


def weights_in(model: nn.Module) -> int:
    return sum(layer.weights for layer in describe_layers(model))


class Trial:
    """One network and seed. Each method returns its trained model and its options for compress."""

    def __init__(self, name: str, seed: int, train: Pair, folder: Path) -> None:
        self.recipe, self.seed, self.train = RECIPES[name], seed, train
        self.stem = folder / f"{name}-{seed}"

    def _fit(self, model: nn.Module, stage: str, epochs: int, **options: Any) -> None:
        options |= {"epochs": epochs, "batch_size": self.recipe.batch_size, "seed": self.seed}
        path = f"{self.stem}-{stage}.ckpt"
        fit(model, CategoricalLikelihood(), *self.train, checkpoint=path, **options)

    def _fit_dense(self, model: nn.Module, stage: str, epochs: int) -> None:
        noisy = nn.Sequential(nn.Dropout(self.recipe.tuning["input_dropout"]), model)
        self._fit(noisy, stage, epochs, num_samples=1, lr=self.recipe.tuning["lr"])

    def _size(self) -> int:
        return weights_in(fastsb.load(f"{self.stem}-sb-lwta.fastsb"))

    def sb_lwta(self) -> tuple[nn.Module, dict[str, float]]:
        model = self.recipe.network()
        self._fit(model, "sb-lwta", self.recipe.epochs, kl_weight=0.2, kl_warmup=0.3)
        fastsb.save(model, f"{self.stem}-trained.fastsb")
        return model, self.recipe.pruning

    def magnitude(self) -> tuple[nn.Module, dict[str, float]]:
        """Removes the smallest weights of the whole net in rounds, training before each."""
        model = CompressedModel(SHAPE, self.recipe.dense(1))
        tensors, between = [(m, "weight") for m in affine_layers(model)], self.recipe.epochs // 6
        whole = left = sum(layer.weight.numel() for layer, _ in tensors)
        for step in range(1, PRUNING_ROUNDS + 1):
            first = self.recipe.epochs - (PRUNING_ROUNDS - 1) * between
            self._fit_dense(model, f"magnitude-{step}", first if step == 1 else between)
            model(self.train[0][:1])  # brings each masked `weight` up to date
            keep = round(whole * (self._size() / whole) ** (step / PRUNING_ROUNDS))
            prune.global_unstructured(tensors, prune.L1Unstructured, amount=left - keep)
            left = keep
        for layer, name in tensors:
            prune.remove(layer, name)
        return model, {"budget": self.recipe.pruning["budget"]}

    def small(self) -> tuple[nn.Module, dict[str, float]]:
        """The narrowest dense net with at least as many weights."""
        size = self._size()
        models = (CompressedModel(SHAPE, self.recipe.dense(n / 300)) for n in range(10, 301))
        model = next(model for model in models if weights_in(model) >= size)
        self._fit_dense(model, "small", self.recipe.epochs)
        return model, {"budget": self.recipe.pruning["budget"]}


METHODS = {"sb-lwta": Trial.sb_lwta, "magnitude": Trial.magnitude, "small": Trial.small}


def split() -> tuple[Pair, Pair]:
    """The training images, and those that are held out from them."""
    x, y = scaled(*fastsb.datasets.load_mnist()[:2])
    order = torch.from_numpy(np.random.default_rng(0).permutation(len(x)))
    rows, held_out = order[:-HELD_OUT], order[-HELD_OUT:]
    return (x[rows], y[rows]), (x[held_out], y[held_out])


def train(arguments: argparse.Namespace) -> None:
    rows, held_out = split()
    for method, name, seed in itertools.product(arguments.methods, arguments.nets, arguments.seeds):
        trial = Trial(name, seed, rows, arguments.out)
        if (path := Path(f"{trial.stem}-{method}.fastsb")).exists():
            continue
        torch.manual_seed(seed)
        model, pruning = METHODS[method](trial)
        try:
            options = {**pruning, **trial.recipe.tuning, "seed": seed, "round_weights": True}
            small = fastsb.compress(model, held_out, train=rows, **options)
        except BudgetError as error:
            print(error)
            small = error.model
        fastsb.save(small, path)
        print(f"{path.stem}, on the validation images\n{small.report}\n", flush=True)


def measure(stem: Path, methods: list[str], test: Pair) -> dict[str, dict[str, Any]]:
    """Each finished method's reloaded file, and the SB-LWTA net as unpruned float32 layers."""
    trained = fastsb.load(f"{stem}-trained.fastsb")
    models = {"unpruned": CompressedModel(SHAPE, lower(trained, UNPRUNED)).eval()}
    sizes = {"unpruned": len(serialise(models["unpruned"]))}
    for method in methods:
        if (path := Path(f"{stem}-{method}.fastsb")).exists():
            models[method], sizes[method] = fastsb.load(path), path.stat().st_size
    results, times = {}, latencies(list(models.values()), test[0])
    whole = sum(layer.weight.numel() for layer in affine_layers(models["unpruned"]))
    for (method, model), latency in zip(models.items(), times, strict=True):
        score, layers = LabelledRows("test", test, model).score(model), describe_layers(model)
        results[method] = {
            "error": 100 * score.error,
            "ece": 100 * (score.ece or 0),
            "kept": 100 * weights_in(model) / whole,
            "bytes": sizes[method],
            "smaller": sizes["unpruned"] / sizes[method],
            **{f"ms {rows}": ms for rows, ms in latency.items()},
            **{f"faster {rows}": times[0][rows] / ms for rows, ms in latency.items()},
            "units": "-".join(str(layer.shape[0]) for layer in layers),
            "bits": "/".join(str(layer.bits) for layer in layers),
            "precision": "/".join(str(layer.precision) for layer in layers),
        }
    return results


def report(arguments: argparse.Namespace) -> None:
    test, everything = scaled(*fastsb.datasets.load_mnist()[2:]), {}
    for name in arguments.nets:
        stems = [arguments.out / f"{name}-{seed}" for seed in arguments.seeds]
        runs = everything[name] = [measure(stem, arguments.methods, test) for stem in stems]
        rows = []
        for method in runs[0]:
            own = {key: [r[method][key] for r in runs if method in r] for key in runs[0][method]}
            mean = {k: statistics.mean(v) for k, v in own.items() if not isinstance(v[0], str)}
            each = [", ".join(f"{value:.2f}" for value in own[key]) for key in ("error", "kept")]
            size = f"{mean['bytes']:,.0f} ({mean['smaller']:.1f}x)"
            speed = [f"{mean[f'ms {n}']:.3g} ({mean[f'faster {n}']:.1f}x)" for n in LATENCY_ROWS]
            rows.append([method, each[0], f"{mean['ece']:.2f}", each[1], size, *speed])
        header = [name, "error, %", "ECE, %", "r_W, %", "bytes"]
        print(table([*header, *(f"ms, batch {n}" for n in LATENCY_ROWS)], rows), end="\n\n")
        for seed, run in zip(arguments.seeds, runs, strict=True):
            facts = (f"{key} {run['sb-lwta'][key]}" for key in ("units", "bits", "precision"))
            print(f"seed {seed}: {', '.join(facts)}")
        print()
    write_atomically(arguments.out / "results.json", json.dumps(everything, indent=1).encode())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("step", choices=["train", "report"])
    parser.add_argument("--out", type=Path, default=Path("build/mnist-compression"))
    parser.add_argument("--nets", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    chosen = parser.parse_args()
    (train if chosen.step == "train" else report)(chosen)
