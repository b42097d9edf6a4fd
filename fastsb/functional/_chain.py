"""A whole classifier of SB-LWTA layers as one operation. Off the CPU, the layers' own
operations are already the few launches that it would make."""

from torch import Tensor

from fastsb.functional._common import on_cpu_kernels
from fastsb.functional._network import loss_of_kernel
from fastsb.kernels import cpu
from fastsb.kernels.arguments import ChainBatch, ChainLayer


def _parameters(layers: list[ChainLayer]) -> list[Tensor]:
    return [t for layer in layers for t in layer.parameters if t is not None]


def has_chain_kernel(layers: list[ChainLayer]) -> bool:
    """Return whether a call made now would reach the CPU's kernel, which needs wide vector
    instructions.
    """
    tensors = _parameters(layers)
    plain = len({*tensors}) == len(tensors) and all(t.is_contiguous() for t in tensors)
    return plain and on_cpu_kernels(*tensors) and cpu.native.active_isa() != "baseline"


class ChainLoss:
    """The counterpart of `NetworkLoss` for SB-LWTA layers that pass `has_chain_kernel`."""

    def __init__(self, layers: list[ChainLayer]) -> None:
        self.parameters, self.kernel = _parameters(layers), cpu.ChainLoss(layers)

    def __call__(self, batch: ChainBatch) -> tuple[Tensor, Tensor]:
        return loss_of_kernel(self.kernel, batch, *self.parameters)
