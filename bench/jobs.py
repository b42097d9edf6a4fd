"""What several benchmarks share: data, users' models, and the contenders of a fit."""

import copy
import functools
import os
import timeit
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastsb
from bench.processes import CORES, Timed, Worker
from bench.rivals import layers
from fastsb import training
from fastsb.nn import AdaptiveDepth, AdaptiveDepthMLP

LAYOUTS = torch.contiguous_format, torch.channels_last
on_one_and_all_threads = pytest.mark.parametrize(
    "threads", sorted({1, len(CORES)}), ids="{}-threads".format, indirect=True
)


@functools.cache
def kin8nm() -> tuple[Tensor, Tensor]:
    """Return 57 whole batches of standardised rows."""
    columns = fastsb.datasets.load_uci("kin8nm")[:2]
    x, y = (torch.as_tensor((v - v.mean(0)) / v.std(0))[: 57 * 128].float() for v in columns)
    return x, y[:, None]


def readme_data(rows: int = 2000, features: int = 8) -> tuple[Tensor, Tensor]:
    x = torch.randn(rows, features, generator=torch.Generator().manual_seed(0))
    return x, (x[:, 0] * x[:, 1].sin())[:, None]


def images(count: int) -> tuple[Tensor, Tensor]:
    return torch.randn(count, 1, 28, 28), torch.randint(10, (count,))


def targets_for(likelihood: str, y: Tensor) -> tuple[Tensor, int]:
    """Return targets of that likelihood's kind from numbers (rows, 1), and the model's outputs."""
    if likelihood == "Categorical":
        return torch.bucketize(y[:, 0], torch.tensor([-0.4, 0.4])), 3
    if likelihood == "Bernoulli":
        return (y > 0).float(), 1
    return y, 1 + (likelihood == "Heteroscedastic")


def table(rows: int, numbers: int = 9, seed: int = 0) -> pd.DataFrame:
    """Return numbers, a count, a category and the target "y", whose noise has a scale of 0.3."""
    generator = np.random.default_rng(seed)
    x, group = generator.normal(size=(rows, numbers)), generator.integers(7, size=rows)
    y = x[:, 0] * np.sin(x[:, 1]) + x[:, 2] + np.sin(group) + generator.normal(0, 0.3, rows)
    frame = pd.DataFrame(x.round(4)).add_prefix("x")
    names = np.array(["north", "east", "south", "west", "centre", "coast", "islands"])
    return frame.assign(count=generator.poisson(40, rows), region=names[group], y=y.round(4))


def own_blocks(features: int, width: int, max_depth: int = 16) -> nn.Module:
    def block() -> nn.Module:
        expand, project = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        return nn.Sequential(nn.LayerNorm(width), expand, nn.GELU(), project)

    stack = AdaptiveDepth(block, width, max_depth)
    return nn.Sequential(nn.Linear(features, width), stack, nn.Linear(width, 1))


class Branching(nn.Module):
    """A stack beside a gated shallow path, with a linear path around both."""

    def __init__(self, features: int, width: int, max_depth: int = 16) -> None:
        super().__init__()
        self.stem, self.stack = nn.Linear(features, width), AdaptiveDepthMLP(width, max_depth)
        self.side, self.gate = nn.Linear(features, width), nn.Linear(features, width)
        self.head, self.skip = nn.Linear(width, 1), nn.Linear(features, 1)

    def forward(self, x: Tensor) -> Tensor:
        shallow = self.side(x) * torch.sigmoid(self.gate(x))
        return self.head(self.stack(F.gelu(self.stem(x))) + shallow) + self.skip(x)


class Fitter:
    """Each call fits a new copy of a model, and returns the last epoch's loss."""

    def __init__(
        self, model: nn.Module, *data: Any, likelihood: str = "Gaussian", **options: Any
    ) -> None:
        self.model, self.data, self.likelihood, self.options = model, data, likelihood, options

    def __call__(self) -> float:
        self.trained = copy.deepcopy(self.model)
        likelihood = getattr(training, f"{self.likelihood}Likelihood")()
        self.history = training.fit(
            self.trained, likelihood, *self.data, seed=0, progress=False, **self.options
        )
        return self.history.loss[-1]

    @property
    def depth(self) -> int:
        return fastsb.summary(self.trained).depth

    def plain(self) -> nn.Module:
        """Return the untrained model in plain PyTorch, with the depth that a fit infers."""
        if not hasattr(self, "trained"):
            self()
        return layers.plain(self.model, self.trained)

    def in_pytorch(self, compiled: Callable[[Any], Any] | None = None) -> Callable[[], float]:
        batches = self.data[0]
        if len(self.data) == 2:
            batches = layers.ShuffledBatches(*self.data, self.options.get("batch_size", 128))
        objective = layers.Objective(self.plain(), self.likelihood)
        return layers.fitter(objective, batches, epochs=self.options["epochs"], compiled=compiled)

    def best_pytorch(self, compiled: Callable[[Any], Any]) -> dict[str, Callable[[], float]]:
        return {
            "The best PyTorch / eager": self.in_pytorch(),
            "The best PyTorch / compiled": self.in_pytorch(compiled),
        }

    def in_jax(self, worker: Worker) -> Callable[[], Timed]:
        """For a linear layer, perhaps a LeakyReLU, a default stack and a head."""
        plain = self.plain()
        parameters, (x, y) = layers.jax_parameters(plain), (v.numpy() for v in self.data)
        settings = {
            "keep_rates": tuple(plain[-2].logits.sigmoid().flatten().tolist()),
            "activates_input": len(plain) == 4,
            "epochs": self.options["epochs"],
            "batches": len(layers.ShuffledBatches(*self.data)),
        }
        self._check_jax_loss(worker, plain)
        return lambda: worker.run("bench.rivals.jax_mlp:prepare_fit", settings, parameters, x, y)

    @torch.no_grad()
    def _check_jax_loss(self, worker: Worker, plain: nn.Sequential) -> None:
        (x, y), stack = (values[:128] for values in self.data), plain[-2]
        masks = 0.1 + 0.9 * torch.rand(layers.SAMPLES, len(stack.layers), stack.width)
        packed = map(torch.stack, zip(*stack.layers, strict=True))
        draws = plain[-1](fastsb.functional.masked_residual_stack(plain[:-2](x), masks, *packed))
        arguments = x.numpy(), y.numpy(), masks.transpose(0, 1).numpy(), len(plain) == 4
        loss = worker.run(
            "bench.rivals.jax_mlp:prepare_loss", layers.jax_parameters(plain), *arguments
        ).result
        assert loss == pytest.approx(float(training.GaussianLikelihood()(draws, y)), rel=1e-4)


def assert_learn_alike(losses: dict[str, float], nats: float = 0.2) -> None:
    """The contenders draw their own batches and masks, and only fastsb searches for the depth."""
    assert max(losses.values()) - min(losses.values()) < nats, losses


def write_durably(path: str, data: bytes) -> None:
    with open(path, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def fastest(forms: Iterable[Callable[[], Any]], calls: int = 1) -> Callable[[], Any]:
    """Return the quickest way to write a contender, by the best of some `calls` after the first."""
    return min(forms, key=lambda form: min(timeit.repeat(form, number=1, repeat=1 + calls)[1:]))
