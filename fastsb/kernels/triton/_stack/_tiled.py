"""The stack for any shape, dense or convolutional: a few launches for each layer.

The host launches each of the first layers, and programs with nothing live leave at once. The rest,
which few draws reach, share one launch.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastsb._types import Options, Untyped
from fastsb.kernels._layout import in_axis_order
from fastsb.kernels.triton._arrays import ceil_div, sized
from fastsb.kernels.triton._launch import INTERPRETED, Kernel
from fastsb.kernels.triton._stack import _activation, _deep, _layer_norm, _plan, _products, _units
from fastsb.kernels.triton._stack._call import Call
from fastsb.kernels.triton._stack._tickets import COUNTERS

_PROGRAMS = 1024  # Sums over rows are split until a launch has about this many programs.
_OWN_LAUNCHES = 6  # This many first layers have launches of their own.
_DEEP_PROGRAMS = 512
_GRAIN = 64  # This number of rows is a multiple of every tile that moves along them.
_LARGE_TAPE = 2**28  # A tape of this many floats is worth a synchronisation to shorten.


class _Tiling:
    """The variant and the grids of a call. They follow from its shape alone."""

    def __init__(self, call: Call) -> None:
        self.call, self.taps = call, call.taps
        self.variant = ("tf32" if call.tf32 else "ieee", "fp16", "bf16")[call.options.half]
        if INTERPRETED and self.variant == "bf16":  # The interpreter computes wrongly in bfloat16.
            self.variant = "ieee"
        self.dtype = _products.OPERANDS[self.variant]
        self.states = call.samples, call.rows, call.padded
        across = call.samples * ceil_div(call.padded, _activation.COLUMNS.value)
        self.span = self.rows_each(min(_PROGRAMS // across, _units.MOST_CHUNKS.value), 2)
        self.chunks = ceil_div(call.rows, self.span)
        self.programs = across * self.chunks

    def rows_each(self, parts: int, least: int) -> int:
        """Return the span that cuts the rows into at most `parts`, of at least `least` grains."""
        return _GRAIN * max(least, ceil_div(self.call.rows, _GRAIN * max(parts, 1)))

    def sources(self, layer: int) -> int:
        """Return the number of different inputs that a layer has."""
        return 1 if layer == 0 and self.call.shared else self.call.samples

    def tiles(self, kernel: Kernel, tall: int) -> int:
        across = ceil_div(self.call.padded, kernel.constants["WIDE"])
        return across * ceil_div(tall, kernel.constants["TALL"])

    def tape_sizes(self, depth: int) -> list[int]:
        """Return the sizes, in floats, of the counts, the lists, the moments, any layer norm's
        scales, the pre-activations and the later layers' operands.
        """
        call, size = self.call, math.prod(self.states)
        places = call.layers * call.samples
        plan = 4 * ceil_div(places, 4), 2 * places * call.padded, 3 * places * call.padded
        scales = 4 * ceil_div(places * call.rows, 4) * call.options.layer_norm
        return [*plan, scales, depth * size, (depth - 1) * size * self.dtype.itemsize // 4]

    def unpack(
        self, tape: Tensor, depth: int, unit_masks: Tensor
    ) -> tuple[Options, Tensor, Tensor]:
        """Return the arguments that the kernels share, the pre-activations, and the later
        operands.
        """
        call, sizes = self.call, self.tape_sizes(depth)
        parts = sized(tape, sum(sizes)).split_with_sizes(sizes)
        counts, lists, moments, scales, pres, states = parts
        shared = call.arguments | {
            "counts": counts.view(torch.int32),
            "lists": lists.view(torch.int32),
            "moments": moments,
            # Without a layer norm, this array is never read.
            "scales": scales if call.options.layer_norm else moments,
            "unit_masks": unit_masks,
            "taps": self.taps,
            "lines": call.lines,
            "pixels": call.pixels,
            "area": call.lines * call.pixels,
            "size": call.kernel_size,
            "span": self.span,
            "offset": 0,
        }
        return shared, pres.view(depth, -1), states.view(self.dtype).view(depth - 1, *self.states)

    def launch_deep(self, kernels: dict[str, Kernel], shared: Options, **further: Untyped) -> None:
        counters = self.call.new(COUNTERS.value, dtype=torch.int32).zero_()
        programs = min(_DEEP_PROGRAMS, 2 * self.programs)
        kernels[self.variant](
            programs, shared=shared, counters=counters, first=_OWN_LAUNCHES, **further
        )

    def bind_layer_norm(self, kernels: dict[Untyped, Kernel], shared: Options) -> Untyped:
        """Return launch(layer, *arrays), for one of `_layer_norm`'s two passes."""
        kernel = kernels[self.dtype]
        launch, blocks = (
            kernel.bind(shared=shared),
            ceil_div(self.call.rows, kernel.constants["ROWS"]),
        )
        return lambda layer, *arrays: launch(self.sources(layer) * blocks, layer, *arrays)

    def first_operand(self, states: Tensor, shared: Options) -> Tensor:
        if not self.call.options.layer_norm:
            return states.to(self.dtype)
        normed = torch.empty_like(states, dtype=self.dtype)
        self.bind_layer_norm(_layer_norm.forward, shared)(0, states, normed)
        return normed

    def packed_weights(self, depth: int, unit_last: bool) -> Tensor:
        call = self.call
        weights = call.weight.view(call.layers, call.width, call.width, self.taps)[:depth]
        if extra := call.padded - call.width:
            weights = F.pad(weights, (0, 0, 0, extra, 0, extra))
        weights = weights.permute(0, 3, 2, 1) if unit_last else weights.transpose(2, 3)
        if weights.dtype is self.dtype and weights.is_contiguous() and weights.data_ptr() % 16 == 0:
            return weights
        return call.new(*weights.shape, dtype=self.dtype).copy_(weights)

    def to_rows(self, values: Tensor, copies: int, fresh: bool) -> Tensor:
        """Convert states or their gradient, from the caller's layout to (copies, rows, padded)."""
        call = self.call
        values = values.movedim(-3, -1) if call.images else values
        whole = call.padded == call.width
        if whole and not fresh and values.is_contiguous() and values.data_ptr() % 16 == 0:
            return sized(values, copies * call.rows * call.padded)
        rows = call.new(*values.shape[:-1], call.padded)
        (rows if whole else rows.zero_()[..., : call.width]).copy_(values)
        return sized(rows, copies * call.rows * call.padded)

    def from_rows(self, rows: Tensor, shape: Sequence[int]) -> Tensor:
        """Undo `to_rows`, into the layout of h."""
        call = self.call
        image = (call.lines, call.pixels) if call.images else ()
        values = rows.view(*shape[: -1 - len(image)], *image, call.padded)[..., : call.width]
        if call.images and not call.channels_last:
            values = values.movedim(-1, -3)
        if not values.is_contiguous() or call.padded != call.width:
            values = values.clone(memory_format=torch.contiguous_format)
        return in_axis_order(values, call.channels_last).detach()


