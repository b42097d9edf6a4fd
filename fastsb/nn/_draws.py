"""Running any model on several sampled structures."""

import functools
import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastsb import _checks
from fastsb.nn._generators import drawing_from
from fastsb.nn._modes import evaluating
from fastsb.nn._user_models import unwrapped

_ROWS_PER_CHUNK = 16_384  # times samples
_PIXELS_PER_CHUNK = 1 << 19  # or steps of a sequence, likewise
_SAMPLES_PER_CALL = 256  # each has masks and buffers of its own, however few the rows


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


def run_samples(model: nn.Module, x: Tensor, num_samples: int) -> Tensor:
    """(S, B, ...) outputs: in one call if `forward` takes `num_samples`, else in S calls."""
    batched = _takes_num_samples(model)
    outputs = (
        [model(x, num_samples=num_samples)] if batched else [model(x) for _ in range(num_samples)]
    )
    _checks.tensor("the model's output", outputs[0])
    out = outputs[0] if batched else torch.stack(outputs)
    if out.shape[:2] != (num_samples, x.shape[0]):
        raise ValueError(
            f"the model's draws must have shape (samples, rows, ...) = ({num_samples}, "
            f"{x.shape[0]}, ...), got {tuple(out.shape)}; keep the rows on the first axis"
        )
    return out


@contextmanager
def inference(model: nn.Module, generator: torch.Generator | None) -> Iterator[None]:
    """Eager, in eval() and without gradients. Layers draw from `generator`, if there is one."""
    with evaluating(model), torch.no_grad(), drawing_from(generator, in_eval=generator is not None):
        yield


def rows_per_chunk(x: Tensor, samples: int) -> int:
    """For a call of the model that computes so many samples together."""
    pixels, room = max(math.prod(x.shape[2:]), 1), 16 if x.is_cuda else 1
    rows = max(1, room * _ROWS_PER_CHUNK // samples // 64) * 64
    images = max(4, room * _PIXELS_PER_CHUNK // samples // pixels)
    # The CPU's convolutions are fastest on groups of 16 images.
    return min(rows, images if images < 5 or not x.is_cpu else max(images // 16, 1) * 16)


def sample(
    model: nn.Module,
    x: Tensor,
    num_samples: int = 32,
    *,
    seed: int | None = None,
    chunk_size: int | None = None,
) -> Tensor:
    """The outputs (num_samples, B, ...) of `model` under hard structures drawn from its posterior.

    The model runs in eval() without gradients, and its mode is restored. The rows of `x`, on its
    first axis, go through `chunk_size` at a time, every chunk with the same structures. A `seed`
    fixes those and leaves torch's generator alone.

    A model whose `forward` takes `num_samples` and puts that axis first is called once for each
    chunk and 256 samples; any other model is called once for each chunk and sample. For class
    probabilities, average the softmax of the draws, not the logits.
    """
    _checks.module("model", model)
    _checks.tensor("x", x)
    if x.dim() == 0:
        raise ValueError("x must have its rows on the first axis, got a scalar")
    num_samples, seed = _checks.integer("num_samples", num_samples), _checks.seed(seed)
    group = _SAMPLES_PER_CALL
    if chunk_size is None:
        chunk_size = rows_per_chunk(x, min(num_samples, group) if _takes_num_samples(model) else 8)
    chunk_size = _checks.integer("chunk_size", chunk_size)
    generator = torch.Generator()
    with inference(model, generator):
        out = None
        for start in range(0, max(len(x), 1), chunk_size):
            generator.manual_seed(seed)
            rows = slice(start, start + chunk_size)
            for first in range(0, num_samples, group):
                part = run_samples(model, x[rows], min(group, num_samples - first))
                if part.shape[:2] == (num_samples, len(x)):
                    return part
                out = part.new_empty(num_samples, len(x), *part.shape[2:]) if out is None else out
                out[first : first + group, rows] = part
    assert out is not None
    return out
