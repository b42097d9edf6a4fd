"""Looking through a user's model's wrappers, and borrowing it in eval()."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

_lock = threading.RLock()
_borrowers: Counter[int] = Counter()  # by the id of a module that was training


def unwrapped(
    model: nn.Module, wrappers: Any = (DistributedDataParallel, nn.DataParallel)
) -> nn.Module:
    """The model inside any of `wrappers` and torch.compile's."""
    while isinstance(model, wrappers) or "_orig_mod" in model._modules:
        model = next(model.children())
    return model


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
