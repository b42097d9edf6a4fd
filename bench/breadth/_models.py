"""The data and the trained models that several rows use."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bench import jobs
from fastsb.models import MLP
from fastsb.nn import Sticks
from fastsb.training import CategoricalLikelihood, GaussianLikelihood, Likelihood, fit

DEPTH = 2


class Size(NamedTuple):
    rows: int
    features: int
    width: int

    def data(self) -> tuple[Tensor, Tensor]:
        x, y = jobs.readme_data(self.rows, self.features)
        return x, y + 0.5 * x[:, 2:3] + 0.3 * torch.randn_like(y)


SIZES = Size(rows=301, features=5, width=19), Size(rows=3001, features=47, width=173)


def opened(model: nn.Module) -> nn.Module:
    """Set the model's sticks as a search would that found a depth of `DEPTH`."""
    for module in model.modules():
        if isinstance(module, Sticks):
            module.open(DEPTH)
    return model


@functools.cache
def trained_mlp(size: Size, classes: int = 0) -> tuple[MLP, Likelihood, Tensor, Tensor]:
    """Return a regressor or a classifier, its likelihood and its rows."""
    torch.manual_seed(0)
    model, (x, y) = opened(MLP(size.features, classes or 1, width=size.width)), size.data()
    likelihood, y = GaussianLikelihood(), y[:, 0]
    if classes:
        likelihood, y = CategoricalLikelihood(), (y.argsort().argsort() * classes) // len(y)
    fit(model, likelihood, x, y, epochs=8, depth_search=False, seed=0, progress=False)
    return model, likelihood, x, y
