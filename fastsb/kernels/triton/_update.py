"""The optimiser's step on many parameters at once, with each stack's depth found on the device.

A launch takes up to 16 parameters. Each is cut into slices with a step count of their own: the
layers of a packed parameter, or else the whole. Slices and blocks are numbered through the launch.
"""

from collections.abc import Sequence
from itertools import accumulate

import triton
import triton.language as tl
from torch import Tensor

from fastsb._types import Untyped
from fastsb.kernels.arguments import ParamState, UpdateRule
from fastsb.kernels.triton._arrays import ceil_div, sized
from fastsb.kernels.triton._launch import kernel, loop
from fastsb.kernels.triton._math import split
from fastsb.kernels.triton._types import Floats, Longs

_SLOTS, _BLOCK = tl.constexpr(16), tl.constexpr(1024)
# These have one type for each slot. Annotations quote these names, which Triton would otherwise try
# to compile.
EachFloats: Untyped = (Floats,) * _SLOTS.value
EachLongs: Untyped = (Longs,) * _SLOTS.value
EachIndex: Untyped = (tl.int32,) * _SLOTS.value
EachSize: Untyped = (tl.int64,) * _SLOTS.value
EachRate: Untyped = (tl.float32,) * _SLOTS.value


@triton.jit
def _owner(starts: tl.tuple) -> tl.tensor:
    """Return the slot whose programs include this one."""
    slot = tl.zeros((), tl.int32)
    for i in tl.static_range(1, _SLOTS):
        slot += (starts[i] <= tl.program_id(0)).to(tl.int32)
    return slot


@triton.jit
def _pick(values: tl.tuple, slot: tl.tensor) -> tl.tensor:
    value = values[0]
    for i in tl.static_range(1, _SLOTS):
        value = tl.where(slot == i, values[i], value)
    return value


@kernel()
def _prepare(
    notes: Floats,
    steps: "EachLongs",
    first_slices: "EachIndex",
    sizes: "EachSize",
    depth_sources: tl.int32,
    beta1: tl.float64,
    beta2: tl.float64,
    present: tl.int32,
    grads: "EachFloats",
) -> None:
    """Record three things about a slice: whether it has a non-zero gradient, and Adam's two bias
    corrections.
    """
    slot = _owner(first_slices)
    layer, size = tl.program_id(0) - _pick(first_slices, slot), _pick(sizes, slot)
    step = (tl.load(_pick(steps, slot) + layer) + 1).to(tl.float64)
    grad = _pick(grads, slot) + layer.to(tl.int64) * size
    touched = tl.zeros((_BLOCK,), tl.int32)
    for first in loop(0, size * ((depth_sources & present) >> slot & 1), _BLOCK):
        at = first + tl.arange(0, _BLOCK)
        touched |= (~(tl.load(grad + at, at < size, 0.0) == 0)).to(tl.int32)
    notes += tl.program_id(0).to(tl.int64) * 3
    tl.store(notes, tl.max(touched).to(tl.float32))
    one = tl.full((), 1, tl.float64)
    tl.store(notes + 1, 1 / (1 - tl.exp(step * tl.log(one * beta1))))
    tl.store(notes + 2, 1 / tl.sqrt(1 - tl.exp(step * tl.log(one * beta2))))


