"""Data-parallel training: the processes of a torchrun job, each with its own copy of the model."""

import atexit
import os
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastsb._types import Json, JsonObject
from fastsb.nn import AdaptiveDepth


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


class Replicas:
    """The processes that share a run. With only one process, every method does nothing."""

    def __init__(self, wanted: bool | None = False, device: torch.device | None = None) -> None:
        self.rank, self.size = 0, 1
        if wanted is not None and not isinstance(wanted, bool):
            raise TypeError(f"distributed must be True, False or None, got {wanted!r}")
        if wanted is False:
            return
        launched = dist.is_available() and dist.is_torchelastic_launched()
        if launched and not dist.is_initialized() and (wanted or os.environ["WORLD_SIZE"] != "1"):
            if device is not None and device.type == "cuda":
                torch.cuda.set_device(device)
                dist.init_process_group("nccl")
            else:
                dist.init_process_group("gloo")
            atexit.register(_leave)
        if dist.is_available() and dist.is_initialized():
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
        elif wanted:
            raise RuntimeError(
                "distributed=True needs a process group, and there is none; start the script with "
                "torchrun, or call torch.distributed.init_process_group first"
            )

    def all_gather(self, value: Json) -> list[Json]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def check_same(self, settings: JsonObject) -> None:
        """Raise an error unless all the processes have the same settings.

        Otherwise they would wait for each other for ever.
        """
        first, *others = self.all_gather(settings)
        for rank, other in enumerate(others, 1):
            for name in sorted(first.keys() | other.keys()):
                if first.get(name) != other.get(name):
                    raise ValueError(
                        f"every process must pass fit the same {name}, got {first.get(name)} on "
                        f"rank 0 and {other.get(name)} on rank {rank}; fit shares out the rows "
                        "itself, and distributed=False trains each process alone"
                    )

    @torch.no_grad()
    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            dense = tensor.contiguous()
            dist.broadcast(dense, 0)
            tensor.copy_(dense)

    @torch.no_grad()
    def average(
        self, loss: Tensor, rows: int, parameters: list[Tensor], model: nn.Module
    ) -> Tensor:
        """Replace the gradients by their mean over all the processes' rows, and return the mean
        loss.
        """
        if self.size == 1:
            return loss
        grads = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
        present = loss.new_tensor([p.grad is not None for p in parameters])
        flat = torch.cat([t.flatten() for t in (loss.new_ones(1).float(), loss, present, *grads)])
        dist.all_reduce(flat.mul_(rows))
        sizes = [1, 1, len(parameters), *(p.numel() for p in parameters)]
        _, loss, present, *grads = (flat / flat[0]).split(sizes)
        for param, grad, used in zip(parameters, grads, present.tolist(), strict=True):
            param.grad = grad.view(param.shape).to(param.dtype) if used else None
        # A block that no process reached has gradients of zeros, and is not to be updated.
        for stack in model.modules():
            for block in stack.blocks if isinstance(stack, AdaptiveDepth) else ():
                if not any(p.grad is not None and p.grad.any() for p in block.parameters()):
                    block.zero_grad()
        return loss[0]
