"""Running any model on several sampled structures."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastsb import _checks
from fastsb.nn._generators import drawing_from
from fastsb.nn._inputs import (
    Inputs,
    call,
    check_inputs,
    count_rows,
    map_rows,
    row_tensors,
    split_rows,
)
from fastsb.nn._modes import evaluating
from fastsb.nn._outputs import row_outputs
from fastsb.nn._user_models import unwrapped

_ROWS_PER_CHUNK = 16_384  # times samples
_PIXELS_PER_CHUNK = 1 << 19  # or steps of a sequence, likewise
SAMPLES_PER_CALL = 256  # each has masks and buffers of its own, however few the rows


@functools.lru_cache(maxsize=256)
def _parameter_names(function: Any) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _takes_num_samples(model: nn.Module) -> bool:
    # DistributedDataParallel passes arguments on; DataParallel would join the draws on axis 0.
    inner = unwrapped(model, DistributedDataParallel)
    return "num_samples" in _parameter_names(type(inner).forward)


def needs_num_samples(model: nn.Module) -> bool:
    """Whether `model(x)` alone would fail."""
    parameter = inspect.signature(model.forward).parameters.get("num_samples")
    return parameter is not None and parameter.default is parameter.empty


def run_samples(
    model: nn.Module, x: Inputs, num_samples: int, select: Callable[[Any], Any] = row_outputs
) -> Any:
    """What `select` takes from the outputs, with tensors (S, B, ...): from one call if `forward`
    takes `num_samples`, and else from S calls."""
    if _takes_num_samples(model):
        out = select(call(model, x, num_samples=num_samples))
    else:
        each = [select(call(model, x)) for _ in range(num_samples)]
        out = map_rows(lambda *draws: torch.stack(draws), *each)
    rows = count_rows(x)
    for draws in row_tensors(out):
        if draws.shape[:2] != (num_samples, rows):
            raise ValueError(
                f"the model's draws must have shape (samples, rows, ...) = ({num_samples}, "
                f"{rows}, ...), got {tuple(draws.shape)}; keep the rows on the first axis"
            )
    return out


@contextmanager
def inference(model: nn.Module, generator: torch.Generator | None) -> Iterator[None]:
    """Eager, in eval() and without gradients. Layers draw from `generator`, if there is one."""
    with evaluating(model), torch.no_grad(), drawing_from(generator, in_eval=generator is not None):
        yield


def rows_per_chunk(inputs: Inputs, samples: int) -> int:
    """For a call of the model that computes so many samples together."""
    return min(_rows_per_chunk(x, samples) for x in row_tensors(inputs))


def _rows_per_chunk(x: Tensor, samples: int) -> int:
    steps = x.shape[2:] if x.is_floating_point() else x.shape[1:]  # tokens have no feature axis yet
    pixels, room = max(math.prod(steps), 1), 16 if x.is_cuda else 1
    rows = max(1, room * _ROWS_PER_CHUNK // samples // 64) * 64
    images = max(4, room * _PIXELS_PER_CHUNK // samples // pixels)
    # The CPU's convolutions are fastest on groups of 16 images.
    return min(rows, images if images < 5 or not x.is_cpu else max(images // 16, 1) * 16)


def sample(
    model: nn.Module,
    x: Any,
    num_samples: int = 32,
    *,
    seed: int | None = None,
    chunk_size: int | None = None,
) -> Any:
    """The outputs (num_samples, B, ...) of `model` under hard structures drawn from its posterior.

    The model runs in eval() without gradients, and its mode is restored. A compiled one runs
    eagerly. For class probabilities, average the softmax of the draws, not the logits.

    Args:
        model: If its `forward` takes `num_samples` and puts that axis first, it is called once for
            each chunk and 256 samples, and otherwise once for each chunk and sample. If it returns
            a tuple, a mapping or a Hugging Face output, so does `sample`, with None for whatever
            has no rows.
        x: A tensor, a tuple of positional arguments or a mapping of keyword arguments. Each tensor
            has the rows on its first axis, and a list of that length has an item for each row.
            Anything else is passed on as it is. The model gets copies, which it may overwrite.
        num_samples: The number of structures.
        seed: Fixes the structures, and leaves torch's generator alone.
        chunk_size: The rows of one call, which bound the memory. Every chunk has the same
            structures. If the rows interact, pass their number.

    Examples:
        >>> fastsb.sample(fastsb.models.MLP(8, 3), torch.randn(100, 8), 32, seed=0).shape
        torch.Size([32, 100, 3])
    """
    _checks.module("model", model)
    x = check_inputs("x", x, model)
    return sample_outputs(model, x, num_samples, seed=seed, chunk_size=chunk_size)


def sample_outputs(
    model: nn.Module,
    x: Inputs,
    num_samples: int,
    *,
    seed: int | None,
    chunk_size: int | None = None,
    select: Callable[[Any], Any] = row_outputs,
) -> Any:
    """`sample` of checked inputs, keeping only what `select` takes from the outputs."""
    num_samples, seed = _checks.integer("num_samples", num_samples), _checks.seed(seed)
    group, rows = SAMPLES_PER_CALL, count_rows(x)
    if chunk_size is None:
        chunk_size = rows_per_chunk(x, min(num_samples, group) if _takes_num_samples(model) else 8)
    chunk_size = _checks.integer("chunk_size", chunk_size)
    generator, out = torch.Generator(), None
    with inference(model, generator):
        for i, chunk in enumerate(split_rows(x, chunk_size)):
            generator.manual_seed(seed)
            for first in range(0, num_samples, group):
                part = run_samples(model, chunk, min(group, num_samples - first), select)
                if num_samples <= group and rows <= chunk_size:
                    return part
                if out is None:
                    out = map_rows(lambda t: t.new_empty(num_samples, rows, *t.shape[2:]), part)
                for whole, own in zip(row_tensors(out), row_tensors(part), strict=True):
                    whole[first : first + group, i * chunk_size : (i + 1) * chunk_size] = own
    return out
