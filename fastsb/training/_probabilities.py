"""Recognises a model that returns probabilities, which must not be taken for logits."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastsb.nn import Inputs, main_output, rows_per_chunk, sample_outputs, take_rows
from fastsb.training._seeding import restoring_generators

_SQUASHING_FUNCTIONS = "softmax", "softmin", "sigmoid", "expit"
# The logits of one row can add up to one by chance. Those of this many different rows do not.
_CONCLUSIVE_ROWS = 8
_TRIAL_ROWS = 16


def _between_zero_and_one(outputs: Tensor) -> bool:
    return outputs.numel() > 0 and bool(((outputs >= 0) & (outputs <= 1)).all())


def are_class_probabilities(outputs: Tensor) -> bool:
    """Return whether the values (..., classes) alone show that they are probabilities."""
    outputs = outputs.detach().flatten(0, -2)
    if not _between_zero_and_one(outputs[:_TRIAL_ROWS]) or not _between_zero_and_one(outputs):
        return False
    rounding = max(2 * torch.finfo(outputs.dtype).eps, 1e-5)
    add_up_to_one = bool(((outputs.float().sum(1) - 1).abs() <= rounding).all())
    return add_up_to_one and len(outputs.unique(dim=0)) >= _CONCLUSIVE_ROWS


class _LastSquashed(TorchFunctionMode):
    """This mode keeps the result of the last softmax or sigmoid that ran under it."""

    result: Tensor | None = None

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "").removeprefix("special_").rstrip("_")
        if name in _SQUASHING_FUNCTIONS and isinstance(result, Tensor):
            self.result = result
        return result


def returns_probabilities(model: nn.Module, x: Inputs, outputs: Tensor) -> bool:
    """Return whether the model ends in a softmax or a sigmoid, given its `outputs` on rows of `x`.

    Logits nearly always leave the range from 0 to 1, and the model is then not run again.
    """
    if not _between_zero_and_one(outputs):
        return False
    with restoring_generators(model, outputs.device), _LastSquashed() as squashed:
        rows = take_rows(x, slice(min(_TRIAL_ROWS, rows_per_chunk(x, 1))))
        outputs = sample_outputs(model, rows, 1, seed=0, chunk_size=_TRIAL_ROWS, select=main_output)
    # The model may have reshaped the result, or changed its dtype, before it returned it.
    if squashed.result is not None and torch.equal(
        squashed.result.to(outputs).flatten().sort().values, outputs.flatten().sort().values
    ):
        return True
    return are_class_probabilities(outputs)
