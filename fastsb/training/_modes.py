"""Which parts of a model go into train(), and which the user meant to keep in eval()."""

from collections.abc import Iterator

from torch import nn

from fastsb import _compat
from fastsb.nn import Sticks


def _kept_in_eval(module: nn.Module, parent_training: bool) -> Iterator[nn.Module]:
    """The parts in eval() that are frozen, or are a norm layer singled out of a training parent.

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
