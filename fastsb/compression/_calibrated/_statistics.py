"""Runs the original on the calibration rows, and measures each reader's inputs and its effect.

The gradient of a random projection of the outputs tells how much each position of a layer's output
matters. That is its weight in the layer's regression, so padding and positions that no output
depends on do not count.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from fastsb._structure import WithoutFastPaths
from fastsb.compression._calibrated._distance import random_projection
from fastsb.compression._calibrated._products import add_squares, symmetric, times_transposed
from fastsb.compression._calibrated._readers import Reader, by_position, gain, regression
from fastsb.compression._calibrated._rows import Batches, check_finite_outputs
from fastsb.compression._calibrated._store import Store
from fastsb.compression._hooks import channel_dim
from fastsb.nn import call

# A few positions have most of the effect. The weights are this power of it, so that more count.
_WEIGHT_POWER = 0.25
_ROWS_PER_INPUT, _FEWEST_POSITIONS = 8, 8192  # Beyond these, positions are sampled by weight.
# This is a share of the largest gain. A channel with less cannot repair the residual sum.
_LEAST_GAIN = 1e-3


def skip_in_own_units(model: nn.Module, reader: Reader, skipped: Tensor) -> Tensor:
    """Return what the reader would have to add to its outputs to stand for the skip connection."""
    factors = torch.as_tensor(gain(model, reader)).to(skipped)
    return skipped * torch.where(factors.abs() > _LEAST_GAIN * factors.abs().max(), 1 / factors, 0)


class Moments:
    """Weighted sums over the positions of one reader.

    Attributes:
        inputs: The sum of x xᵀ, for the rows x of its regression.
        gradients: The sum of g gᵀ, for the gradients g at its outputs, without weights.
        weight, squared_weight: The sums of the weights, and of their squares.
    """

    def __init__(self, matrices: Tensor) -> None:
        groups, outputs, inputs = matrices.shape
        self.inputs = matrices.new_zeros(groups, inputs, inputs)
        self.gradients = matrices.new_zeros(groups, outputs, outputs)
        self.weight = self.squared_weight = 0.0

    @staticmethod
    def count_values(matrices: Tensor) -> int:
        return len(matrices) * (matrices.shape[1] ** 2 + matrices.shape[2] ** 2)

    def finish(self) -> None:
        self.inputs = symmetric(self.inputs) / max(self.weight, 1e-30)
        self.gradients = symmetric(self.gradients)


class _Capture:
    """Hooks that keep the first call's tensors of one pass. Later changes in place miss them."""

    def __init__(self, model: nn.Module, readers: Sequence[Reader], blocks: Sequence[str]) -> None:
        self.tensors: dict[tuple[str, str], Tensor] = {}
        self.hooks, paths = ExitStack(), [*(reader.path for reader in readers), *blocks]
        wanted = {(path, side) for path in paths for side in ("state", "output")}
        for path, side in wanted | {reader.skip[0] for reader in readers if reader.skip}:
            module, note = (
                model.get_submodule(path),
                functools.partial(getattr(self, f"_{side}"), path),
            )
            register = (
                module.register_forward_hook
                if side == "output"
                else module.register_forward_pre_hook
            )
            self.hooks.enter_context(register(note, with_kwargs=True))

    def _state(
        self, path: str, _: nn.Module, args: Sequence[Tensor], kwargs: dict[str, Tensor]
    ) -> None:
        self.tensors.setdefault((path, "state"), (*args, *kwargs.values())[0].detach().clone())

    def _output(
        self,
        path: str,
        _: nn.Module,
        _args: object,
        _kwargs: object,
        output: Tensor | tuple[Tensor, ...],
    ) -> Tensor | tuple[Tensor, ...]:
        first = output[0] if isinstance(output, tuple) else output
        self.tensors.setdefault((path, "output"), first.requires_grad_())
        return (first.clone(), *output[1:]) if isinstance(output, tuple) else first.clone()


