"""Looking through a user's model's wrappers."""

import copy
from collections.abc import Iterable
from typing import TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastsb import _compat

Module = TypeVar("Module", bound=nn.Module)


def unwrapped(
    model: nn.Module, wrappers: type | tuple[type, ...] = (DistributedDataParallel, nn.DataParallel)
) -> nn.Module:
    """Return the model inside any of `wrappers` and torch.compile's."""
    while isinstance(model, wrappers) or _compat.is_compile_wrapper(model):
        model = next(model.children())
    return model


def copy_of(model: Module, shared: Iterable[object] = ()) -> Module:
    """Return a deep copy that still refers to the `shared` objects."""
    # deepcopy refuses a tensor that autograd computed, such as a pruned weight or a kept output.
    computed = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(model, computed | {id(part): part for part in shared})


def float_copy(model: nn.Module) -> nn.Module:
    """Return the model without its wrappers, copied, in float32 and eval()."""
    return copy_of(unwrapped(model)).float().eval()


def unsharded(module: Module) -> Module:
    """Return `module`, or a stand-in with whole tensors where FSDP2 has sharded its parameters.

    That is an all-gather, so every process must call it. Gradients flow back to the shards.
    """
    if not any(hasattr(p, "full_tensor") for p in module.parameters()):
        return module
    return _compat.with_parameters(
        module, lambda p: p.full_tensor() if hasattr(p, "full_tensor") else p
    )


@torch.no_grad()
def overwrite(parameter: Tensor, values: Tensor) -> None:
    """Copy whole `values` into a parameter, of which FSDP2 may have left only a shard here."""
    if hasattr(parameter, "full_tensor"):
        from torch.distributed.tensor import DTensor, distribute_tensor

        sharded = cast(DTensor, parameter)
        layout = sharded.device_mesh, sharded.placements
        values = distribute_tensor(values.to(parameter.dtype), *layout, src_data_rank=None)
    parameter.copy_(values)
