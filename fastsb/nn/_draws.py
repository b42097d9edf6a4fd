"""Running any model on several sampled structures."""

import inspect
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from fastsb import _checks
from fastsb._graph import is_unmodified
from fastsb.nn._ensemble import Ensemble
from fastsb.nn._fused_samples import fuse_samples
from fastsb.nn._generators import drawing_from, drawing_winners
from fastsb.nn._inputs import (
    Inputs,
    OutputRows,
    check_inputs,
    count_rows,
    map_rows,
    row_tensors,
    split_rows,
)
from fastsb.nn._modes import evaluating
from fastsb.nn._outputs import row_outputs
from fastsb.nn._sampler import SAMPLES_PER_CALL, Draws, Sampler, Select, takes_num_samples

_ROWS_PER_CHUNK = 16_384  # This limits the rows times the samples.
# This limits the pixels, or the steps of a sequence, times the samples.
_PIXELS_PER_CHUNK = 1 << 19
_VALUES_PER_CHUNK = 1 << 24  # This limits the output of one linear layer.
_SEED_STRIDE = 0x9E3779B97F4A7C15  # This stride keeps the seeds of an ensemble's members far apart.


class SampledRows(NamedTuple):
    """A model's outputs, which are made as they are read, so that a reader can reduce them.

    Attributes:
        blocks: The blocks of rows, which follow one another along the rows. Each yields its samples
            in one or more parts, and must be read to its end before the next.
    """

    rows: int
    blocks: Iterable[Iterable[Draws]]


def needs_num_samples(model: nn.Module) -> bool:
    """Return whether the model's `forward` requires `num_samples`."""
    parameter = inspect.signature(model.forward).parameters.get("num_samples")
    return parameter is not None and parameter.default is parameter.empty


@contextmanager
def inference(model: nn.Module, generator: torch.Generator | None) -> Iterator[None]:
    """Run the model eagerly, in eval() and without gradients.

    Its layers draw from `generator`, if there is one.
    """
    with evaluating(model), torch.no_grad(), drawing_from(generator, in_eval=generator is not None):
        yield


def rows_per_chunk(inputs: Inputs, samples: int) -> int:
    """Return the number of rows for one call of a model that computes this many samples
    together.
    """
    if isinstance(inputs, OutputRows):
        return max(count_rows(inputs), 1)
    return min(_rows_per_chunk(x, samples) for x in row_tensors(inputs))


