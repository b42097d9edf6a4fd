"""The second supplement: SB-LWTA against SB-ReLU and three compression baselines, on four networks.

Every method has the same epochs, and ends in the steps of `fastsb.compress` with the same budget.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastsb import models
from fastsb._structure import count_weights
from fastsb._types import JsonObject, Options
from fastsb.compression import Candidates, Goal, Judge, Tuning, prune
from fastsb.experiments.runner import Job, JobState
from fastsb.experiments.studies import PUBLISHED_SCALE
from fastsb.experiments.studies._data import COLOUR_DIGITS, DIGITS, ImageSet, load_images
from fastsb.experiments.studies.fitting import LONGER, hold_out
from fastsb.io import describe_layers
from fastsb.models.baselines import Scales
from fastsb.training import CategoricalLikelihood, LabelledRows, fit, fit_in_two_stages

METHODS: dict[str, JsonObject] = {
    "sb_lwta_2": {"competitors": 2},
    "sb_lwta_4": {"competitors": 4},
    "sb_relu": {"competitors": 1},
    **{name: {"method": name} for name in ("vibnet", "bc_gnj", "bc_ghs")},
}
UNIT_GATES = "unit_gates"  # This is fastsb's addition to SB-LWTA-2, and no part of the paper.
_MODELS = METHODS | {UNIT_GATES: {"competitors": 2, "unit_gates": True}}
# SB-LWTA's row of Table 1 comes first, then its baselines, and last the methods that the table
# lacks.
_MOST_DECISIVE_FIRST = "sb_lwta_2", "vibnet", "bc_gnj", "bc_ghs", "sb_relu", "sb_lwta_4"
# Pruning may add this much validation error, and so may the choice of a smaller model.
BUDGET = 0.002
_CROP_MARGIN = 4  # A random crop moves by up to this many pixels.


class _Plan(NamedTuple):
    data: str
    seeds: int
    epochs: tuple[int, int]  # These are the epochs of training and of fine-tuning.
    batch: int
    factors: tuple[float, ...] = (1.0,)  # Each factor multiplies the method's weight on its KL.


# The grid reaches a weight of 1, the plain bound, for SB-LWTA and BC.
_GRID = 0.5, 1.0, 2.0, 5.0, 10.0
_CPU = {
    "LeNet300": _Plan("mnist", seeds=2, epochs=(30, 10), batch=250, factors=(1.0, 2.0)),
    "LeNet5": _Plan("mnist", seeds=2, epochs=(12, 3), batch=125),
    "CifarNet": _Plan("cifar10", seeds=1, epochs=(2, 1), batch=125),
}
SCALES = {
    "quick": {
        "LeNet300": _Plan(DIGITS, seeds=2, epochs=(2, 1), batch=64, factors=(1.0, 2.0)),
        "LeNet5": _Plan(DIGITS, seeds=1, epochs=(1, 0), batch=64),
    },
    "cpu": _CPU,
    "long": _CPU | {"LeNet300": _CPU["LeNet300"]._replace(seeds=3)},
    "gpu": {"VGG": _Plan("cifar10", seeds=2, epochs=(300, 10), batch=125, factors=(1.0, 5.0))},
    "paper": {
        "LeNet300": _Plan("mnist", seeds=5, epochs=(200, 30), batch=125, factors=_GRID),
        "LeNet5": _Plan("mnist", seeds=5, epochs=(200, 30), batch=125, factors=_GRID),
        "CifarNet": _Plan("cifar10", seeds=5, epochs=(200, 10), batch=125, factors=_GRID),
        "VGG": _Plan("cifar10", seeds=5, epochs=(300, 10), batch=125, factors=_GRID),
    },
}
_CURVE = 0.3, 1.0, 3.0  # Each factor on the KL's weight gives one point of a curve.
_ON_CURVES = "sb_lwta_2", UNIT_GATES, "vibnet", "bc_gnj", "bc_ghs"
_CURVE_SCALES = {
    "quick": {"LeNet300": SCALES["quick"]["LeNet300"]},
    "cpu": {"LeNet300": _CPU["LeNet300"]._replace(factors=_CURVE)},
    "long": {"LeNet300": _CPU["LeNet300"]._replace(factors=_CURVE, seeds=3)},
    "paper": {name: SCALES["paper"][name] for name in ("LeNet300", "LeNet5")},
}
_KL_WEIGHTS = dict.fromkeys(_MODELS, 0.2) | {"vibnet": 20.0, "bc_gnj": 0.1, "bc_ghs": 0.1}


class _Jitter(nn.Module):
    """Applies the flips and crops of Zagoruyko and Komodakis (2016) in training."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        count, side = len(x), torch.arange(x.shape[-1], device=x.device)
        rows, columns = side + torch.randint(2 * _CROP_MARGIN + 1, (2, count, 1), device=x.device)
        columns = columns.where(torch.rand(count, 1, device=x.device) < 0.5, columns.flip(1))
        padded = F.pad(x, (_CROP_MARGIN,) * 4, "reflect").movedim(1, -1)
        image = torch.arange(count, device=x.device)[:, None, None]
        return padded[image, rows[:, :, None], columns[:, None]].movedim(-1, 1)


