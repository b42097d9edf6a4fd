"""Inputs of the benchmarks: float32, five samples, temperature 0.1."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fastsb.experiments._eager import draw_masks
from fastsb.models import MLP

KEEP = torch.tensor([0.95, 0.6, 0.25, 0.08, 0.02, 0.005])
STICKS = KEEP / torch.cat([torch.ones(1), KEEP[:-1]])
SAMPLES, TEMPERATURE, CUTOFF = 5, 0.1, 1e-4


def parameters(layers: int, width: int, *kernel: int) -> list[Tensor]:
    """Packed weight, bias, gain and shift."""
    weight = torch.randn(layers, width, width, *kernel) * (2 / width / math.prod(kernel)) ** 0.5
    bias, gain, shift = 0.1 * torch.randn(3, layers, width)
    return [weight, bias.clone(), 0.5 + gain, shift.clone()]


def masks(width: int) -> Tensor:
    """One fresh draw. Values under the cutoff are zeroed, so that all contenders agree."""
    z = draw_masks(STICKS.expand(SAMPLES, -1), width, TEMPERATURE)
    number = torch.arange(1, z.shape[1] + 1)
    depths = (number * (z.sum(2) > 0.01)).amax(1)
    return z * (z > CUTOFF) * (number <= depths[:, None])[..., None]


def depths(z: Tensor) -> list[int]:
    return (torch.arange(1, z.shape[1] + 1) * z.ne(0).any(2)).amax(1).tolist()


def step_model(width: int = 100, max_depth: int = 16) -> MLP:
    """A regressor whose posterior is concentrated on the keep probabilities above."""
    model = MLP(8, width=width, max_depth=max_depth)
    mean = torch.cat([STICKS, STICKS[-1].expand(max_depth - len(STICKS))])
    with torch.no_grad():
        model.stack.sticks.log_a.copy_((100 * mean).log())
        model.stack.sticks.log_b.copy_((100 * (1 - mean)).log())
    return model


def saved_bytes(function: Callable[..., object], *arguments: object) -> int:
    """The memory that autograd keeps for backward, inputs and weights included, each once."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        function(*arguments)
    return sum(storage.nbytes() for storage in storages.values())


def relative_error(got: Tensor, expected: Tensor) -> float:
    return float((got - expected).detach().norm() / expected.detach().norm())