def _rows_per_chunk(x: Tensor, samples: int) -> int:
    # Tokens have no feature axis yet.
    steps = x.shape[2:] if x.is_floating_point() else x.shape[1:]
    pixels, room = max(math.prod(steps), 1), 16 if x.is_cuda else 1
    rows = max(1, room * _ROWS_PER_CHUNK // samples // 64) * 64
    images = max(4, room * _PIXELS_PER_CHUNK // samples // pixels)
    # The CPU's convolutions are fastest on groups of 16 images.
    return min(rows, images if images < 5 or not x.is_cpu else max(images // 16, 1) * 16)


def _default_chunk_size(model: nn.Module, x: Inputs, num_samples: int) -> int:
    """Return the number of rows in a chunk.

    A model that takes all the samples in one call gets fewer rows if it has a layer of thousands of
    outputs.
    """
    if isinstance(x, OutputRows) or not takes_num_samples(model):
        return rows_per_chunk(x, 8)
    together = min(num_samples, SAMPLES_PER_CALL)
    widths = [layer.out_features for layer in model.modules() if isinstance(layer, nn.Linear)]
    room = _VALUES_PER_CHUNK * (16 if row_tensors(x)[0].is_cuda else 1)
    return min(rows_per_chunk(x, together), max(room // together // max([1, *widths]), 1))


def sample(
    model: nn.Module,
    x: Inputs,
    num_samples: int = 32,
    *,
    seed: int | None = None,
    chunk_size: int | None = None,
    draw_winners: bool = False,
) -> Inputs:
    """The outputs (num_samples, B, ...) of `model` under hard structures drawn from its posterior.

    The model runs in eval() without gradients, and its mode is restored. A compiled one runs
    eagerly. For class probabilities, average the softmax of the draws, not the logits.

    Args:
        model: If its `forward` takes `num_samples` and puts that axis first, it is called once for
            each chunk and 256 samples. Otherwise it is called once for each chunk and distinct
            sample, so a model that draws nothing is not called again. If it returns a tuple, a
            mapping or a Hugging Face output, so does `sample`, with None for whatever has no rows.
        x: A tensor, a tuple of positional arguments or a mapping of keyword arguments. Each tensor
            has the rows on its first axis, and a list of that length has an item for each row.
            Anything else is passed on as it is, as is a `fastsb.Shared` or sparse tensor. The model
            gets copies, which it may overwrite.
        num_samples: The number of structures.
        seed: Fixes the structures, and leaves torch's generator alone.
        chunk_size: The rows of one call, which bound the memory. Every chunk has the same
            structures. If the rows interact, pass their number.
        draw_winners: SB-LWTA layers draw each block's winner for each row, from the softmax of its
            units. By default the largest unit wins, as in the paper.

    Examples:
        >>> fastsb.sample(fastsb.models.MLP(8, 3), torch.randn(100, 8), 32, seed=0).shape
        torch.Size([32, 100, 3])
    """
    _checks.module("model", model)
    x = check_inputs("x", x, model)
    seed = _checks.seed(seed)
    with drawing_winners(draw_winners, seed):
        return sample_outputs(model, x, num_samples, seed=seed, chunk_size=chunk_size)


def sample_outputs(
    model: nn.Module,
    x: Inputs,
    num_samples: int,
    *,
    seed: int | None,
    chunk_size: int | None = None,
    select: Select = row_outputs,
) -> Inputs:
    """Do as `sample` does with checked inputs, and keep only what `select` takes from the
    outputs.
    """
    with sampling(model, x, num_samples, seed=seed, chunk_size=chunk_size, select=select) as rows:
        return collect(rows, merged=False).components


def member_seed(seed: int, number: int) -> int:
    """Return the seed of the draws of an ensemble's member. The first has the seed itself."""
    return seed ^ number * _SEED_STRIDE % 2**63


def samples_by_network(model: nn.Module, num_samples: int) -> list[tuple[nn.Module, int]]:
    """Return the model, or else each member of an ensemble, with its number of the samples."""
    if is_unmodified(model, Ensemble):
        return cast(Ensemble, model).samples_per_member(num_samples)
    return [(model, num_samples)]


@contextmanager
def sampling(
    model: nn.Module,
    x: Inputs,
    num_samples: int,
    *,
    seed: int | None,
    chunk_size: int | None = None,
    select: Select = row_outputs,
) -> Iterator[SampledRows]:
    """Yield the outputs of `sample_outputs`, to be read within the block."""
    num_samples, seed = _checks.integer("num_samples", num_samples), _checks.seed(seed)
    if chunk_size is not None:
        chunk_size = _checks.integer("chunk_size", chunk_size)
    generator = torch.Generator()
    networks = samples_by_network(model, num_samples)

    def prepare(number: int) -> tuple[Callable[[Inputs], Iterator[Draws]], int]:
        """Return the map from a chunk to one network's draws, and the rows that suit a chunk."""
        network, samples = networks[number]
        sampler, own_seed = Sampler(network, select), member_seed(seed, number)
        generator.manual_seed(own_seed)
        if (fused := fuse_samples(sampler, x, samples, select)) is not None:
            return fused, max(fused.rows_per_block // len(networks), 1)

        def draws(chunk: Inputs) -> Iterator[Draws]:
            generator.manual_seed(own_seed)
            return sampler.in_inference(chunk, samples)

        return draws, _default_chunk_size(network, x, samples)

    def blocks() -> Iterator[Iterable[Draws]]:
        samplers, sizes = zip(*map(prepare, range(len(networks))), strict=True)
        for chunk in split_rows(x, chunk_size or min(sizes)):
            yield itertools.chain.from_iterable(
                map(operator.call, samplers, itertools.repeat(chunk))
            )

    with inference(model, generator):
        yield SampledRows(count_rows(x), blocks())


def _join_samples(parts: list[Draws]) -> Draws:
    if len(parts) == 1:
        return parts[0]
    index, offset = list[int](), 0
    for part in parts:
        index += [offset + component for component in part.component_of]
        offset += count_rows(part.components)
    components = (part.components for part in parts)
    return Draws(map_rows(lambda *tensors: torch.cat(tensors), *components), index)


def collect(sampled: SampledRows, *, merged: bool) -> Draws:
    """Read all the rows. If `merged`, samples that are equal in every block stay one component."""
    whole, start = None, 0
    for block in sampled.blocks:
        draws = _join_samples([*block])
        if whole is not None and merged and list(draws.component_of) != list(whole.component_of):
            whole, merged = Draws(whole.expanded(), range(len(whole.component_of))), False
        if not merged:
            draws = Draws(draws.expanded(), range(len(draws.component_of)))
        stop = start + row_tensors(draws.components)[0].shape[1]
        if whole is None:
            if stop == sampled.rows:
                return draws
            empty = map_rows(
                lambda t: t.new_empty(len(t), sampled.rows, *t.shape[2:]), draws.components
            )
            whole = Draws(empty, draws.component_of)
        pairs = zip(row_tensors(whole.components), row_tensors(draws.components), strict=True)
        for destination, values in pairs:
            destination[:, start:stop] = values
        start = stop
    assert whole is not None
    return whole
