"""Holds a model in eval() for any number of threads, and puts the right parts in train()."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from weakref import WeakKeyDictionary

from torch import nn

from fastsb import _compat
from fastsb.nn._stick_breaking import Sticks


class _Holders:
    """Counts the calls that hold one module in eval().

    The last to leave restores the state that the first one found.
    """

    def __init__(self) -> None:
        self._lock, self._count = threading.Lock(), 0

    @contextmanager
    def hold(self, module: nn.Module) -> Iterator[None]:
        with self._lock:
            if not self._count:
                eager = _compat.eager_attributes(module)
                self._before: dict[str, object] = {name: vars(module)[name] for name in eager}
                self._training = module.training
                vars(module).update(eager)
            self._count += 1
        try:
            yield
        finally:
            with self._lock:
                self._count -= 1
                if not self._count:
                    vars(module).update(self._before)
                    # The stored values refer to the module, and would keep it alive.
                    self._before = {}
                    # A compile wrapper's mode is that of its child.
                    if not _compat.is_compile_wrapper(module):
                        module.training = self._training


# This is not an attribute of the module, which its owner must still be able to copy and pickle.
_holders: WeakKeyDictionary[nn.Module, _Holders] = WeakKeyDictionary()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Hold the model in eval(), and run its compiled parts eagerly, since a compiled graph cannot
    draw from a given generator.

    A model that is already in eval() and not compiled is left untouched.
    """
    held = [
        m for m in model.modules() if m.training or _compat.eager_attributes(m) or m in _holders
    ]
    with ExitStack() as stack:
        for module in held:
            stack.enter_context(_holders.setdefault(module, _Holders()).hold(module))
        if any(module.training for module in held):
            model.eval()
        yield


def _kept_in_eval(module: nn.Module, parent_training: bool) -> Iterator[nn.Module]:
    """Yield the parts that stay in eval(): frozen ones, and norm layers that alone were put there.

    Being in eval() is not enough: `fit` and most loaders of pretrained models leave all of it so.
    Frozen sticks are a fixed distribution, which is still to be sampled as in training.
    """
    parameters = [*module.parameters()]
    frozen = parameters and not any(p.requires_grad for p in parameters)
    singled_out = parent_training and isinstance(module, _compat.NormBase)
    if not module.training and (singled_out or (frozen and not isinstance(module, Sticks))):
        yield from (part for part in module.modules() if not part.training)
    else:
        for child in module.children():
            yield from _kept_in_eval(child, module.training)


def start_training(model: nn.Module) -> None:
    kept = [*_kept_in_eval(model, parent_training=False)]
    model.train()
    for module in kept:
        module.training = False
