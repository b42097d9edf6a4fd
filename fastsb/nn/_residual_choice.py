"""Finds out whether the blocks of an `AdaptiveDepth` add a residual, or asks the user to say so."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from fastsb import _compat
from fastsb.kernels import backend
from fastsb.nn._block_calls import call_block
from fastsb.nn._identity_paths import IdentityPathTracker
from fastsb.nn._user_models import copy_of, unwrapped

_TRIAL_ROWS, _TRIAL_AXIS_LENGTH, _MOST_TRIAL_AXES = 2, 8, 5
_REMEDY = (
    "pass adds_residual=True to AdaptiveDepth if a block's output is the next state, as in "
    "h = block(h), or adds_residual=False if it is a branch, as in h = h + block(h)"
)


def _call_and_track(
    block: nn.Module, h: Tensor, arguments: Mapping[str, object]
) -> tuple[Tensor, bool | None]:
    h = h.clone()  # The block may work in place, and `h` may be a view of other samples' states.
    is_compiled = any(map(_compat.eager_attributes, block.modules()))
    with (
        torch.compiler.set_stance("force_eager") if is_compiled else nullcontext(),
        IdentityPathTracker(h) as tracker,
    ):
        y = call_block(block, h, dict(arguments))
    return y, tracker.is_added_to(y)


def _trial_inputs(block: nn.Module, features: int, feature_dim: int) -> Iterator[Tensor]:
    """Yield a small input of each rank that has the axis of the features."""
    like = next((p for p in block.parameters() if p.is_floating_point()), torch.empty(0))
    for rank in range(2, _MOST_TRIAL_AXES + 1):
        if -rank <= feature_dim < rank:
            shape = [_TRIAL_ROWS] + [_TRIAL_AXIS_LENGTH] * (rank - 1)
            shape[feature_dim] = features
            yield torch.ones(shape, dtype=like.dtype, device=like.device)


def _can_be_copied_for_a_trial(block: nn.Module) -> bool:
    """Return whether a copy of the block can safely run on a made-up input.

    A copy shares the original's hooks and replaced methods, which must see no made-up input.
    """
    return not any(
        _compat.has_hooks(part)
        or ("forward" in vars(part) and not _compat.is_compile_wrapper(part))
        for part in block.modules()
    )


def _required_arguments(block: nn.Module) -> list[str]:
    """Return the names of the block's arguments after the input that have no default, such as a
    decoder layer's `memory`.
    """
    _, *parameters = inspect.signature(unwrapped(block).forward).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return [parameter.name for parameter in named if parameter.default is parameter.empty]


class ResidualSurvey:
    """Examines blocks one after another, and raises a ValueError unless all give one clear answer.

    Attributes:
        adds_residual: The answer, or None before the first block.
    """

    def __init__(self) -> None:
        self.adds_residual: bool | None = None

    def call(self, block: nn.Module, h: Tensor, arguments: Mapping[str, object]) -> Tensor:
        """Return the block's output, and examine it in that same call."""
        y, answer = _call_and_track(block, h, arguments)
        self._record(block, answer)
        return y

    @torch.no_grad()
    def try_copy(self, block: nn.Module, features: int, feature_dim: int) -> bool:
        """Examine a copy of the block on a made-up input. Return False if it cannot run on one."""
        if not _can_be_copied_for_a_trial(block):
            return False
        for x in _trial_inputs(block, features, feature_dim):
            try:
                arguments = {name: x.clone() for name in _required_arguments(block)}
                # The reference backend runs fastsb's layers, as no kernel's inside can be tracked.
                with torch.random.fork_rng([x.device] if x.is_cuda else []), backend("reference"):
                    _, answer = _call_and_track(copy_of(block).eval(), x, arguments)
            except Exception:  # If the error is not the made-up input's, a real call will raise it.
                continue
            self._record(block, answer)
            return True
        return False

    def _record(self, block: nn.Module, answer: bool | None) -> None:
        name = type(unwrapped(block)).__name__
        if answer is None:
            raise ValueError(
                f"cannot tell whether a {name} adds a residual: its input may reach its output, "
                f"but not by a plain identity path; {_REMEDY}"
            )
        if self.adds_residual not in (None, answer):
            raise ValueError(
                f"the blocks must all add a residual or none, and a {name} differs from those "
                f"before it; {_REMEDY}"
            )
        self.adds_residual = answer