def _sample(
    effects: Tensor, count: float, generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """Return about `count` positions, their weights, and each one's probability of being taken."""
    weights = effects**_WEIGHT_POWER
    chances = (count * weights / weights.sum().clamp(min=1e-30)).clamp(max=1)
    levels = torch.rand(len(chances), generator=generator, device="cpu").to(chances)
    positions = (levels < chances).nonzero()[:, 0]
    return positions, weights[positions] / chances[positions], chances[positions]


def measure(
    model: nn.Module,
    readers: Sequence[Reader],
    blocks: Sequence[str],
    batches: Batches,
    store: Store,
    step: Callable[[], object],
) -> tuple[dict[str, Moments], dict[str, float]]:
    """Return the readers' moments, and the distance that dropping each block would cause.

    The store gets the positions, the weights and the targets of each reader's regression, by its
    path and the batch's number. A target is the residual sum, if the reader is a part of one.
    """
    regressions = {reader.path: regression(model, reader) for reader in readers}
    moments = {path: Moments(regression.matrices()) for path, regression in regressions.items()}
    losses, capture, rows = (
        dict.fromkeys(blocks, 0.0),
        _Capture(model, readers, blocks),
        sum(batches.sizes),
    )
    paths = [*regressions, *blocks]
    with capture.hooks:
        for number, x in enumerate(batches):
            capture.tensors, generator = {}, torch.Generator().manual_seed(number)
            with torch.enable_grad(), WithoutFastPaths():
                check_finite_outputs(model, output := call(model, x))
                projection = random_projection(model, x, output, generator) / rows**0.5
            tensors, output = capture.tensors, None
            ran = [path for path in paths if (path, "output") in tensors]
            outputs = [tensors[path, "output"] for path in ran]
            output_gradients = torch.autograd.grad(projection, outputs, materialize_grads=True)
            gradients = dict(zip(ran, output_gradients, strict=True))
            for path in (path for path in blocks if path in gradients):
                products = gradients[path] * (tensors[path, "output"] - tensors[path, "state"])
                losses[path] += float(products.sum(1 if products.dim() > 3 else -1).square().sum())
            for reader in readers:
                store[reader.path, number] = None
                if reader.path not in gradients:
                    continue
                own, total = regressions[reader.path], moments[reader.path]
                layer, gradient = own.layer, gradients[reader.path]
                inputs, targets = (tensors[reader.path, side] for side in ("state", "output"))
                if own.is_transposed:  # Each input position stands for its share of the output.
                    taps = layer.weight[0, 0].numel()  # type: ignore[index]
                    gradient = torch.nn.functional.interpolate(gradient, inputs.shape[2:])
                    gradient = gradient.repeat_interleave(taps, channel_dim(layer))
                gradient = by_position(layer, gradient)
                wanted = max(_ROWS_PER_INPUT * total.inputs.shape[1], _FEWEST_POSITIONS)
                count = wanted * batches.sizes[number] / rows
                positions, weights, chances = _sample(gradient.square().sum(1), count, generator)
                design = own.rows(inputs, positions)
                add_squares(total.inputs, design * weights.sqrt()[:, None])
                add_squares(
                    total.gradients, own.grouped(gradient[positions] / chances.sqrt()[:, None])
                )
                total.weight += float(weights.sum())
                total.squared_weight += float(weights.square().sum())
                if own.is_transposed:
                    targets = times_transposed(design, own.matrices()).transpose(0, 1).flatten(1)
                else:
                    targets = by_position(layer, targets)[positions]
                if reader.skip and not own.is_transposed:
                    skipped = by_position(layer, tensors[reader.skip[0]])[positions]
                    targets = targets + skip_in_own_units(model, reader, skipped)
                store[reader.path, number] = positions, weights, targets.detach()
            step()
    for total in moments.values():
        total.finish()
    return moments, losses
