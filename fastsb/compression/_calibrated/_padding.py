"""Finds the padding in a batch of sequences, by the names that PyTorch and Hugging Face give it."""

import inspect

import torch
from torch import Tensor, nn

from fastsb.nn import Inputs, main_output, map_rows


def masks_of(model: nn.Module, x: Inputs) -> dict[str, Tensor]:
    """Return where the positions (B, T) are real, by the name of each argument that says so.

    A mask with "pad" in its name marks the padding, and any other marks the real positions.
    """
    if isinstance(x, tuple):
        x = dict(zip(inspect.signature(model.forward).parameters, x, strict=False))
    masks = {}
    for name, value in x.items() if isinstance(x, dict) else ():
        is_mask = "mask" in name and isinstance(value, Tensor) and value.dim() == 2
        if is_mask and _is_binary(value):
            masks[name] = (value != 0) != ("pad" in name)
    return masks


def _is_binary(mask: Tensor) -> bool:
    return bool(((mask == 0) | (mask == 1) | (mask == -torch.inf)).all())


def real_positions(model: nn.Module, x: Inputs, output: object, tensor: Tensor) -> Tensor | None:
    """Return the mask of one of the model's outputs, in a shape that broadcasts to it.

    Where a decoder has inputs of its own, the main output follows those.
    """
    names = x if isinstance(x, dict) else ()
    has_decoder = any(name.startswith(("decoder", "tgt")) for name in names)
    is_decoded = has_decoder and tensor is main_output(output)
    for name, mask in masks_of(model, x).items():
        is_own = name.startswith(("decoder", "tgt")) == is_decoded
        if is_own and tensor.dim() > 2 and tensor.shape[:2] == mask.shape:
            return mask.view(*mask.shape, *[1] * (tensor.dim() - 2))
    return None


def lengths(model: nn.Module, x: Inputs) -> Tensor | None:
    """Return each row's length up to its last real position, if the inputs have just one mask."""
    if len(masks := [*masks_of(model, x).values()]) != 1:
        return None
    return (masks[0] * torch.arange(1, masks[0].shape[1] + 1, device=masks[0].device)).amax(1)


def trimmed(model: nn.Module, x: Inputs) -> Inputs:
    """Cut off the positions at the end that are padding in every row."""
    if (row_lengths := lengths(model, x)) is None:
        return x
    (mask,), longest = masks_of(model, x).values(), max(int(row_lengths.max()), 1)
    return map_rows(lambda t: t[:, :longest].contiguous() if t.shape[:2] == mask.shape else t, x)
