"""Runs a recorded graph again, a stretch at a time, with the model's present tensors."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fastsb import _compat
from fastsb._structure._recording import Recording, Value


class Replay:
    """Holds no tensors itself. Between two stretches, the caller keeps those that are still needed.

    Args:
        model: The one that was recorded. Its parameters may be replaced by others of their shapes.
        kept: Values that stay available until the operation with that number is reached.
    """

    def __init__(self, model: nn.Module, recording: Recording, kept: Mapping[Value, int]) -> None:
        self._model, self._operations, self._done = model, recording.operations, 0
        self._last_use = {v: op.number for op in recording.operations for v in op.operands}
        for value, number in kept.items():
            self._last_use[value] = max(number, self._last_use.get(value, 0))
        self.numbers = {value: number for number, value in enumerate(self._last_use)}
        for value in self._last_use:
            value.integers = None

    def first_state(self, recording: Recording) -> dict[int, Tensor]:
        """Take the inputs and the constants out of the recording."""
        state = {self.numbers[v]: t for v, t in recording.constants.items() if v in self.numbers}
        recording.constants.clear()
        return state

    @torch.no_grad()
    def advance(self, state: dict[int, Tensor], stop: int) -> None:
        """Run the operations before that number. `state` has the tensors by their `numbers`."""

        def fetched(leaf: object) -> object:
            if not isinstance(leaf, Value):
                return leaf
            if leaf.owner is None:
                return state[self.numbers[leaf]]
            return getattr(self._model.get_submodule(leaf.owner[0]), leaf.owner[1]).detach()

        for op in self._operations[self._done : stop]:
            args, kwargs = _compat.tree_map(fetched, (op.args, op.kwargs))
            results = (
                t
                for t in _compat.tree_leaves(op.function(*args, **kwargs))
                if isinstance(t, Tensor)
            )
            for value, tensor in zip(op.results, results, strict=True):
                if value in self.numbers:
                    state[self.numbers[value]] = tensor
            for value in op.operands:
                if self._last_use[value] <= op.number:
                    state.pop(self.numbers[value], None)
        self._done = max(self._done, stop)
