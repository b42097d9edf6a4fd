"""Runs a model for several samples, and leaves out the calls whose results are already known.

A call is a function of its inputs and its random numbers. So a call that draws nothing stands for
all the samples, and one that draws only hard structures stands for all that draw the same ones.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastsb import _compat
from fastsb._graph import UnsupportedError
from fastsb.nn._generators import DrawLog, StructureDraw, current_generator, logging_draws
from fastsb.nn._inputs import Inputs, call, count_rows, map_rows, row_lists, row_tensors
from fastsb.nn._outputs import row_outputs
from fastsb.nn._randomness import (
    global_random_state,
    has_private_generator,
    may_draw_from_torch,
    runs_user_code,
)
from fastsb.nn._split_forward import SplitForward, trace_call
from fastsb.nn._user_models import unwrapped

# This function takes the part of a model's output that is wanted.
Select = Callable[[Inputs], Inputs]

# A call is limited to this many samples, since each has masks and buffers of its own, however few
# the rows.
SAMPLES_PER_CALL = 256
VALUES_PER_PART = 1 << 22
_MOST_TRACES = 256  # Batches that are padded to their longest rows need a trace for each length.


class Draws(NamedTuple):
    """The outputs of S samples, in which equal samples may share one of C components.

    Attributes:
        components: Its tensors are (C, B, ...), in the order of their first samples.
        component_of: The component of each sample.
    """

    components: Inputs
    component_of: Sequence[int]

    @property
    def is_merged(self) -> bool:
        return count_rows(self.components) < len(self.component_of)

    def expanded(self) -> Inputs:
        """Return the outputs with tensors (S, B, ...)."""
        if not self.is_merged:
            return self.components
        return map_rows(lambda tensor: tensor[list(self.component_of)], self.components)

    def log_weights(self) -> Tensor | None:
        """Return the logarithm of each component's share of the samples, or None if all are one."""
        if not self.is_merged:
            return None
        counts = torch.tensor(self.component_of, device="cpu").bincount()
        return (counts.double() / len(self.component_of)).log()


