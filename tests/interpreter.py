"""Adjustments to Triton's interpreter for the tests: stricter checks, and larger tiles."""

import random

import numpy as np
import torch
from triton.runtime import interpreter

_builder = interpreter.interpreter_builder


def _tensors(values):
    for value in values:
        if isinstance(value, tuple):
            yield from _tensors(value)
        elif isinstance(value, torch.Tensor):
            yield value


def _truncated_to_tf32(handle):
    bits = handle.data.view(np.int32) & ~0x1FFF
    return interpreter.TensorHandle(bits.view(np.float32), handle.dtype)


def make_strict(patch):
    """Runs the programs of each launch in a shuffled order, checks every load and store, and
    truncates TF32 operands as tensor cores do."""
    launch, set_index = interpreter.GridExecutor.__call__, _builder.set_grid_idx
    multiply, order, bounds = _builder.create_dot, [], []

    def run(executor, *arguments, **constants):
        order[:] = random.Random(0).sample(range(executor.grid[0]), executor.grid[0])
        spans = sorted((t.data_ptr(), t.data_ptr() + t.nbytes) for t in _tensors(arguments))
        starts, ends = np.array([(0, 0), *spans], dtype=np.uint64).T
        bounds[:] = starts, np.maximum.accumulate(ends)
        launch(executor, *arguments, **constants)

    def checked(access, mask_at):
        def guarded(pointers, *rest):
            used = pointers.data[rest[mask_at].data != 0]
            if used.size:
                end = bounds[1][bounds[0].searchsorted(used.min(), "right") - 1]
                assert used.max() < end, "a kernel went outside its tensors"
            return access(pointers, *rest)

        return guarded

    def dot(left, right, total, precision, *rest):
        if precision.name == "TF32" and left.data.dtype == np.float32:
            left, right = _truncated_to_tf32(left), _truncated_to_tf32(right)
        return multiply(left, right, total, precision, *rest)

    patch.setattr(_builder, "create_dot", dot)
    patch.setattr(interpreter.GridExecutor, "__call__", run)
    patch.setattr(_builder, "set_grid_idx", lambda x, y, z: set_index(order[x], y, z))
    patch.setattr(_builder, "create_masked_load", checked(_builder.create_masked_load, 0))
    patch.setattr(_builder, "create_masked_store", checked(_builder.create_masked_store, 1))


def enlarge_tiles(patch, rows):
    """For large shapes: the interpreter's cost is mostly by the tile."""
    from fastsb.kernels.triton import _relaxed
    from fastsb.kernels.triton._stack import _activation, _products, _tiled

    patch.setitem(_relaxed._TILES["many"], "ROWS", rows)
    for variants in (_relaxed._gumbel_forward, _relaxed._gumbel_backward):
        patch.setitem(variants["many"].constants, "ROWS", rows)
    patch.setattr(_tiled, "_GRAIN", rows)
    for kernel in (*_activation.update.values(), *_activation.backward.values()):
        patch.setitem(kernel.constants, "ROWS", rows)
    for variants, tile in (
        (_products.product, (rows, 128, 64)),
        (_products.input_gradient, (rows, 128, 64)),
        (_products.weight_gradient, (256, 128, rows)),
    ):
        for kernel in variants.values():
            for name, size in zip(("TALL", "WIDE", "DEEP"), tile, strict=True):
                patch.setitem(kernel.constants, name, size)
