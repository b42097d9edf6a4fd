"""The generator that fastsb's layers draw from.

A user's `forward` stands between `fit` or `sample` and the layers, so those pass their generator
in through a `with` block, which holds for the calling thread alone.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastsb import _checks, _compat


class StructureDraw(NamedTuple):
    """Hard masks that some sticks drew. `repeat` draws as they would in their next call."""

    sticks: nn.Module
    masks: Tensor
    repeat: Callable[[], Tensor]


DrawLog = list[StructureDraw | None]  # None stands for a draw of any other kind.


class _Scope(threading.local):
    generator: torch.Generator | None = None
    in_eval = False
    torch_is_seeded = False
    log: DrawLog | None = None
    for_winners: torch.Generator | None = None


_scope = _Scope()


@contextmanager
def drawing_from(
    generator: torch.Generator | None, *, in_eval: bool = False, torch_is_seeded: bool = False
) -> Iterator[None]:
    """Make the layers draw from `generator` within the block.

    Args:
        generator: None stands for torch's own.
        in_eval: Layers in eval() draw too, where they would use expectations.
        torch_is_seeded: The caller has seeded torch's generator, for a model with code of its own.
    """
    outer = _scope.generator, _scope.in_eval, _scope.torch_is_seeded
    _scope.generator, _scope.in_eval, _scope.torch_is_seeded = generator, in_eval, torch_is_seeded
    try:
        yield
    finally:
        _scope.generator, _scope.in_eval, _scope.torch_is_seeded = outer


@contextmanager
def drawing_winners(draw_winners: bool, seed: int) -> Iterator[None]:
    """Make SB-LWTA layers in eval() draw their winners within the block, if `draw_winners` is set.

    The winners have a generator of their own. That of the structures starts again for each chunk of
    rows, which would give the rows of all the chunks the same noise.
    """
    outer, draws = _scope.for_winners, _checks.boolean("draw_winners", draw_winners)
    _scope.for_winners = torch.Generator().manual_seed(seed ^ 0x5BD1E995) if draws else None
    try:
        yield
    finally:
        _scope.for_winners = outer


def winner_generator() -> torch.Generator | None:
    """Return the generator from which the winners are drawn in eval(), or None if they are not
    drawn.
    """
    return None if torch.compiler.is_compiling() else _scope.for_winners


@contextmanager
def logging_draws() -> Iterator[DrawLog]:
    """Yield a list that gets an entry whenever one of fastsb's layers draws within the block."""
    outer, log = _scope.log, DrawLog()
    _scope.log = log
    try:
        yield log
    finally:
        _scope.log = outer
        if outer is not None:
            outer += [None] * len(log)


def is_logging_structures() -> bool:
    return not torch.compiler.is_compiling() and _scope.in_eval and _scope.log is not None


def log_structure(draw: StructureDraw) -> None:
    """Describe the draw for which `current_generator` was last called."""
    assert _scope.log
    _scope.log[-1] = draw


def current_generator() -> torch.Generator | None:
    """Return the generator that a layer should draw from, where None stands for torch's own.

    A compiled graph can use only torch's. Activation checkpointing rewinds only torch's, and with
    any other its second pass would draw a different network.
    """
    if not torch.compiler.is_compiling() and _scope.log is not None:
        _scope.log.append(None)
    if _scope.in_eval:
        return _scope.generator
    if torch.compiler.is_compiling() or (_scope.torch_is_seeded and _compat.may_be_recomputed()):
        return None
    return _scope.generator


def uses_expectations(module: nn.Module, num_samples: int | None) -> bool:
    """Return whether a call takes expectations in place of draws, as a plain one in eval() does
    outside `sample`.
    """
    return num_samples is None and not module.training and not _scope.in_eval