@functools.lru_cache(maxsize=256)
def _parameter_names(function: Callable[..., object]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def takes_num_samples(model: nn.Module) -> bool:
    # DistributedDataParallel passes arguments on; DataParallel would join the draws on axis 0.
    inner = unwrapped(model, DistributedDataParallel)
    return "num_samples" in _parameter_names(type(inner).forward)


def sample_groups(num_samples: int) -> list[int]:
    """Return the number of samples in each call that takes `num_samples`."""
    firsts = range(0, num_samples, SAMPLES_PER_CALL)
    return [min(num_samples - first, SAMPLES_PER_CALL) for first in firsts]


def _checked(outputs: Inputs, samples: int, rows: int) -> Inputs:
    for draws in row_tensors(outputs):
        if draws.shape[:2] != (samples, rows):
            raise ValueError(
                f"the model's draws must have shape (samples, rows, ...) = ({samples}, "
                f"{rows}, ...), got {tuple(draws.shape)}; keep the rows on the first axis"
            )
    return outputs


def _stacked(outputs: Sequence[Inputs], x: Inputs) -> Inputs:
    stacked = map_rows(lambda *draws: torch.stack(draws), *outputs)
    return _checked(stacked, len(outputs), count_rows(x))


def run_samples(
    model: nn.Module, x: Inputs, num_samples: int, select: Select = row_outputs
) -> Inputs:
    """Return what `select` takes from the outputs, with tensors (S, B, ...).

    They come from one call if `forward` takes `num_samples`, and otherwise from S calls.
    """
    if takes_num_samples(model):
        outputs = select(call(model, x, num_samples=num_samples))
        return _checked(outputs, num_samples, count_rows(x))
    return _stacked([select(call(model, x)) for _ in range(num_samples)], x)


def _are_equal(first: Inputs, second: Inputs) -> bool:
    tensors = row_tensors(first), row_tensors(second)
    return len(tensors[0]) == len(tensors[1]) and all(map(torch.equal, *tensors))


def _key(draws: Iterable[StructureDraw], masks: Iterable[Tensor]) -> tuple[object, ...]:
    """Return a value that is equal for two calls only if they drew the same structures."""
    values = (mask.bool().cpu().numpy().tobytes() for mask in masks)
    return tuple(zip((draw.sticks for draw in draws), values, strict=True))


class _Caller(NamedTuple):
    run: Callable[[], Inputs]  # This function makes one sample's call.
    x: Inputs
    is_opaque: bool  # The call runs code of the user's that could not be traced.
    is_split: bool  # The work that the samples share has been done for all of them.


class _Call(NamedTuple):
    outputs: Inputs
    log: DrawLog
    drew_elsewhere: bool  # A global generator moved during the call, or may have.


def _signature(x: Inputs) -> str:
    """Describe all of the inputs that a trace depends on."""

    def describe(leaf: object) -> object:
        return (leaf.dim(), leaf.shape[1:], leaf.dtype) if isinstance(leaf, Tensor) else leaf

    return repr(_compat.tree_map(describe, x))


class Sampler:
    """Makes the samples of one model, for a whole run of `fit` or one call of `sample`.

    The model is watched for draws in every call that others might repeat. Since the user's code
    may have sources that cannot be watched, its first repeat is made all the same, and compared.
    If the model can be traced, the calls that remain share all that does not depend on a draw.
    """

    def __init__(self, model: nn.Module, select: Select = row_outputs) -> None:
        self.model, self._select = model, select
        self._is_one_call = takes_num_samples(model)
        self._has_repeated = False
        self._ran_once = False  # A CUDA graph captures what the last step before it did.
        self._layers_drew = False  # The layers drew in the last step, so they probably will again.
        self._splits: dict[str, SplitForward | None] = {}

    @functools.cached_property
    def _has_user_code(self) -> bool:
        return any(map(runs_user_code, self.model.modules()))

    @functools.cached_property
    def _watches_generators(self) -> bool:
        return any(map(may_draw_from_torch, self.model.modules()))

    @functools.cached_property
    def _has_private_generator(self) -> bool:
        return has_private_generator(self.model)

    def split(self, x: Inputs) -> SplitForward | None:
        """Return the model's call split into shared and sampled work, or None if it cannot be
        traced on such inputs.
        """
        if row_lists(x):
            return None
        signature = _signature(x)
        split = self._splits.get(signature)
        if signature not in self._splits or (split and not split.graph.snapshot.is_current()):
            if len(self._splits) >= _MOST_TRACES:
                self._splits.clear()
            self._splits[signature] = None
            with suppress(UnsupportedError):
                self._splits[signature] = SplitForward(trace_call(self.model, x))
        return self._splits[signature]

    def _caller(self, x: Inputs, num_samples: int) -> _Caller:
        split = self.split(x)
        if split is not None and split.saves_work:
            run = split.start(x, num_samples)
        else:
            run = functools.partial(call, self.model, x)
        is_opaque = split is None and self._has_user_code
        return _Caller(lambda: self._select(run()), x, is_opaque, bool(split and split.saves_work))

    def _is_trusted(self, caller: _Caller) -> bool:
        return self._has_repeated or not caller.is_opaque

    def _cannot_be_watched(self, caller: _Caller) -> bool:
        return caller.is_opaque and self._has_private_generator

    def _watched_call(self, caller: _Caller, *, layers_only: bool = False) -> _Call:
        def state() -> object:
            if layers_only or not self._watches_generators:
                return None
            device = row_tensors(caller.x)[0].device
            return global_random_state(device, beyond_torch=caller.is_opaque)

        before = state()
        with logging_draws() as log:
            outputs = caller.run()
        return _Call(outputs, log, layers_only or state() != before)

    def in_training(self, x: Inputs, num_samples: int) -> Inputs:
        """Return outputs with tensors (S, B, ...), or (1, B, ...) if the model draws nothing."""
        if self._is_one_call or num_samples == 1:
            return run_samples(self.model, x, num_samples, self._select)
        caller, outputs = self._caller(x, num_samples), []
        is_captured = row_tensors(x)[0].is_cuda and torch.cuda.is_current_stream_capturing()
        if caller.is_split:
            self._ran_once = False
        elif not is_captured:
            first = self._watched_call(caller, layers_only=self._layers_drew and caller.is_opaque)
            outputs.append(first.outputs)
            self._layers_drew = bool(first.log)
            if first.log or self._cannot_be_watched(caller):
                self._ran_once = False
            elif not first.drew_elsewhere and self._is_trusted(caller):
                self._ran_once = True
            else:
                self._ran_once = self._repeats_itself(caller, outputs, num_samples)
        count = 1 if self._ran_once else num_samples
        return _stacked(outputs[:count] + [caller.run() for _ in range(count - len(outputs))], x)

    def _repeats_itself(self, caller: _Caller, outputs: list[Inputs], num_samples: int) -> bool:
        """Append further calls to `outputs`, until it is plain whether they only repeat the first.

        If they do, the buffers are put back as the first call left them. A generator that moves
        while a model repeats itself as before has been drawn from by another thread.
        """
        if not caller.is_opaque:
            return False
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        while len(outputs) < num_samples:
            repeat = self._watched_call(caller)
            outputs.append(repeat.outputs)
            if repeat.log or not _are_equal(outputs[0], repeat.outputs):
                self._has_repeated = False
                return False
            if not repeat.drew_elsewhere:
                self._has_repeated = True
                break
        if self._has_repeated:
            for buffer, values in buffers:  # Nothing can have written to an expanded buffer.
                if buffer.layout is not torch.strided or 0 not in buffer.stride():
                    # Autograd has saved the buffer, and must not notice this write.
                    buffer.data.copy_(values)
        return self._has_repeated

    def in_inference(self, x: Inputs, num_samples: int) -> Iterator[Draws]:
        """Yield the samples in parts of a bounded size. The caller has entered `inference`."""
        if self._is_one_call or num_samples == 1:
            for count in sample_groups(num_samples):
                yield Draws(run_samples(self.model, x, count, self._select), range(count))
            return
        caller = self._caller(x, num_samples)
        while num_samples:
            part = self._distinct_calls(caller, num_samples)
            num_samples -= len(part.component_of)
            yield part

    def _distinct_calls(self, caller: _Caller, num_samples: int) -> Draws:
        """Return as many of the samples as fit in one part."""
        outputs: list[Inputs] = []
        index: list[int] = []
        components: dict[tuple[object, ...], int] = {}  # The keys are the components' structures.
        draws: list[StructureDraw] = []  # These are the draws of the last call.
        generator, can_merge, room = current_generator(), True, 1
        assert generator is not None
        while len(index) < num_samples:
            state, twin = generator.get_state() if can_merge else None, None
            if can_merge and outputs:
                twin = components.get(_key(draws, (draw.repeat() for draw in draws)))
                can_merge = twin is None or not self._cannot_be_watched(caller)
            if twin is not None and can_merge and self._is_trusted(caller):
                index += [twin] * (1 if draws else num_samples - len(index))
                continue
            if state is not None:
                generator.set_state(state)
            if len(outputs) >= room and twin is None:
                break
            if not can_merge:
                index.append(len(outputs))
                outputs.append(caller.run())
                continue
            made = self._watched_call(caller)
            draws = [draw for draw in made.log if draw is not None]
            can_merge = not made.drew_elsewhere and len(draws) == len(made.log)
            if twin is not None:
                can_merge = can_merge and _are_equal(outputs[twin], made.outputs)
                self._has_repeated = can_merge
            if twin is None or not can_merge:
                twin = components[_key(draws, (draw.masks for draw in draws))] = len(outputs)
                outputs.append(made.outputs)
            index.append(twin)
            values = sum(tensor.numel() for tensor in row_tensors(made.outputs))
            room = VALUES_PER_PART // max(values, 1)
        return Draws(_stacked(outputs, caller.x), index)
