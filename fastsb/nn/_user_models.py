"""Looking through a user's model's wrappers, and borrowing it in eval()."""

import copy
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

Module = TypeVar("Module", bound=nn.Module)

_lock = threading.RLock()
_borrowers: Counter[int] = Counter()  # by the id of a module that was training


def unwrapped(
    model: nn.Module, wrappers: Any = (DistributedDataParallel, nn.DataParallel)
) -> nn.Module:
    """The model inside any of `wrappers` and torch.compile's."""
    while isinstance(model, wrappers) or "_orig_mod" in model._modules:
        model = next(model.children())
    return model


def float_copy(model: nn.Module) -> nn.Module:
    """The model without its wrappers, copied, in float32 and eval()."""
    model = unwrapped(model)
    # deepcopy refuses a tensor that autograd computed, such as a pruned weight or a kept output.
    computed = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(model, computed).float().eval()


def gathered(module: Module) -> Module:
    """`module`, or a stand-in with whole tensors where FSDP2 has sharded its parameters.

    That is an all-gather, so every process must call it. Gradients flow back to the shards.
    """
    if not any(hasattr(p, "full_tensor") for p in module.parameters()):
        return module
    whole = object.__new__(type(module))
    whole.__dict__.update(
        vars(module),
        _parameters={
            name: p.full_tensor() if p is not None and hasattr(p, "full_tensor") else p
            for name, p in module._parameters.items()
        },
        _modules={name: child and gathered(child) for name, child in module._modules.items()},
    )
    return whole


def has_global_hooks() -> bool:
    """Those of `register_module_forward_hook` and its like, which run for every module."""
    return bool(nn.modules.module._has_any_global_hook())


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """eval() within the block. Each module is back in its own mode once the last thread that
    borrowed it has left."""
    borrowed: list[nn.Module] = []
    try:
        with _lock:
            borrowed = [m for m in model.modules() if m.training or id(m) in _borrowers]
            _borrowers.update(map(id, borrowed))
            if borrowed:
                model.eval()
        yield
    finally:
        with _lock:
            for module in borrowed:
                _borrowers[id(module)] -= 1
                if not _borrowers[id(module)]:
                    del _borrowers[id(module)]
                    module.training = True