def _train(
    settings: JsonObject, train_set: ImageSet, kl_weight: float, seed: int, workspace: JobState
) -> nn.Module:
    torch.manual_seed(seed)
    model = getattr(models, settings["network"])(**settings["model"]).to(workspace.device)
    trained = nn.Sequential(_Jitter(), model) if settings["jitter"] else model
    options = settings["fit"] | {"kl_weight": kl_weight, "seed": seed}
    options |= {
        "checkpoint": workspace.checkpoint(kl_weight),
        "progress": False,
        "distributed": False,
    }
    loop: Callable[..., object] = fit_in_two_stages if isinstance(options["epochs"], list) else fit
    loop(trained, CategoricalLikelihood(), train_set.x, train_set.y, **options)
    for module in model.modules():
        # The baselines' fixed thresholds can cost more than the budget.
        if isinstance(module, Scales):
            module.threshold = 0.0
    return model


def train_and_compress(settings: JsonObject, seed: int, workspace: JobState) -> JsonObject:
    """Train and compress under each of the "kl_weights". Return the smallest model among those
    within the budget of the least validation error.
    """
    data = load_images(settings["data"])
    x, y, x_held, y_held = hold_out(data)
    train_set = ImageSet(x, y, workspace.device, standardise=x.shape[1] > 1)

    def run(kl_weight: float) -> JsonObject:
        model = _train(settings, train_set, kl_weight, seed, workspace)
        training = LabelledRows("train", (train_set.x, train_set.y), model)
        held = LabelledRows("validation", (train_set.inputs(x_held), y_held), model)
        test = LabelledRows("test", (train_set.inputs(data.x_test), data.y_test), model)
        tuning = settings["tuning"] | {"seed": seed, "progress": False}
        tuning["checkpoint"] = workspace.checkpoint(["fine-tuning", kl_weight])
        dropout = tuning.pop("input_dropout")
        candidates = Candidates(model, rows := held.data[0])
        repair = Tuning(training, tuning, dropout) if tuning["epochs"] else None
        result = prune(candidates, Judge(model, rows, held), rows, Goal(settings["budget"]), repair)
        layers = describe_layers(result.model)
        weights = sum(layer.weights for layer in layers)
        return {
            "kl_weight": kl_weight,
            "validation": {"error": held.score(result.model).error},
            "unpruned_error": test.score(model).error,
            "error": test.score(result.model).error,
            "kept": weights / count_weights(candidates.unpruned, nonzero=False),
            "mean_bits": sum(layer.weights * layer.bits for layer in layers) / max(weights, 1),
            "layers": [vars(layer) for layer in layers],
        }

    tried = [
        workspace.once(weight, functools.partial(run, weight)) for weight in settings["kl_weights"]
    ]
    limit = min(result["validation"]["error"] for result in tried) + settings["budget"]
    good = (result for result in tried if result["validation"]["error"] <= limit + 1e-9)
    return min(good, key=lambda result: result["kept"])


def _job(preset: str, network: str, scale: _Plan, method: str, seed: int) -> Job:
    epochs, tuning_epochs = scale.epochs
    fit = {"epochs": epochs, "batch_size": scale.batch, "lr": 2e-3, "kl_warmup": 0.3}
    options: JsonObject = fit | {"num_samples": 1}
    if network == "VGG" and "competitors" in _MODELS[method]:
        options["epochs"] = [epochs - epochs // 2, max(epochs // 2, 1)]
    tuning = {"epochs": tuning_epochs, "batch_size": 250, "lr": 3e-3}
    colour = scale.data in ("cifar10", COLOUR_DIGITS)
    settings = {
        "data": scale.data,
        "network": network,
        "model": _MODELS[method],
        "fit": options,
        "jitter": colour and preset in PUBLISHED_SCALE,
        "kl_weights": [factor * _KL_WEIGHTS[method] for factor in scale.factors],
        "budget": BUDGET,
        "tuning": tuning | {"input_dropout": 0.0 if colour else 0.1},
    }
    listing: Options = {"label": f"{network}, {method}", "epochs": f"{epochs} + {tuning_epochs}"}
    return Job(
        "compression", train_and_compress, settings, seed, trials=len(scale.factors), **listing
    )


def jobs(preset: str) -> list[Job]:
    listed = []
    for network, scale in SCALES[preset].items():
        runs = [(method, seed) for seed in range(scale.seeds) for method in METHODS]
        if preset == "gpu":
            runs.sort(key=lambda run: _MOST_DECISIVE_FIRST.index(run[0]))
        listed += [_job(preset, network, scale, *run) for run in runs]
        # Results of one seed are never ranked.
        if preset not in PUBLISHED_SCALE and scale.seeds > 1:
            twice = scale._replace(epochs=(2 * scale.epochs[0], scale.epochs[1]))
            longer = _job(preset, network, twice, "bc_gnj", seed=0)
            listed.append(replace(longer, label=f"{network}, {LONGER}"))
    return listed


def tradeoff_jobs(preset: str) -> list[Job]:
    """Return a job for each point on each method's curve of the error against the weights kept."""
    return [
        replace(
            _job(preset, network, scale._replace(factors=(factor,)), method, seed),
            label=f"{network}, {method} x {factor:g}",
        )
        for network, scale in _CURVE_SCALES[preset].items()
        for seed in range(scale.seeds)
        for method in _ON_CURVES
        for factor in scale.factors
    ]
