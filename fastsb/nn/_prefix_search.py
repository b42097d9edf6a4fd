"""Trains all the prefixes of a stack at once, and finds the one that held-out rows support.

`DepthScheduler` and `fit` both search in this way. See docs/how-it-works/depth.md.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastsb import _checks, _compat
from fastsb._types import Json
from fastsb.nn._adaptive import AdaptiveStack
from fastsb.nn._draws import inference
from fastsb.nn._ensemble import members_of
from fastsb.nn._residual import ResidualLayers
from fastsb.nn._stick_breaking import Sticks
from fastsb.nn._user_models import unsharded
from fastsb.nn._variational import find_variational

# The prefixes are scored at the end of each eighth of the search but the first. Until the fifth,
# deeper ones can join; from then on, each keeps its best score.
_SCORINGS, _LAST_TO_DEEPEN = 8, 5
_FURTHER_LAYERS = 2  # A search from a trained depth starts with this many further layers.
_SLIGHT_CHANGE = 0.5  # Sticks whose logs have moved less, as in a few trial steps, decide nothing.
_WORST_LOSS = 1e15  # This value stands for a loss that is not finite.

# This function gives the held-out losses (prefixes, rows) with each of these numbers of the sticks'
# layers on. The second argument is the keep rate of those layers.
PrefixLosses = Callable[[Sticks, float, range], Tensor]


_LEAST_GAIN, _MANY_ROWS, _MAX_LAYER_COST, _RESAMPLES = 0.032, 2500, 4, 1000
# This is a share of the first prefix's spread. Layers would otherwise be free on separable classes.
_LEAST_SPREAD = 0.25


def standard_error(losses: Tensor) -> Tensor:
    """Return the standard error of the mean over the last axis."""
    return losses.std(-1) / math.sqrt(losses.shape[-1])


@functools.lru_cache(maxsize=8)
def _resampling_noise(prefixes: int) -> Tensor:
    noise = torch.empty(_RESAMPLES, prefixes, dtype=torch.float64, device="cpu")
    return noise.normal_(generator=torch.Generator().manual_seed(0))


def choose_depth(losses: Tensor, strictness: float, shallowest: int = 0) -> int:
    """Choose the depth from float64 losses (prefixes, rows), whose scale and offset do not matter.

    Layer k is charged one standard error of its gain, and a share of the standard error of the
    best prefix's loss that grows as k² up to k = 4. Gains fall off slowly, and a rising charge
    crosses them at much the same place in every run. The cheapest prefix is averaged over resamples
    of the rows, drawn from the normal approximation, so that a near tie cannot move it far.
    """
    depths, rows = shallowest + torch.arange(len(losses), device="cpu"), losses.shape[1]
    first, best = losses[0].std(), losses[losses.mean(1).argmin()].std()
    spread = best.clamp(_LEAST_SPREAD * first, first)
    unit = strictness * _LEAST_GAIN * spread / math.sqrt(min(rows, _MANY_ROWS))
    charges = unit * depths.clamp(max=_MAX_LAYER_COST).square().cumsum(0)
    charges[1:] += standard_error(losses.diff(dim=0)).cumsum(0)
    variances, axes = torch.linalg.eigh(losses.cov() / rows)
    noise = _resampling_noise(len(losses))
    root = (axes * variances.clamp(min=0).sqrt()) @ axes.T
    cheapest = (losses.mean(1) + charges + noise @ root).argmin(1)
    return shallowest + round(float(cheapest.double().mean()))


class SearchRule(NamedTuple):
    """How a search chooses among the prefixes.

    Attributes:
        strictness: The argument of `choose_depth`.
        drops_from: From this scoring on, prefixes that are well behind are no longer drawn.
        deepens: Whether sticks that an earlier search opened may open further.
    """

    strictness: float = 1.0
    drops_from: int = _SCORINGS
    deepens: bool = False


@dataclass
class StackSearch:
    """The search for one stack's depth.

    Attributes:
        deepest, shallowest: The bounds on the prefixes that are drawn.
        depth: The best prefix so far.
        trained_depth, keep_rate: The stack's values before the search. It keeps those layers.
        losses: (prefixes, rows) the best losses so far of each prefix from `trained_depth` on.
    """

    deepest: int
    depth: int
    shallowest: int = 0
    trained_depth: int = 0
    keep_rate: float = 1.0
    losses: Tensor | None = None

    @property
    def scored_depths(self) -> range:
        return range(self.trained_depth, self.deepest + 1)

    def observe(self, losses: Tensor, strictness: float) -> None:
        if self.losses is not None and self.losses.shape == losses.shape:
            is_better = losses.mean(1, keepdim=True) <= self.losses.mean(1, keepdim=True)
            losses = torch.where(is_better, losses, self.losses)
        self.losses, self.depth = losses, choose_depth(losses, strictness, self.trained_depth)

    def move(self, scorings: int, rule: SearchRule, max_depth: int) -> None:
        """Move the range of depths.

        It grows only while its deepest prefix wins, so the cost does not depend on `max_depth`.
        """
        if scorings <= _LAST_TO_DEEPEN and self.depth == self.deepest:
            self.deepest = min(self.deepest * 3 // 2, max_depth)
        if scorings >= rule.drops_from:
            self.shallowest = max(self.depth - 1, self.trained_depth)

    def stored(self) -> dict[str, object]:
        return {**vars(self), "losses": [] if self.losses is None else self.losses.tolist()}

    @staticmethod
    def restored(stored: Mapping[str, Json], max_depth: int) -> "StackSearch":
        deepest = _checks.integer("deepest", stored["deepest"], 1, max_depth)
        depth, shallowest = (
            _checks.integer(name, stored[name], 0, deepest) for name in ("depth", "shallowest")
        )
        trained_depth = _checks.integer("trained_depth", stored.get("trained_depth", 0), 0, depth)
        keep_rate = min(_checks.positive("keep_rate", stored.get("keep_rate", 1.0)), 1.0)
        losses = torch.tensor(stored["losses"], dtype=torch.float64, device="cpu")
        scored = losses if len(losses) else None
        return StackSearch(deepest, depth, shallowest, trained_depth, keep_rate, scored)


def _first_state(stack: AdaptiveStack, rule: SearchRule) -> StackSearch | int:
    sticks = unsharded(stack.sticks)
    if not stack.sticks.is_trained(_SLIGHT_CHANGE):
        deepest = min(stack._first_deepest, stack.max_depth)
        return StackSearch(deepest, deepest)
    depth, keep_rate = sticks.depth(), sticks.common_keep_rate()
    if not rule.deepens or keep_rate is None or depth == stack.max_depth:
        return depth
    deepest = min(max(depth + _FURTHER_LAYERS, stack._first_deepest), stack.max_depth)
    return StackSearch(deepest, depth, depth, depth, keep_rate)


def searchable_sticks(model: nn.Module) -> list[Sticks]:
    """Return the sticks whose depth a search may choose. The others are frozen or the user's."""
    return [sticks for sticks in find_variational(model, Sticks) if sticks._is_searchable]


