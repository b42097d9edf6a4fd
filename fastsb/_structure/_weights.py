"""Finds and counts a model's weight matrices and filters."""

from torch import Tensor, nn

_TABLES = nn.Embedding, nn.EmbeddingBag


def affine_layers(model: nn.Module) -> list[nn.Module]:
    """Return the layers whose parameter `weight` is a matrix or a bank of filters.

    A lookup table is none, and neither is a layer that computes its weight from other tensors.
    """
    direct_parameters = (
        (module, dict(module.named_parameters(recurse=False))) for module in model.modules()
    )
    return [
        module
        for module, parameters in direct_parameters
        if "weight" in parameters and parameters["weight"].dim() > 1
        if not isinstance(module, _TABLES)
    ]


def weights_of(model: nn.Module) -> dict[Tensor, nn.Module]:
    """Return each matrix or bank of filters once, with a module that computes with it."""
    return {
        weight: module
        for module in model.modules()
        if not isinstance(module, _TABLES)
        for name, weight in module.named_parameters(recurse=False)
        if weight.dim() > 1 and (name.lower().startswith("w") or "weight" in name)
    }


def count_weights(model: nn.Module, nonzero: bool = True) -> int:
    return sum(int(w.count_nonzero()) if nonzero else w.numel() for w in weights_of(model))
