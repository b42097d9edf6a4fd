"""A network of any inputs and outputs as the flat function that an ONNX graph is."""

import re
from typing import Any

from torch import Tensor, nn

from fastsb import _compat
from fastsb.io._stored_draws import StoredDraws
from fastsb.nn import Inputs, call, has_rows, map_rows, row_outputs, row_tensors, run_samples


def names_of(stem: str, tree: Any) -> list[str]:
    """For its tensors that have rows: x['a'][0] is "a_0", x[1] is "input_1", and x is "input"."""
    paths = (path for path, leaf in _compat.named_leaves("", tree) if has_rows(leaf))
    quoted = ([*filter(None, re.split(r"\['|'\]|\[|\]|^\.", path))] for path in paths)
    return ["_".join(keys if keys and not keys[0].isdigit() else [stem, *keys]) for keys in quoted]


class FlatModel(nn.Module):
    """Takes the tensors of inputs like `example`, and returns those of the outputs."""

    def __init__(
        self, model: nn.Module, example: Inputs, num_samples: int | None, draws: StoredDraws | None
    ) -> None:
        super().__init__()
        self.model, self._num_samples = model, num_samples
        self._rewind = draws.rewind if draws else lambda: None
        self._inputs = lambda tensors: map_rows(lambda _: next(tensors), example)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        self._rewind()
        x = self._inputs(iter(tensors))
        if self._num_samples is None:
            return (*row_tensors(row_outputs(call(self.model, x))),)
        return (*row_tensors(run_samples(self.model, x, self._num_samples)),)
