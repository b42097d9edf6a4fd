"""An estimator's main steps in pandas and PyTorch: encoding, a cross-fitted ensemble, intervals.

The ensemble is one run of six networks, given their depth. It is spared the estimators' search
over nine presets, their embeddings, their model of the noise and their study of blanks.
"""

from typing import Any, Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.rivals import layers

MEMBERS, FOLDS = 6, 3


class MemberLinear(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(MEMBERS, inputs, outputs) / inputs**0.5)
        self.bias = nn.Parameter(torch.zeros(MEMBERS * outputs))

    def forward(self, h: Tensor) -> Tensor:
        return torch.baddbmm(self.bias.view(MEMBERS, 1, -1), h, self.weight)


class Ensemble(nn.Module):
    """It maps (members, B, features) to (members, B, outputs), with batched products."""

    def __init__(self, inputs: int, outputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.input, self.head = MemberLinear(inputs, width), MemberLinear(width, outputs)
        self.blocks = nn.ModuleList(MemberLinear(width, width) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        h = F.leaky_relu_(self.input(x))
        for block in self.blocks:
            h = h + F.leaky_relu_(block(h))
        return self.head(h)


class Estimator:
    """A regressor, or with `classes` a classifier. Each row is left out of two of the networks."""

    def __init__(self, *, steps: int, width: int, depth: int, classes: int = 0) -> None:
        self.steps, self.width, self.depth, self.classes = steps, width, depth, classes

    def _encoded(self, frame: pd.DataFrame) -> Tensor:
        table = pd.get_dummies(frame).reindex(columns=self.mean.index, fill_value=0)
        values = table.to_numpy(np.float32)
        return torch.from_numpy((values - self.mean.to_numpy()) / self.std.to_numpy())

    def fit(self, frame: pd.DataFrame, y: Any) -> Self:
        table = pd.get_dummies(frame).astype(np.float32)
        self.mean, self.std = table.mean(), table.std()
        x, y = self._encoded(frame), torch.tensor(np.asarray(y))
        self.centre, self.scale = y.float().mean(), y.float().std()
        y = y if self.classes else ((y - self.centre) / self.scale).float()
        self.network = Ensemble(x.shape[1], self.classes or 1, self.width, self.depth)
        left_out = torch.arange(len(x)) % FOLDS == torch.arange(MEMBERS)[:, None] % FOLDS
        rows = torch.stack(
            [(~own).nonzero()[: len(x) // FOLDS * (FOLDS - 1), 0] for own in left_out]
        )
        batch_size = (128 if len(x) < 3000 else 256) * (FOLDS - 1) // FOLDS
        batches = layers.ShuffledBatches(x[rows.T], y[rows.T], batch_size)
        epochs = max(round(self.steps / len(batches)), 1)
        layers.train(self._loss, self.network.parameters(), batches, epochs=epochs)
        if not self.classes:
            held_out = (self._outputs(x)[..., 0] * left_out).sum(0) / left_out.sum(0)
            self.reach = (held_out - y).abs().quantile(0.9) * self.scale
        return self

    def _loss(self, x: Tensor, y: Tensor) -> Tensor:
        out = self.network(x.transpose(0, 1))
        if self.classes:
            return F.cross_entropy(out.flatten(0, 1), y.T.flatten())
        return F.mse_loss(out[..., 0], y.T)

    @torch.no_grad()
    def _outputs(self, x: Tensor) -> Tensor:
        return torch.cat([self.network(part.expand(MEMBERS, -1, -1)) for part in x.split(512)], 1)

    def predict(self, frame: pd.DataFrame) -> np.ndarray:
        """Return the means (rows,), or the class probabilities (rows, classes)."""
        out = self._outputs(self._encoded(frame))
        if self.classes:
            return out.softmax(2).mean(0).numpy()
        return (out.mean(0)[:, 0] * self.scale + self.centre).numpy()

    def predict_interval(self, frame: pd.DataFrame) -> np.ndarray:
        return self.predict(frame)[:, None] + np.array([-1, 1]) * float(self.reach)
