"""The tiled stack's deep layers, in one launch each way, so that `max_depth` adds no launches.

A task is one program of a kernel that the first layers launch by itself: that kernel's `offset`
turns this program's number into the task's. No task is made past the last live layer. `pres` and
`operands` start at layer `first`.
"""

import triton
import triton.language as tl

from fastsb.kernels.triton._launch import loop, variants
from fastsb.kernels.triton._stack import _activation, _layer_norm, _products
from fastsb.kernels.triton._stack._activation import COLUMNS
from fastsb.kernels.triton._stack._tickets import announce, draw_ticket, wait
from fastsb.kernels.triton._stack._units import LAYER_NORM
from fastsb.kernels.triton._types import Aligned, Floats, Ints, Operands, Padded

# All the parts share one program's registers, so their tiles are small.
TILE = 32
_VARIANTS = {
    name: {"operands": dtype, "PRECISION": "ieee" if name == "ieee" else "tf32"}
    | {"TILE": TILE, "STEP": 32, "ROWS": 16, "warps": 4, "stages": 2}
    for name, dtype in _products.OPERANDS.items()
}
_product = _products.product["ieee"].function
_input_gradient = _products.input_gradient["ieee"].function
_weight_gradient = _products.weight_gradient["ieee"].function
_add_parts = _products.add_parts.function
_update = _activation.update[_products.OPERANDS["ieee"]].function
_normalise = _layer_norm.forward[_products.OPERANDS["ieee"]].function
_through_norm = _layer_norm.backward[_products.OPERANDS["ieee"]].function
_differentiate = _activation.backward["reduce"].function


@triton.jit
def _deepest(counts: tl.tensor, samples: tl.tensor, layers: tl.tensor) -> tl.tensor:
    """Return the number of layers up to the last in which any sample has a live unit."""
    last = tl.zeros((128,), tl.int32)
    for begin in loop(0, layers * samples, 128):
        at = begin + tl.arange(0, 128)
        last = tl.where(tl.load(counts + at, at < layers * samples, 0) > 0, at + 1, last)
    return tl.cdiv(tl.max(last), samples)


