"""What a model computes beyond its classes and tensors: hooks, and methods that were replaced.

No file holds those, so a model that needs them is refused.
"""

from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from fastsb import _compat
from fastsb.compression import is_layer, plausible_inputs
from fastsb.nn import evaluating, unwrapped

_REMOVERS = {
    BasePruningMethod: "torch.nn.utils.prune.remove",
    WeightNorm: "torch.nn.utils.remove_weight_norm",
    SpectralNorm: "torch.nn.utils.remove_spectral_norm",
}
_checking = ContextVar("checking", default=False)  # a hook that is tried may itself call `save`


def _only_watches(module: nn.Module, hook: _compat.ForwardHook) -> bool:
    """Whether the hook, tried on made-up tensors, returns nothing new and changes none of them."""
    x = next(plausible_inputs(module), torch.linspace(-3, 3, 384).view(2, 3, 8, 8))
    try:
        output = module.forward(x.clone())
    except (RuntimeError, ValueError, IndexError, TypeError):
        output = x.clone()
    inputs = (x,)
    tensors = [x, output, *module.parameters(), *module.buffers()]
    try:
        versions = [*map(_compat.version, tensors)]
        values = x.clone(), output.clone()
        others: list[Any] = [{}] * hook.with_kwargs + [output] * (not hook.is_pre_hook)
        result = hook.function(module, inputs, *others)
    except Exception:  # the user's code, on tensors that it did not expect
        return False
    unchanged = versions == [*map(_compat.version, tensors)]
    unchanged = unchanged and all(map(torch.equal, values, (x, output)))  # `.data` has no version
    return unchanged and (result is None or result is (inputs if hook.is_pre_hook else output))


def _check_module(module: nn.Module, where: str, evaluated: bool) -> None:
    for hook in _compat.forward_hooks(module):
        for kind, remover in _REMOVERS.items():
            if isinstance(hook.function, kind):
                raise ValueError(
                    f"{where} must hold its weights as parameters, and computes them in a hook; "
                    f"make them permanent first, with {remover}"
                )
        if not _only_watches(module, hook):
            raise TypeError(
                f"{where} has a forward hook that may change what it computes, and no file holds "
                "a hook; remove it, or write it as a layer"
            )
    if "forward" in vars(module):
        raise TypeError(
            f"{where} must run the forward of its class, and has been given another; unwrap it, "
            "or delete its `forward` attribute"
        )
    if evaluated and module.training and is_layer(module):
        raise TypeError(
            f"{where} stays in train() when the model is put in eval(), which no file records; "
            "store the state_dict instead"
        )


def check_unpatched(model: nn.Module) -> None:
    """The hooks of a user's own classes are left to the tracer, which runs them."""
    if _checking.get():
        return
    model = unwrapped(model)
    # Most models need not change mode, which another thread that trains them would notice.
    evaluated = any(
        any(_compat.forward_hooks(m)) or type(m).train is not nn.Module.train
        for m in model.modules()
    )
    mode, token = evaluating(model) if evaluated else nullcontext(), _checking.set(True)
    try:
        with mode, torch.inference_mode(False), torch.no_grad():
            for name, module in model.named_modules():
                if is_layer(module) or isinstance(module, nn.Sequential):
                    where = f"the {type(module).__name__} at {name or 'the top'}"
                    _check_module(module, where, evaluated)
    finally:
        _checking.reset(token)
