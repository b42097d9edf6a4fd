"""What `fastsb.compress` makes of a model whose layers run one after another."""

from torch import Tensor, nn

from fastsb.models._lwta import SequentialNetwork
from fastsb.nn import run_in_turn


class CompressedModel(SequentialNetwork):
    """What `fastsb.compress` returns: plain `layers`, with no posterior left in them.

    `report` says what compression did. It is None for a model that was loaded from a file.
    """

    __module__ = "fastsb.compression"
    _stored_attributes = "row_shape"
    report: object = None

    def __init__(self, row_shape: tuple[int, ...], layers: list[nn.Module]) -> None:
        super().__init__(row_shape, layers)

    def _run(self, x: Tensor) -> Tensor:
        return run_in_turn(self.layers, x)
