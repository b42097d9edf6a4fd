"""Compares fastsb's predictive distributions with those of other methods:
`python -m bench.uncertainty`. It needs `laplace-torch`.

Each fit has one thread. Finished ones are kept in the output folder, so a stopped study resumes;
empty the folder after a change to training.
"""

import argparse
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import joblib
import numpy as np
import torch
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import fastsb
from bench.formatting import table
from bench.rivals.ensembles import MEMBERS, PlainNet, trained
from fastsb.datasets import UCI_NAMES, load_fashion_mnist, load_mnist, load_uci, periodic
from fastsb.models import MLP, create
from fastsb.nn import Ensemble
from fastsb.training import (
    CategoricalLikelihood,
    GaussianLikelihood,
    GaussianMixture,
    Likelihood,
    fit,
    predict,
)

Scores = dict[str, list[float]]  # These are the measures of each method.

_OURS: dict[str, Callable[[int, int], nn.Module]] = {
    "`MLP`": MLP,
    "`Ensemble`": lambda inputs, outputs: Ensemble(lambda: MLP(inputs, outputs)),
    "MC dropout": lambda inputs, outputs: create("mc_dropout", inputs, outputs, depth=2),
}
_IMAGES = {"MNIST": load_mnist, "Fashion-MNIST": load_fashion_mnist}
_FIRST_SEED, _SAMPLES, _KNOWN_CLASSES = 100, 30, 6
_IMAGE_SEEDS, _UCI_SPLITS, _GAP_FEATURES, _PERIODIC_SEEDS = 3, 5, 3, 10


def _fitted(
    kind: type[Likelihood],
    x: Tensor,
    y: Tensor,
    outputs: int,
    seed: int,
    names: tuple[str, ...] = (*_OURS,),
) -> Iterator[tuple[str, nn.Module, Likelihood]]:
    torch.set_num_threads(1)
    for name in names:
        torch.manual_seed(seed)
        model, likelihood = _OURS[name](x.shape[1], outputs), kind()
        fit(model, likelihood, x, y, seed=seed, progress=False)
        yield name, model, likelihood


def _laplace(net: nn.Module, x: Tensor, y: Tensor, noise: float = 1.0) -> Callable[..., Tensor]:
    """Return the last layer's approximation, with the prior that maximises the evidence."""
    from laplace import Laplace

    task = "regression" if y.is_floating_point() else "classification"
    result = Laplace(net, task, "last_layer", "kron", sigma_noise=noise)
    result.fit(DataLoader(TensorDataset(x, y[:, None] if task == "regression" else y), 1024))
    result.optimize_prior_precision(pred_type="glm", method="marglik")
    return result


def _class_probabilities(x: Tensor, y: Tensor, new: Tensor, seed: int) -> dict[str, Tensor]:
    """Return the probabilities (samples, rows, classes) of each method."""
    classes, found = int(y.max()) + 1, {}
    for name, model, likelihood in _fitted(CategoricalLikelihood, x, y, classes, seed):
        draws = fastsb.sample(model, new, _SAMPLES, seed=0)
        found[name] = (draws / likelihood.temperature).softmax(2)
    nets = [trained(PlainNet(x.shape[1], classes), x, y) for _ in range(MEMBERS)]
    with torch.no_grad():
        each = torch.stack([net(new).softmax(1) for net in nets])
    found |= {"One plain network": each[:1], "Five plain networks": each}
    approximation = _laplace(nets[0], x, y)
    parts = [approximation.predictive_samples(rows, n_samples=_SAMPLES) for rows in new.split(2048)]
    return found | {"Laplace": torch.cat(parts, 1).detach()}


def _aurocs(probabilities: Tensor, is_unfamiliar: Tensor) -> list[float]:
    """Return those by the entropy and by the mutual information."""
    entropy = torch.special.entr(probabilities.mean(0)).sum(1)
    information = entropy - torch.special.entr(probabilities).sum(2).mean(0)
    return [float(roc_auc_score(is_unfamiliar, score)) for score in (entropy, information)]


