"""What a model computes beyond its classes and tensors: hooks, and methods that were replaced.

No file can rebuild those. None of the checks here runs a user's code on the user's own objects.
"""

from collections.abc import Callable

from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from fastsb import _compat
from fastsb._structure import changing_hooks, is_layer, left_in_training
from fastsb.nn import unwrapped

_REMOVERS = {
    BasePruningMethod: "torch.nn.utils.prune.remove",
    WeightNorm: "torch.nn.utils.remove_weight_norm",
    SpectralNorm: "torch.nn.utils.remove_spectral_norm",
}


def _refuse_hook(hook: Callable[..., object], where: str) -> None:
    for kind, remover in _REMOVERS.items():
        if isinstance(hook, kind):
            raise ValueError(
                f"{where} must hold its weights as parameters, and computes them in a hook; "
                f"make them permanent first, with {remover}"
            )
    raise TypeError(
        f"{where} has a forward hook that may change what it computes, and no file holds "
        "a hook; remove it, or write it as a layer"
    )


def check_unpatched(model: nn.Module, *, layers_only: bool = False) -> None:
    """Raise TypeError or ValueError if the model's layers alone would compute something else.

    With `layers_only`, a user's own classes may have any hook. That suits a caller that keeps them.
    """
    model = unwrapped(model)
    hooks, training = changing_hooks(model), left_in_training(model)
    for name, module in model.named_modules():
        where = f"the {type(module).__name__} at {name or 'the top'}"
        is_known = is_layer(module) or isinstance(module, nn.Sequential)
        if module in hooks and (is_known or not layers_only):
            _refuse_hook(hooks[module][0], where)
        if is_known and "forward" in vars(module) and not _compat.is_compile_wrapper(module):
            raise TypeError(
                f"{where} must run the forward of its class, and has been given another; unwrap "
                "it, or delete its `forward` attribute"
            )
        if module in training and is_layer(module):
            raise TypeError(
                f"{where} stays in train() when the model is put in eval(), which no file "
                "records; store the state_dict instead"
            )
