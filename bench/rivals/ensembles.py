"""Plain PyTorch networks with the width of fastsb's, alone and as a deep ensemble."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.rivals import layers

STEPS, MEMBERS = 3000, 5  # These are the defaults of `fit` and of `Ensemble`.


class PlainNet(nn.Module):
    """An input layer and two residual blocks, each with batch norm."""

    def __init__(self, inputs: int, outputs: int, width: int = 100) -> None:
        super().__init__()
        self.stem, *blocks = (
            nn.Sequential(nn.Linear(size, width), nn.LeakyReLU(), nn.BatchNorm1d(width))
            for size in (inputs, width, width)
        )
        self.blocks, self.head = nn.ModuleList(blocks), nn.Linear(width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        h = self.stem(x)
        for block in self.blocks:
            h = h + block(h)
        return self.head(h)


class PlainConvNet(nn.Module):
    """The layers of `ConvNet`, with a fixed depth."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(1, width, 5, padding=2), nn.MaxPool2d(2), nn.LeakyReLU()
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(width, width, 3, padding=1), nn.LeakyReLU(), nn.BatchNorm2d(width)
            )
            for _ in range(depth)
        )
        self.dense = nn.Sequential(nn.Linear(width, width), nn.LeakyReLU(), nn.BatchNorm1d(width))
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        h = self.stem(x.contiguous(memory_format=torch.channels_last))
        for block in self.blocks:
            h = h + block(h)
        h = h.mean((2, 3))
        return self.head(h + self.dense(h))


def loss_of(outputs: Tensor, y: Tensor) -> Tensor:
    return F.mse_loss(outputs[:, 0], y) if y.is_floating_point() else F.cross_entropy(outputs, y)


def trained(net: nn.Module, x: Tensor, y: Tensor, epochs: int | None = None) -> nn.Module:
    """Return a copy that has had `fit`'s optimiser, schedule and steps."""
    net, batches = copy.deepcopy(net).train(), layers.ShuffledBatches(x, y)
    epochs = epochs or math.ceil(STEPS / len(batches))
    layers.train(lambda x, y: loss_of(net(x), y), net.parameters(), batches, epochs=epochs)
    return net.eval()


class _OwnBatches:
    """Each step has a batch for each member."""

    def __init__(self, x: Tensor, y: Tensor, members: int) -> None:
        self._each = [layers.ShuffledBatches(x, y) for _ in range(members)]

    def __len__(self) -> int:
        return len(self._each[0])

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        for pairs in zip(*self._each, strict=True):
            yield tuple(map(torch.stack, zip(*pairs, strict=True)))


def vmapped_fitter(
    nets: Sequence[nn.Module], x: Tensor, y: Tensor, epochs: int, compiled: Callable[[Any], Any]
) -> Callable[[], float]:
    """Return a function that trains the networks under `vmap`. Compiling is done here."""
    parameters, buffers = torch.func.stack_module_state([*nets])
    start, outline = copy.deepcopy(parameters), copy.deepcopy(nets[0]).to("meta")

    def member_loss(state: tuple[dict[str, Tensor], ...], x: Tensor, y: Tensor) -> Tensor:
        return loss_of(torch.func.functional_call(outline, state, x), y)

    total = compiled(lambda x, y: torch.vmap(member_loss)((parameters, buffers), x, y).mean())
    batches = _OwnBatches(x, y, len(nets))
    total(*next(iter(batches))).backward()

    def run() -> float:
        for name, values in start.items():
            parameters[name].data.copy_(values)
        return layers.train(total, parameters.values(), batches, epochs=epochs)

    return run