def images(name: str, seed: int) -> Scores:
    data, other = _IMAGES[name](), next(load for key, load in _IMAGES.items() if key != name)()
    mean, scale = data.x_train.mean(), data.x_train.std()
    x, x_test, x_other = (
        torch.tensor((each - mean) / scale).float().flatten(1)
        for each in (data.x_train, data.x_test, other.x_test)
    )
    y, y_test, rows = (
        torch.tensor(data.y_train).long(),
        torch.tensor(data.y_test).long(),
        len(x_test),
    )
    whole = _class_probabilities(x, y, torch.cat([x_test, x_other]), seed)
    known = y < _KNOWN_CLASSES
    partial, scores = _class_probabilities(x[known], y[known], x_test, seed), {}
    for method, probabilities in whole.items():
        predicted = probabilities[:, :rows].mean(0)
        scores[method] = [
            100 * float((predicted.argmax(1) != y_test).float().mean()),
            -float(predicted[torch.arange(rows), y_test].clamp(min=1e-30).log().mean()),
            *_aurocs(probabilities, torch.arange(probabilities.shape[1]) >= rows),
            *_aurocs(partial[method], y_test >= _KNOWN_CLASSES),
        ]
    return scores


def _standardised(*arrays: np.ndarray) -> list[Tensor]:
    """Return x, y and the new x and y, by the moments of the first two."""
    moments = [
        (each.mean(0), np.where(np.ptp(each, axis=0) > 0, each.std(0), 1)) for each in arrays[:2]
    ]
    pairs = zip(arrays, moments * 2, strict=True)
    return [torch.tensor((each - mean) / scale).float() for each, (mean, scale) in pairs]


def _regression_scores(predicted: GaussianMixture, y: Tensor) -> list[float]:
    lower, upper = predicted.interval(0.9)
    rmse, is_inside = (predicted.mean - y).square().mean().sqrt(), (lower <= y) & (y <= upper)
    return [float(predicted.log_prob(y).mean()), float(rmse), float(is_inside.float().mean())]


def uci(name: str, number: int, has_gap: bool) -> Scores:
    """A gap is the middle third of the rows in the order of a feature (Foong et al. 2019).

    The plain networks' noise scale is fitted on a tenth of the rows, which they do not train on.
    """
    split, seed = load_uci(name, 0 if has_gap else number)[:4], _FIRST_SEED + number
    if has_gap:
        x, y = np.concatenate(split[0::2]), np.concatenate(split[1::2])
        feature = np.flatnonzero(np.ptp(x, axis=0))[number]
        low, middle, high = np.array_split(np.argsort(x[:, feature], kind="stable"), 3)
        ends = np.random.default_rng(seed).permutation(np.concatenate([low, high]))
        split = x[ends], y[ends], x[middle], y[middle]
    x, y, x_test, y_test = _standardised(*split)
    scores = {
        method: _regression_scores(predict(model, likelihood, x_test, num_samples=_SAMPLES), y_test)
        for method, model, likelihood in _fitted(GaussianLikelihood, x, y, 1, seed)
    }
    cut = len(x) * 9 // 10
    nets = [trained(PlainNet(x.shape[1], 1), x[:cut], y[:cut]) for _ in range(MEMBERS)]
    with torch.no_grad():
        held_out, new = (torch.stack([net(rows) for net in nets]) for rows in (x[cut:], x_test))
    for method, count in ("Five plain networks", MEMBERS), ("One plain network", 1):
        (likelihood := GaussianLikelihood()).calibrate(held_out[:count], y[cut:])
        scores[method] = _regression_scores(likelihood.predictive(new[:count]), y_test)
    noise = math.exp(likelihood.log_scale.item())
    mean, variance = (
        t.detach().flatten() for t in _laplace(nets[0], x[:cut], y[:cut], noise)(x_test)
    )
    laplace = GaussianMixture(mean[None], (variance + noise**2).sqrt()[None])
    return scores | {"Laplace": _regression_scores(laplace, y_test)}


