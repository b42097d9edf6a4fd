"""Fitted models as torch modules, from rows of numbers and codes to all that is predicted."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastsb._metrics import LEVEL
from fastsb.estimators._blanks import BlankModel
from fastsb.estimators._encoding import Encoder
from fastsb.estimators._network import MEMBERS, StoredNetworks
from fastsb.estimators._target_range import TargetRange
from fastsb.training import select_members

# Rows come in multiples of this, padded if need be: torch rounds the rest of an array differently,
# and a row's prediction must not depend on its company.
_CHUNK_ROWS = 64
# Whole chunks go through together until their rows have about this many inputs and outputs.
_CELLS_AT_ONCE, _MOST_CHUNKS = 1 << 17, 64


def pool_means(draws: Sequence[Tensor], weights: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Each member's prediction (members, B), and the variance between all the networks (B,).

    `draws` has each ensemble's (members, S, B, 1). The variance adds that between the members, that
    between the ensembles, and that between a member's structures.
    """
    shares = torch.tensor(weights, dtype=torch.float64)
    outputs = torch.stack(list(draws))[..., 0].double()
    expected, others = outputs[:, :, 0], max(outputs.shape[1] * (outputs.shape[2] - 1), 1)
    members, means = (expected * shares[:, None, None]).sum(0), expected.mean(1)
    variances = (
        (expected - means[:, None]).square().sum(1) / (len(members) - 1)
        + (means - members.mean(0)).square()
        + (outputs[:, :, 1:] - expected[:, :, None]).square().sum((1, 2)) / others
    )
    return members, (variances * shares[:, None]).sum(0)


def pool_scales(draws: Tensor) -> Tensor:
    return draws[:, 0, :, 0].double().mean(0)


@dataclass(frozen=True)
class TemperatureScaling:
    """Each network's logits are multiplied by `inverse_temperature`. The share `label_smoothing` of
    its probability is then spread evenly, as n rows cannot show an error rate below about 1 / n."""

    inverse_temperature: float
    label_smoothing: float

    def __call__(self, logits: Tensor) -> Tensor:
        # With the classes first in memory, torch vectorises over the rows, however few classes.
        by_class = logits.movedim(-1, 0).contiguous().double() * self.inverse_temperature
        probabilities = by_class.softmax(0).mul_(1 - self.label_smoothing)
        return probabilities.add_(self.label_smoothing / logits.shape[-1]).movedim(0, -1)


def _entropy(probabilities: Tensor) -> Tensor:
    return -(probabilities * probabilities.log()).sum(-1)


