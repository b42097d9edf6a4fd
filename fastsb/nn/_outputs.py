"""A model's outputs: a tensor, or a tuple, a mapping or any other pytree that holds some."""

from collections.abc import Mapping

from torch import Tensor

from fastsb import _checks, _compat
from fastsb._types import Pytree
from fastsb.nn._inputs import has_rows, row_tensors


def row_outputs(output: Pytree) -> Pytree:
    """Return the output with None in place of whatever has no rows, such as a mean loss or a
    cache.
    """
    if isinstance(output, Tensor):
        _checks.tensor("the model's output", output)
        return output
    plain = dict(output) if isinstance(output, Mapping) and not isinstance(output, dict) else output
    if not row_tensors(plain):
        raise TypeError(
            "the model's output must be a torch.Tensor, or a tuple or a mapping that holds one "
            f"with rows, got a {type(output).__name__} with none; return the predictions"
        )
    return _compat.tree_map(lambda leaf: leaf if has_rows(leaf) else None, plain)


def main_output(output: Pytree) -> Tensor:
    """Return the tensor called "logits", or else the first."""
    output = row_outputs(output)
    named = output.get("logits") if isinstance(output, dict) else getattr(output, "logits", None)
    return named if isinstance(named, Tensor) else row_tensors(output)[0]