def wave(rows: int, seed: int) -> Scores:
    x, y = periodic(rows + 1000, seed=seed)
    x, y, x_test, y_test = _standardised(x[:rows], y[:rows], x[rows:], y[rows:])
    scores = {
        method: _regression_scores(predict(model, likelihood, x_test, num_samples=_SAMPLES), y_test)
        for method, model, likelihood in _fitted(GaussianLikelihood, x, y, 1, seed, (*_OURS,)[:2])
    }
    kernel = kernels.ConstantKernel() * kernels.Matern(nu=2.5) + kernels.WhiteKernel()
    process = GaussianProcessRegressor(kernel, n_restarts_optimizer=5, random_state=seed)
    moments = process.fit(x.double(), y.double()).predict(x_test.double(), return_std=True)
    predicted = GaussianMixture(*(torch.tensor(part).float()[None] for part in moments))
    return scores | {"A Matérn Gaussian process": _regression_scores(predicted, y_test)}


def _rows(label: str, runs: list[Scores], formats: str) -> list[list[str]]:
    """Return a row of means and standard errors for each method."""
    rows = []
    for method in runs[0]:
        values = np.array([run[method] for run in runs])
        columns = zip(values.mean(0), stats.sem(values), formats.split(), strict=True)
        rows.append([label, method, *(f"{m:{spec}} ± {e:{spec}}" for m, e, spec in columns)])
    return rows


def _uci_table(runs: dict[str, list[Scores]]) -> str:
    methods = [*next(iter(runs.values()))[0]]
    means = np.array(
        [np.mean([[run[m] for m in methods] for run in own], 0) for own in runs.values()]
    )
    rows = [
        [name.capitalize(), *(f"{v:.2f}" for v in row[:, 0])]
        for name, row in zip(runs, means, strict=True)
    ]
    rows.append(["Mean log-likelihood", *(f"{v:.2f}" for v in means.mean(0)[:, 0])])
    rows.append(["Median log-likelihood", *(f"{v:.2f}" for v in np.median(means, 0)[:, 0])])
    rows.append(["Mean RMSE", *(f"{v:.3f}" for v in means.mean(0)[:, 1])])
    rows.append(["Mean coverage", *(f"{v:.0%}" for v in means.mean(0)[:, 2])])
    return table(["Data", *methods], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/uncertainty"))
    parser.add_argument("--jobs", type=int, default=-1, help="fits at a time (default: all cores)")
    arguments = parser.parse_args()
    memory, parallel = joblib.Memory(arguments.out, verbose=0), joblib.Parallel(arguments.jobs)

    def run(study: Callable[..., Scores], *grid: object) -> list[Scores]:
        cached = joblib.delayed(memory.cache(study))
        return parallel(cached(*cell) for cell in itertools.product(*grid))

    seeds = range(_FIRST_SEED, _FIRST_SEED + _PERIODIC_SEEDS)
    rows = [
        row for n in (16, 40, 100) for row in _rows(str(n), run(wave, [n], seeds), ".2f .3f .0%")
    ]
    print(table(["Rows", "Method", "Log-likelihood", "RMSE", "Coverage"], rows), flush=True)
    measures = ["Error, %", "NLL", "Other set: entropy", "Other set: MI"]
    measures += ["Other classes: entropy", "Other classes: MI"]
    runs = {name: run(images, [name], seeds[:_IMAGE_SEEDS]) for name in _IMAGES}
    rows = [row for name in _IMAGES for row in _rows(name, runs[name], ".2f" + " .3f" * 5)]
    print("\n" + table(["Data", "Method", *measures], rows), flush=True)
    for has_gap, count in (False, _UCI_SPLITS), (True, _GAP_FEATURES):
        found = iter(run(uci, UCI_NAMES, range(count), [has_gap]))
        print(
            "\n" + _uci_table({name: [*itertools.islice(found, count)] for name in UCI_NAMES}),
            flush=True,
        )


if __name__ == "__main__":
    main()
