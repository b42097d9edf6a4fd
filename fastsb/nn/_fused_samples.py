"""Samples a dense network in the CPU's kernel, which never writes out a hidden state."""

import functools
from collections.abc import Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from fastsb._graph import Lowered, UnsupportedError, lower, trace
from fastsb.functional import has_network_kernel, on_cpu_kernels
from fastsb.kernels import cpu
from fastsb.kernels import network as ops
from fastsb.nn._inputs import Inputs
from fastsb.nn._sampler import (
    VALUES_PER_PART,
    Draws,
    Sampler,
    Select,
    sample_groups,
    takes_num_samples,
)

# One call with `num_samples` on fewer rows times samples is over before it could be traced.
_LEAST_OUTPUT_ROWS = 4096
_PRODUCTS_PER_BLOCK = 1 << 36  # Ctrl-C is answered between two blocks.


class _Group(NamedTuple):
    """Some samples, with a predictor of their distinct structures."""

    predictor: cpu.NetworkPredictor
    component_of: list[int]
    rows_per_block: int


def _draw_masks(lowered: Lowered, samples: int) -> list[Tensor]:
    """Return masks (S, K, M) for each stack that has some, drawn as the model's calls would."""
    stacks = [op for op in lowered.network.operations if isinstance(op, ops.Stack | ops.Blocks)]
    pairs = zip(lowered.stacks, stacks, strict=True)
    drawing = [cast(nn.Module, module.sticks) for module, op in pairs if op.masks]
    if not lowered.network.separate_calls:
        return [sticks(samples) for sticks in drawing]
    calls = [[sticks(None) for sticks in drawing] for _ in range(samples)]
    return [*map(torch.cat, zip(*calls, strict=True))]


def _draw_group(lowered: Lowered, samples: int) -> _Group:
    network, masks = lowered.network, _draw_masks(lowered, samples)
    bits = [mask.numpy() != 0 for mask in masks]
    components: dict[bytes, int] = {}
    keys = (b"".join(mask[sample].tobytes() for mask in bits) for sample in range(samples))
    index = [components.setdefault(key, len(components)) for key in keys]
    firsts = [*map(index.index, range(len(components)))]
    outputs = ops.value_widths(network.operations, network.inputs)[-1]
    weights = sum(tensor.numel() for tensor in ops.tensors_in(network))
    rows = min(VALUES_PER_PART // max(outputs, 1), _PRODUCTS_PER_BLOCK // weights) // len(firsts)
    predictor = cpu.NetworkPredictor(network, [mask[firsts][None] for mask in masks])
    # Fewer than 16 rows leave lanes idle, which is worth some memory to avoid.
    return _Group(predictor, index, rows // 64 * 64 or rows // 16 * 16 or min(4 * rows, 16) or 1)


class FusedSamples:
    """Maps a block of rows to its samples, which have the same structures in every block."""

    def __init__(self, groups: list[_Group]) -> None:
        self._groups = groups
        self.rows_per_block = min(group.rows_per_block for group in groups)

    def __call__(self, x: Tensor) -> Iterator[Draws]:
        rows = x.flatten(1) if x.dim() > 1 else x[:, None]
        return (Draws(group.predictor(rows)[0], group.component_of) for group in self._groups)


def _draws_only_structures(network: ops.Network) -> bool:
    """Return whether the network draws nothing but structures that all rows share.

    The baselines' masks differ from row to row, and torch's dropout has its own generator.
    """
    if any(isinstance(op, ops.Dropout) for op in network.operations):
        return False
    return all(isinstance(masks, ops.StickMasks) for masks in ops.masks_of(network.operations))


def fuse_samples(
    sampler: Sampler, x: Inputs, num_samples: int, select: Select
) -> FusedSamples | None:
    """Draw the structures, or return None if the kernel cannot do just what the model's calls do.

    The caller has entered `inference`.
    """
    model = sampler.model
    is_one_call = takes_num_samples(model)
    if not isinstance(x, Tensor) or not on_cpu_kernels(x):
        return None
    if (is_one_call or num_samples == 1) and len(x) * num_samples < _LEAST_OUTPUT_ROWS:
        return None

    def selected(outputs: object) -> Tensor:
        if not isinstance(tensor := select(outputs), Tensor):
            raise UnsupportedError("the model has several outputs")
        return tensor

    @functools.cache
    def lowered(samples: int | None) -> Lowered:
        if samples is not None:
            graph = trace(model, x, num_samples=samples)
        elif (split := sampler.split(x)) is not None:
            graph = split.graph
        else:
            raise UnsupportedError("the model cannot be traced")
        network = (result := lower(graph, selected)).network
        fits = network.separate_calls != is_one_call
        if not (fits and _draws_only_structures(network) and has_network_kernel(network)):
            raise UnsupportedError("the kernel cannot sample this network")
        return result

    counts = sample_groups(num_samples)
    try:
        networks = [lowered(count if is_one_call else None) for count in counts]
    except UnsupportedError:
        return None
    return FusedSamples([*map(_draw_group, networks, counts)])