@variants(_VARIANTS)
def forward(
    counts: Ints,
    lists: Ints,
    unit_masks: Floats,
    masks: Floats,
    gains: Floats,
    shifts: Floats,
    moments: Aligned,
    weights: Operands,
    partial: Aligned,
    pres: Aligned,
    operands: Operands,
    scales: Floats,
    counters: Ints,
    samples: tl.int32,
    layers: tl.int32,
    rows: tl.int32,
    lines: tl.int32,
    pixels: tl.int32,
    area: tl.int32,
    size: tl.int32,
    taps: tl.int32,
    width: tl.int32,
    padded: Padded,
    span: tl.int32,
    flags: tl.int32,
    cutoff: tl.float32,
    slope: tl.float32,
    first: tl.int32,
    biases: Floats,
    means: Floats,
    variances: Floats,
    out: Aligned,
    taped: tl.int32,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Run the deep layers: for each, any layer norm, then its product and its update.

    Without a tape they all use the same arrays.
    """
    # These are the numbers at which each kind of task ends within a layer.
    normalised = tl.where(flags & LAYER_NORM != 0, samples * tl.cdiv(rows, ROWS), 0)
    products = normalised + samples * tl.cdiv(rows, TILE) * tl.cdiv(padded, TILE)
    tasks_per_layer = products + samples * tl.cdiv(padded, COLUMNS) * tl.cdiv(rows, span)
    step = taped.to(tl.int64) * samples * rows * padded
    tasks = (_deepest(counts, samples, layers) - first) * tasks_per_layer
    ticket = draw_ticket(counters)
    while ticket < tasks:
        done, task = ticket // tasks_per_layer, ticket % tasks_per_layer
        layer, layer_pres, operand = first + done, pres + done * step, operands + done * step
        stage = tl.where(task < normalised, 0, normalised)
        wait(counters, done * tasks_per_layer + tl.where(task < products, stage, products))
        offset = task - tl.program_id(0)
        if task < normalised:
            _normalise(
                counts=counts,
                offset=offset,
                scales=scales,
                samples=samples,
                rows=rows,
                width=width,
                padded=padded,
                layer=layer,
                states=out,
                normed=operand,
                ROWS=ROWS,
            )
        elif task < products:
            _product(
                counts=counts,
                offset=offset - normalised,
                lists=lists,
                samples=samples,
                rows=rows,
                lines=lines,
                pixels=pixels,
                size=size,
                taps=taps,
                padded=padded,
                weights=weights,
                biases=biases,
                partial=partial,
                width=width,
                flags=flags,
                slope=slope,
                layer=layer,
                states=operand,
                pres=layer_pres,
                TALL=TILE,
                WIDE=TILE,
                DEEP=STEP,
                PRECISION=PRECISION,
            )
        else:
            states = out
            if operands.dtype.element_ty == tl.float32:  # noqa: SIM102  (decided when compiling)
                if flags & LAYER_NORM == 0:
                    states = operand
            _update(
                counts=counts,
                offset=offset - products,
                lists=lists,
                unit_masks=unit_masks,
                masks=masks,
                gains=gains,
                shifts=shifts,
                moments=moments,
                samples=samples,
                layers=layers,
                rows=rows,
                area=area,
                width=width,
                padded=padded,
                span=span,
                flags=flags,
                cutoff=cutoff,
                slope=slope,
                means=means,
                variances=variances,
                partial=partial,
                tall=TILE,
                out=out,
                layer=layer,
                pres=layer_pres,
                states=states,
                following=operand + step,
                ROWS=ROWS,
            )
        announce(counters)
        ticket = draw_ticket(counters)


@variants(_VARIANTS)
def backward(
    counts: Ints,
    lists: Ints,
    unit_masks: Floats,
    masks: Floats,
    gains: Floats,
    shifts: Floats,
    moments: Aligned,
    weights: Operands,
    partial: Aligned,
    pres: Aligned,
    operands: Operands,
    scales: Floats,
    counters: Ints,
    samples: tl.int32,
    layers: tl.int32,
    rows: tl.int32,
    lines: tl.int32,
    pixels: tl.int32,
    area: tl.int32,
    size: tl.int32,
    taps: tl.int32,
    width: tl.int32,
    padded: Padded,
    span: tl.int32,
    flags: tl.int32,
    cutoff: tl.float32,
    slope: tl.float32,
    first: tl.int32,
    grad_states: Aligned,
    grad_normed: Aligned,
    grad_pres: Operands,
    grad_masks: Floats,
    grad_weights: Floats,
    sums: Aligned,
    parts: Aligned,
    weight_span: Padded,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Differentiate the deep layers.

    A layer has four stages: the sums over the rows, the pre-activations' gradient, the two
    products, and the sum of dW's parts with any layer norm's gradient. Without a layer norm,
    `grad_normed` is `grad_states`. It leaves dW unwritten past the last live layer.
    """
    spans, across = tl.cdiv(rows, weight_span), tl.cdiv(padded, TILE)
    # These are the numbers at which each kind of task ends within a layer.
    reduced = samples * tl.cdiv(padded, COLUMNS) * tl.cdiv(rows, span)
    differentiated = 2 * reduced
    weighted = differentiated + samples * spans * across * tl.cdiv(taps * padded, TILE)
    multiplied = weighted + samples * across * tl.cdiv(rows, TILE)
    added = multiplied + width * tl.cdiv(taps * padded, 128)
    tasks_per_layer = added + tl.where(flags & LAYER_NORM != 0, samples * tl.cdiv(rows, ROWS), 0)
    deepest = _deepest(counts, samples, layers)
    ticket = draw_ticket(counters)
    while ticket < (deepest - first) * tasks_per_layer:
        done, task = ticket // tasks_per_layer, ticket % tasks_per_layer
        layer = deepest - 1 - done
        at = (layer - first).to(tl.int64) * samples * rows * padded
        stage = tl.where(task < differentiated, task // reduced * reduced, differentiated)
        wait(counters, done * tasks_per_layer + tl.where(task < multiplied, stage, multiplied))
        offset = task - tl.program_id(0)
        if task < reduced:
            _differentiate(
                counts=counts,
                offset=offset,
                lists=lists,
                unit_masks=unit_masks,
                masks=masks,
                gains=gains,
                shifts=shifts,
                moments=moments,
                samples=samples,
                layers=layers,
                rows=rows,
                area=area,
                width=width,
                padded=padded,
                span=span,
                flags=flags,
                cutoff=cutoff,
                slope=slope,
                grad_states=grad_states,
                partial=partial,
                sums=sums,
                grad_masks=grad_masks,
                grad_pres=grad_pres,
                layer=layer,
                pres=pres + at,
                ROWS=ROWS,
                REDUCE=True,
            )
        elif task < differentiated:
            _differentiate(
                counts=counts,
                offset=offset - reduced,
                lists=lists,
                unit_masks=unit_masks,
                masks=masks,
                gains=gains,
                shifts=shifts,
                moments=moments,
                samples=samples,
                layers=layers,
                rows=rows,
                area=area,
                width=width,
                padded=padded,
                span=span,
                flags=flags,
                cutoff=cutoff,
                slope=slope,
                grad_states=grad_states,
                partial=partial,
                sums=sums,
                grad_masks=grad_masks,
                grad_pres=grad_pres,
                layer=layer,
                pres=pres + at,
                ROWS=ROWS,
                REDUCE=False,
            )
        elif task < weighted:
            _weight_gradient(
                counts=counts,
                offset=offset - differentiated,
                lists=lists,
                samples=samples,
                rows=rows,
                lines=lines,
                pixels=pixels,
                size=size,
                taps=taps,
                padded=padded,
                parts=parts,
                layer=layer,
                grad_pres=grad_pres,
                states=operands + at,
                span=weight_span,
                TALL=TILE,
                WIDE=TILE,
                DEEP=STEP,
                PRECISION=PRECISION,
            )
        elif task < multiplied:
            _input_gradient(
                counts=counts,
                offset=offset - weighted,
                lists=lists,
                samples=samples,
                rows=rows,
                lines=lines,
                pixels=pixels,
                size=size,
                taps=taps,
                padded=padded,
                weights=weights,
                layer=layer,
                grad_pres=grad_pres,
                grad_states=grad_normed,
                TALL=TILE,
                WIDE=TILE,
                DEEP=STEP,
                PRECISION=PRECISION,
            )
        elif task >= added:
            _through_norm(
                counts=counts,
                offset=offset - added,
                scales=scales,
                grad_normed=grad_normed,
                samples=samples,
                rows=rows,
                width=width,
                padded=padded,
                layer=layer,
                normed=operands + at,
                grad_states=grad_states,
                ROWS=ROWS,
            )
        else:
            _add_parts(
                lists=lists,
                offset=offset - multiplied,
                parts=parts,
                grad_weights=grad_weights,
                samples=samples,
                width=width,
                taps=taps,
                padded=padded,
                layer=layer,
                sources=samples,
                spans=spans,
                PARTS=8,
                BLOCK=128,
            )
        announce(counters)
        ticket = draw_ticket(counters)
