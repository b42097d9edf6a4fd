"""Tells the forward hooks that only watch a model from those that may change what it computes.

No hook is called. An isolated copy of it is given `Unknown` tensors, once for each way through its
conditions. It only watches if it never returns a new value or writes to a tensor of the model's.
"""

import dis
import inspect
from collections.abc import Callable

from torch import Tensor, nn

from fastsb import _compat
from fastsb._structure._chain import is_layer
from fastsb._structure._isolation import Isolation, is_numpy_function
from fastsb._structure._unknown import MayChangeTensorError, Unknown, is_probably_none
from fastsb._types import Untyped
from fastsb.nn import copy_of

_MAX_CONDITIONS = 5000  # This limit covers all the paths through one hook together.
# Python requires these to return a plain value, on which a condition would go unnoticed.
_CONVERSIONS = float, int, len, isinstance


class _TooManyConditions(BaseException):
    """Signals that a hook has too many branches to follow.

    It does not derive from Exception, so a loop in the hook cannot catch it and go on.
    """


class _Count(int):
    """An integer that works as a key or an index. Its size is unknown, as it may count calls."""

    unknown: Unknown

    def _unknown(self, _: object) -> Untyped:
        return self.unknown

    __add__ = __sub__ = __mod__ = __lt__ = __le__ = __gt__ = __ge__ = _unknown


def _is_dead_end(error: Exception) -> bool:
    """Return True if the hook raised the error on purpose, or unpacked a sequence of a length that
    it does not expect. Any other error may hide the rest of the hook."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    if trace is None or type(trace.tb_frame.f_globals) is dict:  # A copy has other globals.
        return False
    operation = dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]]
    return operation in ("RAISE_VARARGS", "UNPACK_SEQUENCE")


class _HookReader(Isolation):
    """Judges the hooks of one model, as it is in eval()."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(self._unknown_tensor)
        self._buffers = {id(buffer) for buffer in model.buffers()}
        self._outcomes: list[bool] = []
        self._position = self._conditions = 0

    def _unknown_tensor(self, tensor: Tensor) -> Unknown:
        is_live = isinstance(tensor, nn.Parameter) or id(tensor) in self._buffers
        return Unknown(self.choose, "torch", is_live)

    def _new_copy(self, value: Untyped) -> object:
        unknown = Unknown(self.choose, "torch")
        if type(value) is int:
            count = _Count(value)
            count.unknown = unknown
            return count
        if type(value) is float:
            return unknown
        if is_numpy_function(value):
            return self._unknown_for(value)
        is_math = inspect.isbuiltin(value) and value.__module__ == "math"
        if is_math or any(value is function for function in _CONVERSIONS):
            return unknown._new_value
        copy = super()._new_copy(value)
        if isinstance(copy, nn.Module):
            vars(copy)["training"] = False
        return copy

    def choose(self) -> bool:
        """Repeat the outcomes of the last run as far as they are kept, and then answer False."""
        self._conditions += 1
        if self._conditions > _MAX_CONDITIONS:
            raise _TooManyConditions
        if self._position == len(self._outcomes):
            self._outcomes.append(False)
        self._position += 1
        return self._outcomes[self._position - 1]

    def _run_once(self, module: nn.Module, hook: _compat.ForwardHook) -> None:
        args, kwargs, output = (Unknown(self.choose, "torch", is_live=True) for _ in range(3))
        given = [args] + [kwargs] * hook.with_kwargs + [output] * (not hook.is_pre_hook)
        names = inspect.signature(type(module)).parameters if is_layer(module) else {}
        settings = vars(copy := self.copy(module)).copy()
        result = self.copy(hook.function)(copy, *given)
        returned = result if isinstance(result, tuple) else (result,)
        expected = given if hook.is_pre_hook else [output]
        is_same = [*map(id, returned)] == [*map(id, expected)]
        is_same &= isinstance(result, tuple) == (len(expected) > 1)
        if not (is_probably_none(result) or is_same):
            raise MayChangeTensorError
        if any(vars(copy).get(name) is not settings.get(name) for name in names):
            raise MayChangeTensorError

    def only_watches(self, module: nn.Module, hook: _compat.ForwardHook) -> bool:
        """Return False as well if the hook's code cannot be followed to its end."""
        self._outcomes, self._conditions, has_finished = [], 0, False
        while True:
            self._position = 0
            try:
                self._run_once(module, hook)
                has_finished = True
            except (MayChangeTensorError, _TooManyConditions):
                return False
            except Exception as error:  # A user's code can fail in any way.
                if not _is_dead_end(error):
                    return False
            # The next run takes the other branch at the last condition that has one left.
            del self._outcomes[self._position :]
            while self._outcomes and self._outcomes[-1]:
                self._outcomes.pop()
            if not self._outcomes:
                return has_finished
            self._outcomes[-1] = True


def changing_hooks(model: nn.Module) -> dict[nn.Module, list[Callable[..., object]]]:
    """Return the forward hooks that may change what the model computes, by their modules."""
    reader, changing = _HookReader(model), dict[nn.Module, list[Callable[..., object]]]()
    for module in model.modules():
        for hook in _compat.forward_hooks(module):
            if not reader.only_watches(module, hook):
                changing.setdefault(module, []).append(hook.function)
    return changing


def without_watchers(model: nn.Module) -> nn.Module:
    """Return a copy without the hooks that only watch, or the model itself if it has no hooks.

    A `forward` that is no chain of layers may read what such a hook stores, and then needs it.
    """
    if not any(any(_compat.forward_hooks(module)) for module in model.modules()):
        return model
    copy = copy_of(model)
    changing = changing_hooks(copy)
    for module in copy.modules():
        _compat.keep_forward_hooks(module, changing.get(module, []))
    return copy
