"""What every study does to a split: standardise it, train a network of the zoo, and score it."""

import copy
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import fastsb
from fastsb._metrics import LEVEL, class_scores
from fastsb._types import AnyModule, JsonObject, Option, Predictive
from fastsb.datasets import Split
from fastsb.models import create
from fastsb.nn import SoftplusSticks, members_of
from fastsb.training import (
    CategoricalLikelihood,
    GaussianLikelihood,
    History,
    Likelihood,
    count_batches,
    fit,
    predict,
)

# {"method": a name in the zoo, "model": arguments of `create`, "fit": arguments of `fit`}
# With "squared_error": True, a regression has the authors' loss, on data in their own units.
RunConfig = JsonObject

# This labels a table's one run at twice the epochs, which shows whether the others are
# undertrained.
LONGER = "twice as long"
_SHOWN_LAYERS = 12
_POINTS = 30
_STRUCTURES = 100  # A sampled depth is the mean over this many structures.
# With this scale, the Gaussian's negative log-likelihood is the squared error plus a constant.
_SQUARED_ERROR_SCALE = math.sqrt(0.5)
# These arguments of a stack give the sticks of the authors' code, which all start at the prior.
AUTHORS_STICKS = {"sticks": "softplus", "start_depth": 0}


def with_overrides(config: RunConfig, **parts: JsonObject) -> RunConfig:
    """Return a copy with some arguments of its "model" or "fit" replaced."""
    return config | {name: config[name] | values for name, values in parts.items()}


def default_training(model: JsonObject, **fit: Option) -> RunConfig:
    """Return fastsb's default training, in which the depth follows the data, with these
    arguments.
    """
    return {"method": "adaptive", "model": model, "fit": fit | {"depth_search": True}}


def hold_out(data: Split, share: float = 0.1) -> Split:
    """Return the training rows alone, with the last `share` of them in the place of the test
    rows.
    """
    cut = len(data.y_train) - max(round(share * len(data.y_train)), 2)
    return Split(data.x_train[:cut], data.y_train[:cut], data.x_train[cut:], data.y_train[cut:])


class TrainingSet:
    """The training rows and their means and scales. Integer targets are classes."""

    def __init__(self, x: np.ndarray, y: np.ndarray, device: str, standardise: bool = True) -> None:
        self.device, self.classes = device, int(y.max()) + 1 if y.dtype.kind in "iu" else 0
        self._x_centre, self._x_scale = x.mean(0), np.where(np.ptp(x, axis=0) > 0, x.std(0), 1)
        self.centre, self.scale = float(y.mean()), float(y.std())
        if not standardise:
            self._x_centre, self._x_scale = np.zeros(x.shape[1:]), np.ones(x.shape[1:])
            self.centre, self.scale = 0.0, 1.0
        self.x, self.y = self.inputs(x), self.targets(y)

    def inputs(self, x: np.ndarray) -> Tensor:
        standard = (x - self._x_centre) / self._x_scale
        return torch.tensor(standard, dtype=torch.float32, device=self.device)

    def targets(self, y: np.ndarray) -> Tensor:
        if self.classes:
            return torch.tensor(y, dtype=torch.int64, device=self.device)
        return torch.tensor((y - self.centre) / self.scale, dtype=torch.float32, device=self.device)

    def network(self, config: RunConfig, seed: int) -> nn.Module:
        torch.manual_seed(seed)
        shape, outputs = self.x.shape[1:], self.classes or 1
        options = config["model"]
        if options.get("sticks") == "softplus":  # A job's settings are JSON, and hold no class.
            options = options | {"sticks": SoftplusSticks}
        return create(config["method"], shape, outputs, **options).to(self.device)

    def likelihood(self, config: RunConfig) -> CategoricalLikelihood | GaussianLikelihood:
        if self.classes:
            return CategoricalLikelihood()
        if config.get("squared_error"):
            return GaussianLikelihood(_SQUARED_ERROR_SCALE).requires_grad_(False)
        return GaussianLikelihood()


