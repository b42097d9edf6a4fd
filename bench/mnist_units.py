"""LeNet-300-100 and LeNet-5 with gates on whole units, compressed to a small share of weights.

python -m bench.mnist_units train     # resumes from what is in --out
python -m bench.mnist_units report    # the only step that scores the test images
"""

import argparse
import itertools
from pathlib import Path

import torch

import fastsb
from bench import latency
from bench.formatting import table
from bench.mnist_compression import RECIPES, scaled, split, weights_in
from fastsb._structure import count_weights
from fastsb.compression import Candidates
from fastsb.io import describe_layers
from fastsb.training import CategoricalLikelihood, LabelledRows, fit

# The epochs with gates, the share of the weights to keep, and the epochs of fine-tuning.
PLANS = {"LeNet-300-100": (24, 0.03, 90), "LeNet-5": (12, 0.015, 20)}


def train(name: str, seed: int, path: Path) -> None:
    (rows, held_out), (epochs, share, tuning) = split(), PLANS[name]
    torch.manual_seed(seed)
    model = RECIPES[name].network(competitors=1, unit_gates=True)
    options = {"batch_size": RECIPES[name].batch_size, "seed": seed}
    gated = {"kl_weight": 0.4, "kl_warmup": 0.3, "checkpoint": path.with_suffix(".checkpoint")}
    fit(model, CategoricalLikelihood(), *rows, epochs=epochs, **gated, **options)
    options |= {"epochs": tuning, "batch_size": 250, "lr": 8e-3, "input_dropout": 0.12}
    options["sparse_filters"] = True
    small = fastsb.compress(model, held_out, train=rows, budget=None, max_kept=share, **options)
    fastsb.save(small, path)
    print(f"{path.stem}, on the validation images\n{small.report}\n", flush=True)


def report(paths: dict[str, list[Path]]) -> None:
    test, rows, timed = scaled(*fastsb.datasets.load_mnist()[2:]), [], []
    for name, own in paths.items():
        models = [*map(fastsb.load, own)]
        whole = Candidates(RECIPES[name].network(competitors=1).eval(), test[0]).unpruned
        errors = (100 * LabelledRows("test", test, m).score(m).error for m in models)
        kept = (100 * weights_in(m) / count_weights(whole, nonzero=False) for m in models)
        units = ("-".join(str(layer.shape[0]) for layer in describe_layers(m)) for m in models)
        numbers = (", ".join(f"{value:.2f}" for value in each) for each in (errors, kept))
        rows.append([name, *numbers, ", ".join(units)])
        timed += latency.latency_rows(name, [whole, models[0]], test[0])
    print(table(["Network", "Error, %", "r_W, %", "Units left"], rows), end="\n\n")
    print(table(latency.HEADER, timed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("step", choices=["train", "report"])
    parser.add_argument("--out", type=Path, default=Path("build/mnist-units"))
    parser.add_argument("--nets", nargs="+", choices=PLANS, default=list(PLANS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    chosen = parser.parse_args()
    files = {n: [chosen.out / f"{n}-{seed}.fastsb" for seed in chosen.seeds] for n in chosen.nets}
    if chosen.step == "report":
        report(files)
    else:
        chosen.out.mkdir(parents=True, exist_ok=True)
        for (i, seed), name in itertools.product(enumerate(chosen.seeds), files):
            if not files[name][i].exists():
                train(name, seed, files[name][i])
