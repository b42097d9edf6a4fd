"""Runs a model once, and notes each module's calls."""

import itertools
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from fastsb import _compat
from fastsb.compression._flops import counting_flops
from fastsb.nn import Inputs, call


@dataclass
class Call:
    """`start` and `end` order the calls. `flops` include those of the modules within."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    start: int
    flops: int
    end: int = -1
    output: Any = None


Calls = dict[str, list[Call]]  # by path, in the order of the first calls


def first_tensor(value: Any) -> Tensor | None:
    """A block's state: what it is given or returns, alone or at the head of a tuple."""
    value = value[0] if isinstance(value, tuple) and value else value
    return value if isinstance(value, Tensor) else None


def trace(model: nn.Module, example: Inputs) -> Calls:
    calls, clock = Calls(), itertools.count()

    def before(path: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        copies = _compat.tree_map(lambda t: t.clone() if isinstance(t, Tensor) else t, args)
        calls.setdefault(path, []).append(Call(copies, kwargs, next(clock), flops()))

    def after(path: str, _: nn.Module, args: Any, output: Any) -> None:
        own = next(each for each in reversed(calls[path]) if each.end < 0)
        own.end, own.flops, own.output = next(clock), flops() - own.flops, output

    with ExitStack() as hooks, counting_flops() as flops:
        for path, module in model.named_modules():
            entering = module.register_forward_pre_hook(partial(before, path), with_kwargs=True)
            hooks.enter_context(entering)
            hooks.enter_context(module.register_forward_hook(partial(after, path)))
        try:
            call(model, example)
        except Exception as error:  # of the user's code
            running = ((c.start, path) for path, own in calls.items() for c in own if c.end < 0)
            path = max(running, default=(0, ""))[1]
            raise ValueError(
                f"the model must run on the example, and the "
                f"{type(model.get_submodule(path)).__name__} at {path or 'the top'} raises "
                f"{error!r}; pass a batch of inputs that the model takes on the CPU"
            ) from error
    return calls
