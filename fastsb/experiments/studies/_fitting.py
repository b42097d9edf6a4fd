"""What every study does to a split: standardise it, train a network of the zoo, and score it."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastsb._metrics import LEVEL, class_scores
from fastsb.datasets import Split
from fastsb.models import create
from fastsb.models._mixtures import DeepEnsemble
from fastsb.training import CategoricalLikelihood, GaussianLikelihood, History, fit, predict
from fastsb.training._likelihoods import Likelihood

# {"method": a name in the zoo, "model": arguments of `create`, "fit": arguments of `fit`}
Recipe = dict[str, Any]

# The label of a table's one run at twice the epochs, which shows whether the rest are undertrained.
LONGER = "twice as long"
_SHOWN_LAYERS = 12


def revised(recipe: Recipe, **parts: dict[str, Any]) -> Recipe:
    """A copy with some arguments of its "model" or "fit" replaced."""
    return recipe | {name: recipe[name] | values for name, values in parts.items()}


def hold_out(data: Split, share: float) -> Split:
    """The training rows alone, with the last `share` of them in the place of the test rows."""
    cut = len(data.y_train) - max(round(share * len(data.y_train)), 2)
    return Split(data.x_train[:cut], data.y_train[:cut], data.x_train[cut:], data.y_train[cut:])


class Problem:
    """Training rows, and the scales that they give. Integer targets are classes."""

    def __init__(self, x: np.ndarray, y: np.ndarray, device: str) -> None:
        self.device, self.classes = device, int(y.max()) + 1 if y.dtype.kind in "iu" else 0
        self._x_centre, self._x_scale = x.mean(0), np.where(np.ptp(x, axis=0) > 0, x.std(0), 1)
        self.centre, self.scale = float(y.mean()), float(y.std())
        self.x, self.y = self.inputs(x), self.targets(y)

    def inputs(self, x: np.ndarray) -> Tensor:
        standard = (x - self._x_centre) / self._x_scale
        return torch.tensor(standard, dtype=torch.float32, device=self.device)

    def targets(self, y: np.ndarray) -> Tensor:
        if self.classes:
            return torch.tensor(y, dtype=torch.int64, device=self.device)
        return torch.tensor((y - self.centre) / self.scale, dtype=torch.float32, device=self.device)

    def network(self, recipe: Recipe, seed: int) -> nn.Module:
        torch.manual_seed(seed)
        shape, outputs = self.x.shape[1:], self.classes or 1
        return create(recipe["method"], shape, outputs, **recipe["model"]).to(self.device)


class Fitted(NamedTuple):
    problem: Problem
    model: Any
    likelihood: Any
    history: History

    def predict(self, x: np.ndarray, samples: int) -> Any:
        """In standard units."""
        return predict(self.model, self.likelihood, self.problem.inputs(x), num_samples=samples)

    def scores(self, x: np.ndarray, y: np.ndarray, samples: int) -> dict[str, float]:
        """In the target's own units. A regression's log-likelihood is given twice: of the mixture,
        and of the Gaussian with its mean and variance."""
        predicted, y_, scale = self.predict(x, samples), self.problem.targets(y), self.problem.scale
        if self.problem.classes:
            return class_scores(predicted.logits.cpu(), y_.cpu())._asdict()
        gaussian = torch.distributions.Normal(predicted.mean, predicted.stddev, validate_args=False)
        inside = (predicted.cdf(y_) - 0.5).abs() <= LEVEL / 2
        return {
            "rmse": scale * float((predicted.mean - y_).square().mean().sqrt()),
            "log_likelihood": float(predicted.log_prob(y_).mean()) - math.log(scale),
            "gaussian_log_likelihood": float(gaussian.log_prob(y_).mean()) - math.log(scale),
            "coverage": float(inside.float().mean()),
        }

    def structure(self) -> dict[str, Any]:
        """Of the adaptive method: its depth, first keep rates, and units in an average draw."""
        sticks = self.model.stack.sticks
        rates = sticks.keep_rates().tolist()
        return {
            "depth": sticks.depth(),
            "keep_rates": [round(rate, 3) for rate in rates[:_SHOWN_LAYERS]],
            "live_units": sticks.width * sum(rates),
        }


def train(
    problem: Problem,
    recipe: Recipe,
    seed: int,
    model: nn.Module | None = None,
    checkpoint: Path | None = None,
    **options: Any,
) -> Fitted:
    """Trains `model`, by default a new one. The adaptive method alone takes several samples a step.

    Each member of an ensemble is a run by itself, with its own batches and noise scale; the
    ensemble's noise variance is the mean of theirs.
    """
    model = problem.network(recipe, seed) if model is None else model
    members = [*model.members] if isinstance(model, DeepEnsemble) else [model]
    options = {"num_samples": 5 if recipe["method"] == "adaptive" else 1} | recipe["fit"] | options
    likelihoods: list[Likelihood] = []
    for i, member in enumerate(members):
        likelihoods.append(CategoricalLikelihood() if problem.classes else GaussianLikelihood())
        history = fit(
            *(member, likelihoods[i], problem.x, problem.y),
            seed=seed * len(members) + i,
            checkpoint=checkpoint and f"{checkpoint}.{i}",
            progress=False,
            distributed=False,
            **options,
        )
    likelihood = likelihoods[0]
    if len(members) > 1 and not problem.classes:
        variances = [math.exp(2 * each.get_parameter("log_scale").item()) for each in likelihoods]
        likelihood = GaussianLikelihood(math.sqrt(np.mean(variances))).to(problem.device)
    return Fitted(problem, model.eval(), likelihood, history)