def pool_classes(
    draws: Sequence[Tensor],
    weights: Sequence[float],
    scaling: TemperatureScaling,
    *,
    with_entropy: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Return the networks' mean probabilities (B, classes), and their mean entropy (B,) if asked.

    `draws` has each ensemble's logits (members, S, B, classes).
    """
    means, entropies = [], []
    for logits, weight in zip(draws, weights, strict=True):
        probabilities = scaling(logits).flatten(0, 1)
        share = probabilities.new_tensor(weight / sum(weights))
        means.append(share * probabilities.movedim(-1, 0).mean(1).T)
        if with_entropy:
            entropies.append(share * _entropy(probabilities).mean(0))
    return reduce(torch.add, means), reduce(torch.add, entropies) if with_entropy else None


class Predictor(nn.Module):
    """`calibration` is a regression's `NoiseModel`, or a classifier's `TemperatureScaling`.

    Attributes:
        blanks: None in files of formats 2 and 3.
        inflation: What other rows than the held-out ones have asked for: it multiplies the standard
            deviations, or divides the logits.
        importances: Of the columns that it reads.
    """

    def __init__(
        self, encoder: Encoder, ensembles: Sequence[Any], weights: Sequence[float], calibration: Any
    ) -> None:
        super().__init__()
        self.encoder, self.weights, self.calibration = encoder, [*weights], calibration
        self.ensembles: Any = nn.ModuleList(ensembles)
        self.blanks: BlankModel | None = None
        self.inflation, self.importances = 1.0, list[float]()

    def networks(self, *, expected_only: bool = False) -> list[StoredNetworks]:
        """Return the networks of each ensemble, for any number of calls of `forward`."""
        return [
            ensemble.stored_networks(expected_only=expected_only) for ensemble in self.ensembles
        ]

    def held_out_networks(self, pairs: Tensor) -> list[StoredNetworks]:
        """Return networks in which only the members `pairs` (rows, 2) predict each row."""

        def restricted(networks: StoredNetworks) -> StoredNetworks:
            return lambda encoded: select_members(networks(encoded), pairs)

        return [*map(restricted, self.networks(expected_only=True))]

    def _with_blanks(self, x: Tensor) -> tuple[Tensor, Any, Any]:
        x, effect, variance = (x, None, None) if self.blanks is None else self.blanks(x)
        return self.encoder(x), effect, variance

    def adopt_calibration(self, other: Any, x: np.ndarray) -> None:
        """From a predictor that was calibrated on the rows `x`, which this one has learned from."""
        raise NotImplementedError

    @torch.no_grad()
    def run(self, columns: Sequence[np.ndarray], rows: int, **options: bool) -> list[np.ndarray]:
        """Call `forward` with those options, on any number of rows in bounded memory."""
        cells = _CHUNK_ROWS * (len(columns) + MEMBERS * self.ensembles[0].size.outputs)
        step = _CHUNK_ROWS * min(max(_CELLS_AT_ONCE // cells, 1), _MOST_CHUNKS)
        networks, results = self.networks(), list[np.ndarray]()
        for start in range(0, max(rows, 1), step):
            count = min(step, rows - start)
            chunk = np.zeros((max(count + -count % _CHUNK_ROWS, _CHUNK_ROWS), len(columns)))
            for i, column in enumerate(columns):
                chunk[:count, i] = column[start : start + count]
            outputs = self(torch.from_numpy(chunk), networks, **options)
            results = results or [np.empty((rows, *out.shape[1:])) for out in outputs]
            for result, out in zip(results, outputs, strict=True):
                result[start : start + count] = out[:count].numpy()
        return results


class RegressionPredictor(Predictor):
    """Returns the mean, the model's and the noise's standard deviation."""

    def __init__(self, *parts: Any, scales: nn.Module | None, units: Sequence[float]) -> None:
        super().__init__(*parts)
        self.scales: Any = scales
        (self.centre, self.scale), self.target_range = units, TargetRange()

    def adopt_calibration(self, other: Any, x: np.ndarray) -> None:
        """Where those rows are noisier, this one has already learned part of the correction."""
        own, wanted = (
            np.hypot(*each.run([*x.T], len(x))[1:]) * np.ptp(each.calibration.shape.interval(LEVEL))
            for each in (self, other)
        )
        self.inflation = min(other.inflation, float(np.median(wanted / own)))

    def networks(self, *, expected_only: bool = False) -> list[StoredNetworks]:
        """The networks of the noise's scale come last, if it varies."""
        of_noise = [] if self.scales is None else [self.scales.stored_networks(expected_only=True)]
        return [*super().networks(expected_only=expected_only), *of_noise]

    def forward(self, x: Tensor, networks: Sequence[StoredNetworks]) -> tuple[Tensor, ...]:
        encoded, shift, variance = self._with_blanks(x)
        draws = [network(encoded) for network in networks]
        members, spread = pool_means(draws[: len(self.ensembles)], self.weights)
        mean = members.mean(0)
        g = torch.zeros_like(spread) if self.scales is None else pool_scales(draws[-1])
        model, noise = self.calibration.stds(spread, g)
        if self.blanks is not None:
            mean, model = mean + shift, (model.square() + variance).sqrt()
        # As tensors, because ONNX rounds scalars to float32.
        numbers = self.centre, self.scale, self.scale * self.inflation, *self.target_range[:2]
        centre, scale, width, low, high = x.new_tensor(numbers)
        return (centre + scale * mean).maximum(low).minimum(high), width * model, width * noise


class ClassPredictor(Predictor):
    """Returns the probabilities, and unless `with_entropy` is False their entropy's parts from the
    model and from the noise.

    A row with blanks keeps exp(their effect) of its probabilities, and the rest goes to the
    classes' `priors`. `conformal_scores` has evenly spaced quantiles of the probability that
    held-out rows gave their own class.
    """

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.priors, self.conformal_scores = list[float](), list[float]()

    def adopt_calibration(self, other: Any, x: np.ndarray) -> None:
        self.inflation, self.conformal_scores = other.inflation, other.conformal_scores

    def forward(
        self, x: Tensor, networks: Sequence[StoredNetworks], *, with_entropy: bool = True
    ) -> tuple[Tensor, ...]:
        (encoded, effect, _), own = self._with_blanks(x), self.calibration
        scaling = TemperatureScaling(own.inverse_temperature / self.inflation, own.label_smoothing)
        draws = [network(encoded) for network in networks]
        probabilities, noise = pool_classes(draws, self.weights, scaling, with_entropy=with_entropy)
        if self.blanks is not None:
            kept = effect.exp()[:, None]
            probabilities = kept * probabilities + (1 - kept) * x.new_tensor(self.priors)
        if noise is None:
            return (probabilities,)
        entropy = _entropy(probabilities)
        if self.blanks is not None:
            noise = torch.where(effect < 0, noise.minimum(entropy), noise)
        return probabilities, (entropy - noise).clamp(min=0), noise
