"""Triton's interpreter spends nine tenths of its time working out the same few types, and patching
the language again for each nested call. In the version that CI pins, this remembers both.
"""

from collections import deque

import numpy as np
import triton
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

_REFLECTED = ("radd", "rsub", "rmul")
_OPERATORS = (*_REFLECTED, "add", "sub", "mul", "floordiv", "mod", "and", "or", "xor")
_OPERATORS += ("lt", "le", "gt", "ge", "eq", "ne")
_known = {}
_steps = deque(maxlen=2)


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


def _kind(value):
    return value.type.name if type(value) is tl.tensor else repr(value)


def _operand(value, first):
    if type(value) is not tl.tensor:
        return first
    handle = value.handle
    if handle.dtype is first.dtype and handle.data.dtype == first.data.dtype:
        return handle
    return TensorHandle(handle.data.astype(first.data.dtype, copy=False), first.dtype)


def _converted(value, first):
    """`value` in the type and shape of `first`, which an operand of its kind once became."""
    if type(value) is not tl.tensor:
        return first
    handle, shape = _operand(value, first.handle), first.handle.data.shape
    if handle.data.shape != shape:
        handle = TensorHandle(np.full(shape, handle.data), handle.dtype)
    return tl.tensor(handle, first.type)


def _remembered_conversion(unify):
    def call(self, left, right, *rest, **options):
        if firsts := _known.get(key := (unify, _kind(left), _kind(right), *rest, *options.items())):
            return _converted(left, firsts[0]), _converted(right, firsts[1])
        _known[key] = unify(self, left, right, *rest, **options)
        return _known[key]

    return call


def _recorded(method):
    def call(*arguments):
        _steps.append((method, arguments, result := method(*arguments)))
        return result

    return call


def _replayed(name, operator):
    """An operator that came to one step of the builder takes that step directly from then on, for
    operands of the same kinds, and leaves the broadcasting to NumPy."""

    def call(own, other):
        if plan := _known.get(key := (name, own.type.name, _kind(other))):
            swapped, method, first, second, rest, kind = plan
            left, right = (other, own) if swapped else (own, other)
            return tl.tensor(method(_operand(left, first), _operand(right, second), *rest), kind)
        _steps.clear()
        result = operator(own, other)
        if len(_steps) == 1 and _steps[0][2] is result.handle:
            method, (first, second, *rest), _ = _steps[0]
            swapped = not own.dtype.is_ptr() if result.dtype.is_ptr() else name in _REFLECTED
            cells = (TensorHandle(handle.data.flat[:1], handle.dtype) for handle in (first, second))
            _known[key] = swapped, method, *cells, rest, result.type
        return result

    return call


def make_quick(patch):
    if not triton.__version__.startswith("3.6."):
        return
    launch, patch_language = interpreter.GridExecutor.__call__, interpreter._patch_lang
    builder, patched = interpreter.interpreter_builder, set()

    def run(*arguments, **constants):
        patched.clear()
        launch(*arguments, **constants)

    def patch_once(function):
        if (module := "tl" in function.__globals__) in patched:
            return None
        scope = patch_language(function)
        for name in () if patched else _OPERATORS:
            method = f"__{name}__"
            scope.set_attr(tl.tensor, method, _replayed(name, getattr(tl.tensor, method)))
        patched.add(module)
        return scope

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
    for name in ("binary_op_type_checking_impl", "broadcast_impl_value"):
        patch.setattr(TritonSemantic, name, _remembered_conversion(getattr(TritonSemantic, name)))
    for name in ("binary_op", "create_addptr", "create_idiv"):
        patch.setattr(builder, name, _recorded(getattr(builder, name)))
    patch.setattr(builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False))