def _layers_to_run(tiling: _Tiling, unit_masks: Tensor, taped: bool) -> int:
    """Return the number of all the layers, unless their tape is so large that it is worth waiting
    to learn the depth.
    """
    call = tiling.call
    if not taped or sum(tiling.tape_sizes(call.layers)) < _LARGE_TAPE:
        return call.layers
    if unit_masks.is_cuda and torch.cuda.is_current_stream_capturing():
        return call.layers
    dead = (unit_masks.abs() <= call.options.cutoff).all(2).all(0).tolist()
    return max((k + 1 for k, off in enumerate(dead) if not off), default=1)


def forward(call: Call, taped: bool) -> tuple[Tensor, Tensor]:
    tiling, unit_masks = _Tiling(call), call.unit_masks()
    depth, layer_norm = _layers_to_run(tiling, unit_masks, taped), call.options.layer_norm
    # The operands then need arrays apart from the states.
    apart = layer_norm or tiling.dtype is not torch.float32
    kept = depth if taped else 1
    tape, out = call.new(sum(tiling.tape_sizes(kept))), call.new(*tiling.states)
    shared, pres, later = tiling.unpack(tape, kept, unit_masks)
    _plan.plan(call.layers * call.samples, shared=shared, masks=unit_masks)
    kernel = _products.product[tiling.variant]
    tall, tiles = kernel.constants["TALL"], tiling.tiles(kernel, call.rows)
    partial = call.new(call.samples, ceil_div(call.rows, tall), 2, call.padded)
    weights = tiling.packed_weights(depth, unit_last=tiling.variant == "ieee")
    product = kernel.bind(shared=shared, weights=weights, partial=partial)
    shared |= {"partial": partial, "tall": tall, "out": out}
    update = _activation.update[tiling.dtype].bind(shared=shared)
    states = tiling.to_rows(call.h, tiling.sources(0), fresh=False)
    first = tiling.first_operand(states, shared)
    if taped:  # Nothing follows the last layer.
        operands, layer_pres = [first, *later.unbind(), first], pres.unbind()
    else:
        reused = torch.empty_like(out, dtype=tiling.dtype) if apart else out
        operands, layer_pres = [first, *[reused] * depth], (pres,) * depth
    for k in range(min(depth, _OWN_LAUNCHES)):
        if k and layer_norm:
            tiling.bind_layer_norm(_layer_norm.forward, shared)(k, states, operands[k])
        product(tiling.sources(k) * tiles, k, operands[k], layer_pres[k])
        update(tiling.programs, k, layer_pres[k], states, operands[k + 1])
        states = out if apart else operands[k + 1]
    if depth > _OWN_LAUNCHES:
        tiling.launch_deep(
            _deep.forward,
            shared,
            weights=weights,
            partial=call.new(call.samples, ceil_div(call.rows, _deep.TILE), 2, call.padded),
            pres=pres[_OWN_LAUNCHES:] if taped else pres,
            operands=later[_OWN_LAUNCHES - 1 :] if taped else operands[1],
            taped=taped,
        )
    call.track(unit_masks, shared["moments"])
    return tiling.from_rows(out, call.out_shape), tape


