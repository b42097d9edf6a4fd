"""Adjustments to Triton's interpreter for the tests."""

import random

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

_builder = interpreter.interpreter_builder


def _tensors(values):
    for value in values:
        if isinstance(value, tuple):
            yield from _tensors(value)
        elif isinstance(value, torch.Tensor):
            yield value


def make_strict(patch):
    """Runs the programs of each launch in a shuffled order, and checks every load and store."""
    launch, set_index = interpreter.GridExecutor.__call__, _builder.set_grid_idx
    order, bounds = [], []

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

    patch.setattr(interpreter.GridExecutor, "__call__", run)
    patch.setattr(_builder, "set_grid_idx", lambda x, y, z: set_index(order[x], y, z))
    patch.setattr(_builder, "create_masked_load", checked(_builder.create_masked_load, 0))
    patch.setattr(_builder, "create_masked_store", checked(_builder.create_masked_store, 1))


_known = {}


def _remembered(function, key):
    def call(*arguments):
        if (found := _known.get(name := (function, key(*arguments)))) is None:
            found = _known[name] = function(*arguments)
        return found

    return call


def _remembered_fields(cls, key, own):
    """An __init__ that copies the fields of an earlier object, but for those in own(arguments)."""
    build = cls.__init__

    def init(self, *arguments):
        if (fields := _known.get(name := (cls, key(*arguments)))) is None:
            build(self, *arguments)
            _known[name] = dict(self.__dict__)
        else:
            self.__dict__ = fields | own(*arguments)

    return init


def make_quick(patch):
    """The interpreter spends nine tenths of its time working out the same few types, and patching
    the language again for each nested call. In the version that CI pins, this remembers both."""
    if not triton.__version__.startswith("3.6."):
        return
    launch, patch_language = interpreter.GridExecutor.__call__, interpreter._patch_lang
    unify, patched = TritonSemantic.binary_op_type_checking_impl, set()

    def run(*arguments, **constants):
        patched.clear()
        launch(*arguments, **constants)

    def patch_once(function):
        if (name := "tl" in function.__globals__) not in patched:
            patched.add(name)
            return patch_language(function)

    def converted(value, kind, dtype, shape, constant):
        if constant is not None:
            return constant
        data = value.handle.data.astype(dtype, copy=False)
        if data.shape != shape:
            data, source = np.empty(shape, dtype), data
            data[...] = source
        return tl.tensor(interpreter.TensorHandle(data, kind.scalar), kind)

    def unify_quickly(self, *arguments, **options):
        operands = arguments[:2]
        kinds = [v.type.name if type(v) is tl.tensor else (type(v), v) for v in operands]
        if (plan := _known.get(name := (*kinds, *arguments[2:], *options.items()))) is not None:
            return converted(operands[0], *plan[0]), converted(operands[1], *plan[1])
        results = unify(self, *arguments, **options)
        _known[name] = [
            (r.type, numpy_dtype(r.dtype), r.handle.data.shape, None if type(v) is tl.tensor else r)
            for v, r in zip(operands, results, strict=True)
        ]
        return results

    numpy_dtype = _remembered(interpreter._get_np_dtype, lambda kind: kind.name)
    block = _remembered_fields(
        tl.block_type, lambda kind, shape: (kind.name, *map(int, shape)), lambda *_: {}
    )
    tensor = _remembered_fields(
        tl.tensor, lambda _, kind: kind.name, lambda handle, _: {"handle": handle}
    )
    patch.setattr(interpreter.GridExecutor, "__call__", run)
    patch.setattr(interpreter, "_patch_lang", patch_once)
    patch.setattr(interpreter, "_get_np_dtype", numpy_dtype)
    patch.setattr(tl.block_type, "__init__", block)
    patch.setattr(tl.tensor, "__init__", tensor)
    patch.setattr(TritonSemantic, "binary_op_type_checking_impl", unify_quickly)
    patch.setattr(_builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False))


def enlarge_tiles(patch, rows):
    """For large shapes: the interpreter's cost is mostly by the tile."""
    from fastsb.kernels.triton import _relaxed
    from fastsb.kernels.triton._stack import _activation, _products, _tiled

    patch.setitem(_relaxed._TILES["many"], "ROWS", rows)
    for variants in (_relaxed._gumbel_forward, _relaxed._gumbel_backward):
        patch.setitem(variants["many"].constants, "ROWS", rows)
    patch.setattr(_tiled, "_GRAIN", rows)
    for kernel in (*_activation.update.values(), *_activation.differentiate.values()):
        patch.setitem(kernel.constants, "ROWS", rows)
    patch.setitem(_activation.reduce.constants, "ROWS", rows)
    for variants, tile in (
        (_products.product, (rows, 128, 64)),
        (_products.input_gradient, (rows, 128, 64)),
        (_products.weight_gradient, (256, 128, rows)),
    ):
        for kernel in variants.values():
            for name, size in zip(("TALL", "WIDE", "DEEP"), tile, strict=True):
                patch.setitem(kernel.constants, name, size)