class Fitted(NamedTuple):
    train_set: TrainingSet
    model: AnyModule
    likelihood: AnyModule
    history: History

    def predict(self, x: np.ndarray, samples: int) -> Predictive:
        """Return the predictive distribution, in the units of training."""
        return predict(self.model, self.likelihood, self.train_set.inputs(x), num_samples=samples)

    def scores(self, x: np.ndarray, y: np.ndarray, samples: int) -> dict[str, float]:
        """Return the scores, in the target's own units.

        A regression's log-likelihood is given twice: of the mixture, and of the Gaussian with its
        mean and variance.
        """
        predicted, scale = self.predict(x, samples), self.train_set.scale
        y_ = self.train_set.targets(y)
        if self.train_set.classes:
            return class_scores(predicted.logits.cpu(), y_.cpu())._asdict()
        gaussian = torch.distributions.Normal(predicted.mean, predicted.stddev, validate_args=False)
        inside = (predicted.cdf(y_) - 0.5).abs() <= LEVEL / 2
        return {
            "rmse": scale * float((predicted.mean - y_).square().mean().sqrt()),
            "log_likelihood": float(predicted.log_prob(y_).mean()) - math.log(scale),
            "gaussian_log_likelihood": float(gaussian.log_prob(y_).mean()) - math.log(scale),
            "coverage": float(inside.float().mean()),
        }

    def noise_scale(self, x: np.ndarray, y: np.ndarray, samples: int) -> float:
        """Return the noise scale that best explains these rows, in the target's own units."""
        likelihood, rows = copy.deepcopy(self.likelihood), self.train_set
        draws = fastsb.sample(self.model, rows.inputs(x), samples, seed=0)
        likelihood.calibrate(draws, rows.targets(y))
        return rows.scale * math.exp(likelihood.log_scale.item())

    def with_noise_scale(self, scale: float) -> "Fitted":
        likelihood = GaussianLikelihood(scale / self.train_set.scale)
        return self._replace(likelihood=likelihood.to(self.train_set.device))

    def structure(self) -> JsonObject:
        """Return the adaptive network's depth, its first keep rates, and the number of units in an
        average draw.
        """
        sticks = self.model.stack.sticks
        rates = sticks.keep_rates().tolist()
        return {
            "depth": sticks.depth(),
            "keep_rates": [round(rate, 3) for rate in rates[:_SHOWN_LAYERS]],
            "live_units": sticks.width * sum(rates),
        }

    def sampled_depth(self) -> float:
        """Return the mean depth of sampled structures. The authors report that of a single one."""
        masks = self.model.stack.sticks.draw(_STRUCTURES, torch.Generator().manual_seed(0))
        layers = torch.arange(1, masks.shape[1] + 1, device=masks.device)
        return float((masks.any(2) * layers).amax(1).float().mean())


def train(
    train_set: TrainingSet,
    config: RunConfig,
    seed: int,
    model: nn.Module | None = None,
    checkpoint: Path | None = None,
    **options: Option,
) -> Fitted:
    """Train `model`, by default a new one. The adaptive method alone takes several samples a step.

    Each member of an ensemble is a run by itself, with its own batches and noise scale; the
    ensemble's noise variance is the mean of theirs.
    """
    model = train_set.network(config, seed) if model is None else model
    members = members_of(model)
    paper = {"num_samples": 5 if config["method"] == "adaptive" else 1, "depth_search": False}
    options = paper | config["fit"] | options
    likelihoods: list[Likelihood] = []
    for i, member in enumerate(members):
        likelihoods.append(train_set.likelihood(config))
        history = fit(
            member,
            likelihoods[i],
            train_set.x,
            train_set.y,
            seed=seed * len(members) + i,
            checkpoint=checkpoint and f"{checkpoint}.{i}",
            progress=False,
            distributed=False,
            **options,
        )
    likelihood = likelihoods[0]
    if len(members) > 1 and not train_set.classes:
        variances = [
            math.exp(2 * member.get_parameter("log_scale").item()) for member in likelihoods
        ]
        likelihood = GaussianLikelihood(math.sqrt(np.mean(variances))).to(train_set.device)
    return Fitted(train_set, model.eval(), likelihood, history)


def train_traced(
    train_set: TrainingSet, config: RunConfig, seed: int, **options: Option
) -> tuple[Fitted, list[tuple[float, Tensor]]]:
    """Train as `train` does, and also return the sticks' a and b (2, K) at even shares of the run.

    The recorded values are buffers of the model, so that a checkpoint holds them too.
    """
    model: AnyModule = train_set.network(config, seed)
    sticks, fit = model.stack.sticks, config["fit"]
    steps = fit["epochs"] * count_batches(len(train_set.x), fit["batch_size"])
    taken, noted_at = train_set.y.new_zeros(2 + _POINTS).long().split([1, 1 + _POINTS])
    values = sticks.log_a.new_zeros(1 + _POINTS, 2, len(sticks.log_a))
    buffers = {"taken": taken, "noted_at": noted_at, "noted": values}
    for name, buffer in buffers.items():
        model.register_buffer(name, buffer)

    def note(*_: object) -> None:
        if model.training:
            step, count = int(taken.add_(1)), int(noted_at.count_nonzero())
            if step * _POINTS >= count * steps:
                noted_at[count], values[count] = step, torch.stack(sticks.concentrations()).detach()

    with model.register_forward_pre_hook(note):
        fitted = train(train_set, config, seed, model, **options)
    for name in buffers:
        delattr(model, name)
    notes = zip(noted_at.tolist(), values, strict=True)
    return fitted, [(step / steps, ab) for step, ab in notes if step]