@kernel()
def _apply(
    notes: Floats,
    steps: "EachLongs",
    first_slices: "EachIndex",
    sizes: "EachSize",
    params: "EachFloats",
    firsts: "EachFloats",
    seconds: "EachFloats",
    first_blocks: "EachIndex",
    layer_counts: "EachIndex",
    depth_source_starts: "EachIndex",
    depth_source_counts: "EachIndex",
    member_layers: "EachIndex",
    lr_multipliers: "EachRate",
    decays: "EachRate",
    adam: tl.int32,
    beta1: tl.float32,
    rate1: tl.float32,
    beta2: tl.float32,
    rate2: tl.float32,
    eps: tl.float32,
    present: tl.int32,
    grads: "EachFloats",
    lrs: Floats,
    losses: Floats,
) -> None:
    slot = _owner(first_blocks)
    size, count = _pick(sizes, slot), _pick(depth_source_counts, slot)
    block, layer = split(tl.program_id(0) - _pick(first_blocks, slot), tl.cdiv(size, _BLOCK))
    slice_notes = notes + (_pick(first_slices, slot) + layer).to(tl.int64) * 3
    lr, loss = tl.load(lrs) * _pick(lr_multipliers, slot), tl.load(losses)
    unbias1, unbias2 = tl.load(slice_notes + 1), tl.load(slice_notes + 2)
    reached = tl.zeros((128,), tl.float32)
    for first in loop(0, count, 128):
        i = first + tl.arange(0, 128)
        other, layers_per_member = i % _pick(layer_counts, slot), _pick(member_layers, slot)
        deeper = (
            (i < count)
            & (other >= layer)
            & (other < (layer // layers_per_member + 1) * layers_per_member)
        )
        reached += tl.load(
            notes + (_pick(depth_source_starts, slot) + i).to(tl.int64) * 3, deeper, 0.0
        )
    if ((count == 0) | (tl.sum(reached) > 0)) & (present >> slot & 1 != 0) & (loss - loss == 0):
        place = block.to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
        at, inside = layer * size + place, place < size
        param, moment = _pick(params, slot) + at, _pick(firsts, slot) + at
        p, m = tl.load(param, inside, 0.0), tl.load(moment, inside, 0.0)
        g, decay = tl.load(_pick(grads, slot) + at, inside, 0.0), _pick(decays, slot)
        if adam != 0:
            m += (g - m) * rate1
            v = tl.load(_pick(seconds, slot) + at, inside, 0.0) * beta2 + g * g * rate2
            tl.store(_pick(seconds, slot) + at, v, inside)
            p = p * (1 - lr * decay) - m * (lr * unbias1) / (tl.sqrt_rn(v) * unbias2 + eps)
        else:
            m = m * beta1 + (g + p * decay)
            p -= lr * m
        tl.store(moment, m, inside)
        tl.store(param, p, inside)
        if block == 0:
            tl.atomic_add(_pick(steps, slot) + layer, 1, sem="relaxed")


def _filled(values: Sequence[Untyped], filler: Untyped) -> tuple[Untyped, ...]:
    return (*values, *[filler] * (_SLOTS.value - len(values)))


class _Batch:
    def __init__(self, groups: list[list[ParamState]], rule: UpdateRule) -> None:
        slots = [slot for group in groups for slot in group]
        self._params = [slot.param for slot in slots]
        layers = [len(slot.steps) for slot in slots]
        sizes = [p.numel() // max(n, 1) for p, n in zip(self._params, layers, strict=True)]
        blocks = [n * ceil_div(size, _BLOCK.value) for n, size in zip(layers, sizes, strict=True)]
        *first_slices, self._slices = accumulate(layers, initial=0)
        *first_blocks, self._blocks = accumulate(blocks, initial=0)
        starts: list[int] = []
        counts: list[int] = []
        for group in groups:  # The parameters that show a group's depth come first.
            starts += [first_slices[len(starts)]] * len(group)
            counts += [sum(len(slot.steps) for slot in group if slot.shows_depth)] * len(group)

        def arrays(tensors: list[Tensor]) -> tuple[Tensor, ...]:
            return _filled(tensors, tensors[0])

        shared = {
            **rule._asdict(),
            "notes": self._params[0].new_empty(self._slices, 3),
            "steps": arrays([slot.steps for slot in slots]),
            "first_slices": _filled(first_slices, self._slices),
            "sizes": _filled(sizes, 0),
        }
        sources = sum(slot.shows_depth << i for i, slot in enumerate(slots))
        self._prepare = _prepare.bind(shared=shared, depth_sources=sources)
        self._apply = _apply.bind(
            shared=shared,
            params=arrays([p.detach() for p in self._params]),
            firsts=arrays([sized(s.moments[0], s.param.numel()) for s in slots]),
            seconds=arrays([sized(s.moments[-1], s.param.numel()) for s in slots]),
            first_blocks=_filled(first_blocks, self._blocks),
            layer_counts=_filled(layers, 0),
            depth_source_starts=_filled(starts, 0),
            depth_source_counts=_filled(counts, 0),
            member_layers=_filled([max(len(s.steps) // s.members, 1) for s in slots], 1),
            lr_multipliers=_filled([slot.lr_multiplier for slot in slots], 0.0),
            decays=_filled([slot.weight_decay for slot in slots], 0.0),
            rate1=1 - rule.beta1,
            rate2=1 - rule.beta2,
        )
        self._sizes = [p.numel() for p in self._params]

    def __call__(self, lr: Tensor, loss: Tensor) -> None:
        grads, present = [], 0
        for i, (param, size) in enumerate(zip(self._params, self._sizes, strict=True)):
            present |= (param.grad is not None) << i
            grads.append(lr if param.grad is None else sized(param.grad.to_dense(), size))
        self._prepare(self._slices, present, _filled(grads, lr))
        self._apply(self._blocks, present, _filled(grads, lr), lr, loss)


class Update:
    """Does what the reference's `Update` does, for contiguous float32 parameters on one device,
    without synchronising.
    """

    def __init__(self, groups: list[list[ParamState]], rule: UpdateRule) -> None:
        batches: list[list[list[ParamState]]] = []
        for group in groups:
            if not batches or sum(map(len, batches[-1])) + len(group) > _SLOTS.value:
                batches.append([])
            batches[-1].append(sorted(group, key=lambda slot: not slot.shows_depth))
        self._batches, self._like = [_Batch(batch, rule) for batch in batches], groups[0][0].param

    def __call__(self, lr: float | Tensor, loss: Tensor) -> None:
        lr = lr if isinstance(lr, Tensor) else self._like.new_full((), lr)
        for batch in self._batches:
            batch(sized(lr, 1), sized(loss.to(lr), 1))