def backward(call: Call, grad: Tensor, tape: Tensor, needs: Sequence[bool]) -> list[Tensor]:
    tiling, unit_masks = _Tiling(call), call.unit_masks()
    one, two = (sum(tiling.tape_sizes(depth)) for depth in (1, 2))
    depth = min(max((tape.numel() - one) // (two - one) + 1, 1), call.layers)
    shared, pres, later = tiling.unpack(tape, depth, unit_masks)
    first = tiling.first_operand(tiling.to_rows(call.h, tiling.sources(0), fresh=False), shared)
    operands, layer_pres = [first, *later.unbind()], pres.unbind()
    grad_states = tiling.to_rows(grad, call.samples, fresh=True).view(tiling.states)
    grad_pres = call.new(*tiling.states, dtype=tiling.dtype)
    grad_weight, unit_grads = call.new(*call.weight.shape), call.unit_gradients()
    grad_masks, *other_grads = unit_grads.values()
    if call.per_row:
        grad_masks = call.new(call.samples, call.layers, call.rows, call.width).zero_()
    layer_norm = call.options.layer_norm
    grad_normed = torch.zeros_like(grad_states) if layer_norm else grad_states
    shared |= {"grad_states": grad_states, "grad_normed": grad_normed, "grad_masks": grad_masks}
    shared["partial"] = call.new(call.samples, tiling.chunks, 2, call.padded)
    shared["sums"] = call.new(depth, call.samples, tiling.chunks, 4, call.padded)

    # This pass does not use `grad_pres`.
    reduce = _activation.backward["reduce"].bind(shared=shared, grad_pres=grad_states)
    differentiate = _activation.backward[tiling.dtype].bind(shared=shared, grad_pres=grad_pres)
    kernel = _products.input_gradient[tiling.variant]
    input_tiles = tiling.tiles(kernel, call.rows)
    weights = tiling.packed_weights(depth, unit_last=False)
    input_gradient = kernel.bind(shared=shared, weights=weights)
    kernel = _products.weight_gradient[tiling.variant]
    weight_tiles = tiling.tiles(kernel, tiling.taps * call.padded)
    spans = {n: tiling.rows_each(_PROGRAMS // (n * weight_tiles), 4) for n in (1, call.samples)}
    most = max(n * ceil_div(call.rows, span) for n, span in spans.items())
    parts = call.new(most, call.padded, tiling.taps, call.padded)
    shared |= {"parts": parts, "grad_weights": grad_weight}
    weight_gradient, add_parts = kernel.bind(shared=shared), _products.add_parts.bind(shared=shared)
    unit_tiles = call.width * ceil_div(tiling.taps * call.padded, 128)

    if call.layers > (launched := min(depth, _OWN_LAUNCHES)):
        grad_weight[launched:].zero_()
    if depth > launched:
        tiling.launch_deep(
            _deep.backward,
            shared,
            weights=weights,
            pres=pres[launched:],
            operands=later[launched - 1 :],
            grad_pres=grad_pres,
            weight_span=spans[call.samples],
        )
    for k in reversed(range(launched)):
        reduce(tiling.programs, k, layer_pres[k])
        differentiate(tiling.programs, k, layer_pres[k])
        if (n := tiling.sources(k)) < call.samples:
            grad_pres, grad_states = grad_pres.sum(0, dtype=tiling.dtype), grad_states.sum(0)
        if needs[2]:
            count = ceil_div(call.rows, spans[n])
            weight_gradient(n * count * weight_tiles, k, grad_pres, operands[k], spans[n])
            add_parts(unit_tiles, k, n, count)
        if k or needs[0]:
            input_gradient(
                n * input_tiles, k, grad_pres, grad_normed if layer_norm else grad_states
            )
            if layer_norm:
                tiling.bind_layer_norm(_layer_norm.backward, shared)(k, operands[k], grad_states)
    shared |= unit_grads
    _units.add_sums(call.layers * call.padded // 16, shared=shared, chunks=tiling.chunks)
    if call.per_row and call.images:
        grad_masks = grad_masks.unflatten(2, (call.batch, -1)).sum(3)
    return [tiling.from_rows(grad_states, call.h.shape), grad_masks, grad_weight, *other_grads]
