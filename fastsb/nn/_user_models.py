"""Looking through a user's model's wrappers, and borrowing it in eval()."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel


def unwrapped(
    model: nn.Module, wrappers: Any = (DistributedDataParallel, nn.DataParallel)
) -> nn.Module:
    """The model inside any of `wrappers` and torch.compile's."""
    while isinstance(model, wrappers) or "_orig_mod" in model._modules:
        model = next(model.children())
    return model


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """eval() within the block, after which each module is back in its own mode."""
    training = [module for module in model.modules() if module.training]
    try:
        if training:
            model.eval()
        yield
    finally:
        for module in training:
            module.training = True
