"""Fitted models as torch modules, from rows of numbers and codes to all that is predicted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastsb.estimators._encoding import Encoder

# Rows come in multiples of this, padded if need be: torch rounds the rest of an array differently,
# and a row's prediction must not depend on its company.
_CHUNK_ROWS = 512
# Whole chunks go through together until their rows have about this many inputs and outputs.
_CELLS_AT_ONCE, _MOST_CHUNKS = 1 << 17, 8


def pool_means(draws: Sequence[Tensor], weights: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Each member's prediction (members, B), and the variance between all the networks (B,).

    `draws` has each ensemble's (members, S, B, 1). The variance adds that between the members, that
    between the ensembles, and that between a member's structures.
    """
    shares = torch.tensor(weights, dtype=torch.float64)
    outputs = torch.stack(list(draws))[..., 0].double()
    expected = outputs[:, :, 0]
    members, means = (expected * shares[:, None, None]).sum(0), expected.mean(1)
    variances = (
        (expected - means[:, None]).square().sum(1) / (len(members) - 1)
        + (means - members.mean(0)).square()
        + (outputs[:, :, 1:] - expected[:, :, None]).square().mean((1, 2))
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
        probabilities = (logits.double() * self.inverse_temperature).softmax(-1)
        return probabilities * (1 - self.label_smoothing) + self.label_smoothing / logits.shape[-1]


def _entropy(probabilities: Tensor) -> Tensor:
    return -(probabilities * probabilities.log()).sum(-1)


def pool_classes(
    draws: Sequence[Tensor], weights: Sequence[float], scaling: TemperatureScaling
) -> tuple[Tensor, Tensor]:
    """Each member's probabilities (members, B, classes), and the networks' mean entropy (B,)."""
    shares, each = torch.tensor(weights, dtype=torch.float64), scaling(torch.stack(list(draws)))
    shares = shares / shares.sum()
    members = (each.mean(2) * shares[:, None, None, None]).sum(0)
    return members, (_entropy(each).mean((1, 2)) * shares[:, None]).sum(0)


class Predictor(nn.Module):
    """`calibration` is a regression's `NoiseModel`, or a classifier's `TemperatureScaling`."""

    def __init__(
        self, encoder: Encoder, ensembles: Sequence[Any], weights: Sequence[float], calibration: Any
    ) -> None:
        super().__init__()
        self.encoder, self.weights, self.calibration = encoder, [*weights], calibration
        self.ensembles: Any = nn.ModuleList(ensembles)

    def _draws(self, encoded: Tensor) -> list[Tensor]:
        return [ensemble.stored_draws(encoded) for ensemble in self.ensembles]

    @torch.no_grad()
    def run(self, columns: Sequence[np.ndarray], rows: int) -> list[np.ndarray]:
        """`forward`, for any number of rows in bounded memory."""
        cells = _CHUNK_ROWS * (len(columns) + self.ensembles[0].head.bias.numel())
        step = _CHUNK_ROWS * min(max(_CELLS_AT_ONCE // cells, 1), _MOST_CHUNKS)
        results: list[np.ndarray] = []
        for start in range(0, max(rows, 1), step):
            count = min(step, rows - start)
            chunk = np.zeros((max(count + -count % _CHUNK_ROWS, _CHUNK_ROWS), len(columns)))
            for i, column in enumerate(columns):
                chunk[:count, i] = column[start : start + count]
            outputs = self(torch.from_numpy(chunk))
            results = results or [np.empty((rows, *out.shape[1:])) for out in outputs]
            for result, out in zip(results, outputs, strict=True):
                result[start : start + count] = out[:count].numpy()
        return results


class RegressionPredictor(Predictor):
    """Returns the mean, the model's and the noise's standard deviation."""

    def __init__(self, *parts: Any, scales: nn.Module | None, units: Sequence[float]) -> None:
        super().__init__(*parts)
        self.scales: Any = scales
        self.centre, self.scale = units

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        encoded = self.encoder(x)
        members, spread = pool_means(self._draws(encoded), self.weights)
        g = torch.zeros_like(spread)
        if self.scales is not None:
            g = pool_scales(self.scales.stored_draws(encoded, expected_only=True))
        model, noise = self.calibration.stds(spread, g)
        centre, scale = x.new_tensor([self.centre, self.scale])  # ONNX rounds scalars to float32
        return centre + scale * members.mean(0), scale * model, scale * noise


class ClassPredictor(Predictor):
    """Returns the probabilities, and their entropy's parts from the model and from the noise."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        members, noise = pool_classes(self._draws(self.encoder(x)), self.weights, self.calibration)
        probabilities = members.mean(0)
        return probabilities, (_entropy(probabilities) - noise).clamp(min=0), noise
