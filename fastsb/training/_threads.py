"""Estimates whether torch's threads pay for a model. Only shapes decide that, and never a timing,
because torch's results depend on its number of threads."""

import math
from contextlib import AbstractContextManager

from torch import Tensor, nn

from fastsb.kernels import rationed_torch_threads
from fastsb.nn import Inputs, ResidualLayers, count_rows, row_tensors

# A second thread starts to gain from about this many multiplications in a network's largest layer.
_MIN_MULTIPLICATIONS = 1 << 22


def _sequence_length(x: Tensor) -> int:
    """Return the length of the sequences in x.

    Tokens are (rows, length) integers, and their embeddings (rows, length, features).
    """
    return x.shape[1] if x.dim() == 2 + x.is_floating_point() else 1


class LayerSizes:
    """Knows the numbers of weights in a model's largest matrix and in its largest filter bank."""

    def __init__(self, model: nn.Module) -> None:
        shapes = [
            parameter.shape[isinstance(module, ResidualLayers) and module.packed :]
            for module in model.modules()
            for parameter in module.parameters(recurse=False)
        ]
        self._matrix = max((shape.numel() for shape in shapes if len(shape) == 2), default=0)
        self._filters = max((shape.numel() for shape in shapes if len(shape) > 2), default=0)

    def multiplications(self, x: Inputs, rows: float | None = None) -> float:
        """Return the multiplications of the largest layer in a pass over `x`, or over `rows` rows
        like those.
        """
        per_row = max(
            max(self._matrix * _sequence_length(part), self._filters * math.prod(part.shape[2:]))
            for part in row_tensors(x)
        )
        return per_row * (rows or count_rows(x))

    def threads_for(self, x: Inputs, rows: float | None = None) -> AbstractContextManager[None]:
        """Give torch the threads that pay for such a pass."""
        return rationed_torch_threads(self.multiplications(x, rows) >= _MIN_MULTIPLICATIONS)