def _later_norms(sticks: Sticks, networks: Sequence[nn.Module]) -> list[nn.Module]:
    """Return the batch norms that come after these sticks' stack.

    Their running statistics mix all the prefixes, and so suit none of them.
    """
    norms: list[nn.Module] = []
    for network in (member for whole in networks for member in members_of(whole)):
        modules = [*network.modules()]
        stack = next(m for m in modules if isinstance(m, AdaptiveStack) and m.sticks is sticks)
        inside = {*stack.modules()}
        later = (m for m in modules[modules.index(stack) :] if m not in inside and m.training)
        norms += [m for m in later if isinstance(m, (_compat.NormBase, ResidualLayers))]
    return norms


@contextmanager
def _batch_statistics(norms: list[nn.Module]) -> Iterator[None]:
    """Make layers in eval() take a batch's statistics, and leave their running ones alone."""
    kept = {buffer: buffer.clone() for norm in norms for buffer in norm.buffers(recurse=False)}
    try:
        for norm in norms:
            norm.training = True
        yield
    finally:
        for norm in norms:
            norm.training = False
        for buffer, value in kept.items():
            buffer.copy_(value)


class PrefixSearch:
    """The search for the depths of a model's stacks.

    While it goes on, a draw in training is a random prefix, and eval() uses the best prefix so far.

    Args:
        model: The model that holds the stacks. Only those with `searchable_sticks` take part.
        prefix_losses: The function that scores prefixes. It is called in eval() and without
            gradients.
        length: The number of steps that the search takes.
        rule: How the search chooses among the prefixes.
        stand_ins: `prefix_losses` runs these copies of the model, which have its sticks.

    Attributes:
        stacks: One for each set of sticks.
        states: For each stack, its search, or else the depth at which it stays.
    """

    def __init__(
        self,
        model: nn.Module,
        prefix_losses: PrefixLosses,
        length: int,
        rule: SearchRule,
        stand_ins: Sequence[nn.Module] = (),
    ) -> None:
        learning, stacks = searchable_sticks(model), find_variational(model, AdaptiveStack)
        self.stacks = [*{s.sticks: s for s in stacks if s.sticks in learning}.values()]
        self._scored = nn.ModuleList(stand_ins or [model])
        self._prefix_losses, self._rule = prefix_losses, rule
        self.steps, self.length = 0, length
        self.states = [_first_state(stack, rule) for stack in self.stacks]

    @property
    def searches(self) -> dict[AdaptiveStack, StackSearch]:
        """Return the stacks whose search is going on."""
        pairs = zip(self.stacks, self.states, strict=True)
        return {stack: state for stack, state in pairs if isinstance(state, StackSearch)}

    def set_sticks(self) -> None:
        """Write the state into the sticks, whatever an optimiser has made of them."""
        for stack, search in self.searches.items():
            stack.sticks.settle(search.depth, search.keep_rate)
            stack.sticks.draw_prefixes(search.shallowest, search.deepest, search.keep_rate)

    def steps_to_next_scoring(self) -> int:
        scoring = max(_SCORINGS * self.steps // self.length, 1) + 1
        return -(-scoring * self.length // _SCORINGS) - self.steps

    def advance(self, count: int) -> dict[AdaptiveStack, StackSearch]:
        """Count some steps, at most `steps_to_next_scoring`. Return the searches once they end."""
        before = _SCORINGS * self.steps // self.length
        self.steps += count
        searches, scorings = self.searches, _SCORINGS * self.steps // self.length
        if scorings > max(before, 1):
            self.score(forget=scorings <= _LAST_TO_DEEPEN)
            if scorings == _SCORINGS:
                self.states = [s.depth if isinstance(s, StackSearch) else s for s in self.states]
                for stack in searches:
                    stack.sticks.stop_prefixes()
                return searches
            for stack, search in searches.items():
                search.move(scorings, self._rule, stack.max_depth)
        self.set_sticks()
        return {}

    def score(self, *, forget: bool) -> None:
        """Score one stack at a time, with the others at their best depths so far."""
        self.set_sticks()
        for stack, search in self.searches.items():
            search.losses = None if forget else search.losses
            search.observe(self.losses_of(stack, search.scored_depths), self._rule.strictness)
            stack.sticks.settle(search.depth, search.keep_rate)

    @contextmanager
    def scored_afresh(self) -> Iterator[None]:
        """Give the sticks the depths that the held-out rows want now. The search stays as it is."""
        states = self.states
        self.states = [replace(s) if isinstance(s, StackSearch) else s for s in states]
        try:
            self.score(forget=True)
            yield
        finally:
            self.states = states
            self.set_sticks()

    def losses_of(self, stack: AdaptiveStack, depths: range) -> Tensor:
        """Return the held-out losses (prefixes, rows) in float64. The sticks are left changed."""
        norms = _later_norms(stack.sticks, [*self._scored])
        with inference(self._scored, None), _batch_statistics(norms):
            losses = self._prefix_losses(stack.sticks, self.searches[stack].keep_rate, depths)
        if not losses.isfinite().all(1).any():
            raise FloatingPointError(
                f"the held-out loss is not finite at any depth, after {self.steps} steps; "
                "standardise the inputs and targets, or lower lr"
            )
        return losses.cpu().double().nan_to_num(_WORST_LOSS, _WORST_LOSS, _WORST_LOSS)

    def state_dict(self) -> dict[str, object]:
        stacks = [s.stored() if isinstance(s, StackSearch) else s for s in self.states]
        return {"steps": self.steps, "search_steps": self.length, "stacks": stacks}

    def ended_state(self) -> dict[str, object]:
        """Return the state in which there is nothing to search for."""
        depths = [unsharded(stack.sticks).depth() for stack in self.stacks]
        return {"steps": 0, "search_steps": self.length, "stacks": depths}

    def load_state_dict(self, state_dict: Mapping[str, Json]) -> None:
        """Resume from a stored state.

        A state of another model raises KeyError, TypeError or ValueError, and changes nothing.
        """
        steps = _checks.integer("steps", state_dict["steps"], 0)
        length = _checks.integer("search_steps", state_dict["search_steps"], max(steps, 1))
        states: Sequence[StackSearch | int] = [
            StackSearch.restored(state, stack.max_depth)
            if isinstance(state, dict)
            else _checks.integer("a depth", state, 0, stack.max_depth)
            for state, stack in zip(state_dict["stacks"], self.stacks, strict=True)
        ]
        self.steps, self.length, self.states = steps, length, [*states]
