"""A model that repeats recorded draws, so that an exported graph can store them."""

import itertools
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from fastsb import _compat
from fastsb._structure import disagreement
from fastsb._types import Pytree
from fastsb.models.baselines import FiniteMixture, FixedStack, ScaledLayer
from fastsb.nn import (
    AdaptiveDepth,
    Ensemble,
    GatedLayer,
    Inputs,
    PackedStack,
    Sticks,
    UnitGates,
    call,
    copy_inputs,
    find_variational,
    inference,
    member_seed,
    members_of,
    row_outputs,
    row_tensors,
    run_samples,
    samples_by_network,
    takes_num_samples,
    unwrapped,
)


class _Tape:
    """Replaces a method.

    It records the method's results, and replays them once `position` is set.
    """

    def __init__(self, method: Callable[..., Pytree]) -> None:
        self._method, self.results, self.position = method, list[Pytree](), -1

    def __call__(self, *arguments: Pytree, **keywords: Pytree) -> Pytree:
        if self.position < 0:
            self.results.append(self._method(*arguments, **keywords))
            return self.results[-1]
        self.position += 1
        return self.results[self.position - 1]

    def by_sample(self, samples: int) -> list[list[Pytree]]:
        """Return the results of each sample, assuming that all made the same calls in turn."""
        calls = len(self.results) // samples
        return [self.results[s * calls : (s + 1) * calls] for s in range(samples)]


class _StructureTape(_Tape):
    """A tape whose every result has an item for each of the structures that the call drew."""

    def by_sample(self, samples: int) -> list[list[Pytree]]:
        if any(len(result) != samples for result in self.results):
            return super().by_sample(samples)
        return [[result[s : s + 1] for result in self.results] for s in range(samples)]


class _PlanTape(_StructureTape):
    """A tape on which every sample runs the blocks that any sample does.

    A sample's masks silence the blocks that it would skip.
    """

    def by_sample(self, samples: int) -> list[list[Pytree]]:
        shared = []
        for plans in zip(*super().by_sample(samples), strict=True):
            layers = itertools.zip_longest(*(keys for plan in plans for keys in plan))
            is_used = [any(key is not None for key in keys) for keys in layers]
            shared.append([[s if used else None for used in is_used] for s in range(len(plans[0]))])
        return [shared] * samples


# The results of these methods decide what a call computes.
_RECORDED_METHODS = (
    (Sticks, "forward", _StructureTape),
    (AdaptiveDepth, "_plan", _PlanTape),
    (GatedLayer, "_seed", _Tape),
    (GatedLayer, "_draw", _Tape),
    (UnitGates, "draw", _Tape),
)


def check_storable_draws(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, FiniteMixture | FixedStack | ScaledLayer):
            raise TypeError(
                f"num_samples stores the draws of adaptive stacks and SB-LWTA layers, got a "
                f"{type(module).__name__}, one of the baselines; leave it out"
            )
        if isinstance(module, Ensemble) and module is not unwrapped(model):
            raise TypeError(
                f"num_samples needs an Ensemble to be the whole model, got one inside a "
                f"{type(model).__name__}; put the other layers into each member"
            )


def _tensors_in(results: object) -> list[Tensor]:
    return [leaf for leaf in _compat.tree_leaves(results) if isinstance(leaf, Tensor)]


class StoredDraws:
    """Records the draws of `fastsb.sample` in `model`, which is a copy, and repeats them.

    Without `num_samples` it records a plain call, so that unreached layers can be left out.

    Tracing takes time for every operation. So where the samples would run one after another, a call
    makes only one, from that sample's draws, and the graph has to loop over them.

    Attributes:
        looped: The draws, as tensors with the samples first. It is None if a call makes them all.
    """

    @torch.no_grad()
    def __init__(self, model: nn.Module, x: Inputs, num_samples: int | None, seed: int) -> None:
        self._model, self._num_samples, self._tapes = model, num_samples, list[_Tape]()
        for kind, name, make_tape in _RECORDED_METHODS:
            for module in find_variational(model, kind):
                self._tapes.append(tape := make_tape(getattr(module, name)))
                setattr(module, name, tape)
        self._seed, self._generator = seed, torch.Generator()
        with inference(model, self._generator if num_samples else None):
            outputs = self._call(x, num_samples)
        self._drop_unreached_layers()
        self._results: list[list[Pytree]] = [tape.results for tape in self._tapes]
        self.looped: list[Tensor] | None = None
        has_packed_draws = all(
            type(tape) is _StructureTape and all(len(m) == num_samples for m in tape.results)
            for tape in self._tapes
        )
        is_one_call = (takes_num_samples(model) and has_packed_draws) or len(members_of(model)) > 1
        if num_samples and num_samples > 1 and not is_one_call:
            self._try_loop(x, num_samples, outputs)

    def _call(self, x: Inputs, num_samples: int | None) -> list[Tensor]:
        if num_samples is None:
            return row_tensors(row_outputs(call(self._model, x)))
        parts = []
        for number, (network, count) in enumerate(samples_by_network(self._model, num_samples)):
            self._generator.manual_seed(member_seed(self._seed, number))
            parts.append(row_tensors(run_samples(network, copy_inputs(x), count)))
        return parts[0] if len(parts) == 1 else [*map(torch.cat, zip(*parts, strict=True))]

    def _drop_unreached_layers(self) -> None:
        stacks = find_variational(self._model, PackedStack)
        for stack in stacks:
            draws = cast(_Tape, stack.sticks.forward).results
            readers = {(s.cutoff, s.mask_input) for s in stacks if s.sticks is stack.sticks}
            if not draws or len(readers) > 1:
                continue
            live = torch.cat(draws).gt(stack.cutoff or 0).any(2).any(0).tolist()
            depth = max([1 + stack.mask_input, *(k + 1 for k, used in enumerate(live) if used)])
            draws[:] = [masks[:, :depth].contiguous() for masks in draws]
            for tensor in (*stack.parameters(recurse=False), *stack.buffers(recurse=False)):
                tensor.data = tensor[: depth - stack.mask_input].clone()

    def _try_loop(self, x: Inputs, num_samples: int, expected: list[Tensor]) -> None:
        """Set `looped`, unless the samples interact or differ in the calls that they make."""
        all_results = self._results
        try:
            tapes = [tape.by_sample(num_samples) for tape in self._tapes]
            samples = [[tape[s] for tape in tapes] for s in range(num_samples)]
            draws = [*map(_tensors_in, samples)]
            self._results, self.looped = samples[0], [*map(torch.stack, zip(*draws, strict=True))]
            outputs = zip(*(self.run(x, draw) for draw in draws), strict=True)
            stacked = [torch.stack(output, 1) for output in outputs]
            if not disagreement(stacked, [output.movedim(0, 1) for output in expected]):
                return
        except Exception:  # A model that gets other draws than it expects may fail in any way.
            pass
        self._results, self.looped = all_results, None

    def run(self, x: Inputs, draw: Sequence[Tensor]) -> list[Tensor]:
        """Return the recorded call's outputs, or those (B, ...) of one `draw` from `looped`."""
        results, remaining = self._results, iter(draw)
        if self.looped is not None:
            results = _compat.tree_map(
                lambda leaf: next(remaining) if isinstance(leaf, Tensor) else leaf, results
            )
        for tape, values in zip(self._tapes, results, strict=True):
            tape.results, tape.position = values, 0
        if self.looped is None:
            return self._call(x, self._num_samples)
        return [outputs[0] for outputs in self._call(x, 1)]
