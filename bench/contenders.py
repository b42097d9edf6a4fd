"""Whole training steps in plain PyTorch: compiled, and of a plain dropout net."""

import math
import timeit
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastsb.experiments._eager import EagerTrainer, decay_groups


def compiled(function: Any, **options: Any) -> Any:
    """With torch's own samplers: on a CPU, the ones that the compiler writes are far slower."""
    return torch.compile(function, dynamic=False, options={"fallback_random": True}, **options)


def compile_step(trainer: EagerTrainer, deepest: int) -> EagerTrainer:
    """All of the loss, in two graphs, as its depth is known only once the masks are drawn. The rare
    steps that go past `deepest` layers run eagerly, rather than compile again."""
    eager, quick = trainer._nll, compiled(trainer._nll, fullgraph=True)
    trainer._draw = compiled(trainer._draw)
    trainer._nll = lambda x, y, z, depths: (quick if depths[0] <= deepest else eager)(
        x, y, z, depths
    )
    return trainer


class DropoutTrainer:
    """One pass through the same residual layers, with dropout in place of the masks."""

    def __init__(self, inputs: int, *, width: int, layers: int, lr: float) -> None:
        def block() -> nn.Module:
            parts = nn.Linear(width, width), nn.LeakyReLU(inplace=True), nn.BatchNorm1d(width)
            return nn.Sequential(*parts, nn.Dropout(0.1))

        self.first, self.head = nn.Linear(inputs, width), nn.Linear(width, 1)
        self.blocks = [block() for _ in range(layers)]
        parameters = [*nn.ModuleList([self.first, *self.blocks, self.head]).parameters()]
        self.optimizer = torch.optim.AdamW(decay_groups(parameters), lr, fused=True)

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        h = F.leaky_relu_(self.first(x))
        for block in self.blocks:
            h = h + block(h)
        return F.mse_loss(self.head(h), y)

    def step(self, x: Tensor, y: Tensor) -> None:
        self.optimizer.zero_grad()
        self.loss(x, y).backward()
        self.optimizer.step()


def train(trainer: Any, x: Tensor, y: Tensor, *, epochs: int, batch_size: int, lr: float) -> None:
    """`fit`'s loop and schedule."""
    for epoch in range(epochs):
        batches = torch.randperm(len(x)).split(batch_size)
        for i, rows in enumerate(batches):
            rate = lr * (1 + math.cos(math.pi * (epoch + i / len(batches)) / epochs)) / 2
            for group in trainer.optimizer.param_groups:
                group["lr"] = rate
            trainer.step(x.index_select(0, rows), y.index_select(0, rows))


def fastest(forms: Iterable[Callable[[Any], Any]], value: Any, calls: int = 1) -> Any:
    """Of several ways to write one contender, by their best of some `calls` after the first."""

    def seconds(form: Callable[[Any], Any]) -> float:
        return min(timeit.repeat(lambda: form(value), number=1, repeat=1 + calls)[1:])

    return min(forms, key=seconds)
