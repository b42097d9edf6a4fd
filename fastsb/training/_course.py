"""The stages of a default fit, in which held-out rows choose the depth, the dropout and the spread.

1. In the search, all the prefixes of each stack train at once. It ends with a depth.
2. In the trial, that network trains without the held-out rows. They choose its keep rate early on,
   and measure its errors at the end.
3. In the finish, it trains on all the rows.

A model without stacks has no search. See docs/how-it-works/depth.md.
"""

import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict

import numpy as np
from torch import Tensor, nn

from fastsb._types import Json
from fastsb.nn import (
    AdaptiveStack,
    AnnealedModule,
    PrefixSearch,
    ScheduledModule,
    SearchRule,
    StackSearch,
    Sticks,
    members_of,
    searchable_sticks,
    start_training,
)
from fastsb.training._cross_fit import CrossFitScorer, CrossFitSource
from fastsb.training._fallback import Fallback
from fastsb.training._keep_rate import DropoutProbe, candidate_keep_rate
from fastsb.training._likelihood import Likelihood
from fastsb.training._replicas import Replicas
from fastsb.training._scoring import Scorer
from fastsb.training._settings import DEFAULT_STEPS, Settings
from fastsb.training._silent_units import mirror_silent_units
from fastsb.training._sources import ArraySource, Source
from fastsb.training._spread import SpreadEstimate
from fastsb.training._stand_ins import StandIn, make_stand_ins
from fastsb.training._validation import Validation

_LEAST_STEPS = 50  # With fewer steps than this, held-out rows would have nothing to judge.
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 4096
_MOST_HELD_OUT_VALUES, _FEWEST_HELD_OUT = 1 << 25, 4  # A row may have logits for each token.
_VISITS_PER_HELD_OUT_ROW = 64  # This limit keeps the scoring a small part of a short run.
# These are shares of the run's steps.
_SEARCH_SHARE, _CROSS_FIT_SEARCH_SHARE, _PROBE_SHARE = 0.35, 0.25, 0.1
_FINISH_SHARE, _SHORT_FINISH_SHARE = 0.2, 0.08
# With stand-ins, or from this many rows on, the finish has little to add. A short one then leaves
# the network nearer to the one that was scored.
_ROWS_FOR_SHORT_FINISH = 10_000
_LEAST_PROBE_STEPS = 100
_FOR_ONE_NETWORK = SearchRule(deepens=True)
# An ensemble averages away what a spare layer overfits, and its scores are steadier.
_FOR_ENSEMBLES = SearchRule(strictness=0.5, drops_from=3, deepens=True)
_FOR_CROSS_FITS = SearchRule(strictness=0.15, drops_from=3)
# The search's length is halved this many times to get the earliest moment that the run can go back
# to.
_HALVINGS = 7
# This is a share of the error that predictions have when they are shuffled among the rows.
_PLATEAU_ERROR = 0.9
_MOST_ROWS_TO_MIRROR = 2048  # With more rows than this, a unit is seldom inactive on all of them.
_ROWS_TO_FOLLOW = 40  # Fewer held-out rows cannot tell whether a gain in the finish is overfitting.


def _has_gates(model: nn.Module) -> bool:
    return any(isinstance(m, AnnealedModule | ScheduledModule) for m in model.modules())


def has_course(model: nn.Module, likelihood: Likelihood, steps: int) -> bool:
    """Return whether held-out rows have anything to decide.

    Gates close by a schedule of their own, so a gated network is not ready before its last step.
    """
    can_calibrate = likelihood._log_spread() is not None and not _has_gates(model)
    return steps >= _LEAST_STEPS and (bool(searchable_sticks(model)) or can_calibrate)


def _weights(model: nn.Module, stand_ins: Sequence[StandIn]) -> dict[str, Tensor]:
    weights = model.state_dict()
    for number, stand_in in enumerate(stand_ins):
        weights |= stand_in.network.state_dict(prefix=f"stand_ins.{number}.")
    return {name: value for name, value in weights.items() if isinstance(value, Tensor)}


class Course:
    """The stages of a fit that held-out rows decide: the depth search, the choice of dropout and
    the calibration.

    From `start` until `close`, the sticks learn nothing from the training rows.

    Args:
        steps: The steps of the whole run.
        may_copy: Whether stand-ins may hold the rows out in the model's place.

    Attributes:
        steps: The steps that are done. They are counted only while rows are held out.
        held_out_steps: The number of steps at the start of the run that do not see the held-out
            rows.
    """

    def __init__(
        self,
        model: nn.Module,
        likelihood: Likelihood,
        source: Source,
        settings: Settings,
        *,
        steps: int,
        replicas: Replicas,
        may_copy: bool,
    ) -> None:
        self._model, self._likelihood, self._source = model, likelihood, source
        self._replicas, self._run_steps = replicas, steps
        self._cross_fit = isinstance(source, CrossFitSource)
        # With patience the epochs are only a limit, which the stages must not follow.
        self._stops_early = settings.patience is not None
        steps = min(steps, DEFAULT_STEPS) if self._stops_early else steps
        self._has_trial = not (self._cross_fit or self._stops_early)
        may_copy = may_copy and self._has_trial and not _has_gates(model)
        self.stand_ins = make_stand_ins(model, source) if may_copy else []

        self._rule = _FOR_ENSEMBLES if len(members_of(model)) > 1 else _FOR_ONE_NETWORK
        share, copies = _SEARCH_SHARE, [stand_in.network for stand_in in self.stand_ins]
        if self._cross_fit:
            self._rule, share = _FOR_CROSS_FITS, _CROSS_FIT_SEARCH_SHARE
        length = math.ceil(share * steps)
        # A cycle of references would keep the user's data alive after `fit`.
        prefix_losses = functools.partial(Course._prefix_losses, weakref.proxy(self))
        self._search = PrefixSearch(model, prefix_losses, length, self._rule, copies)
        self._has_search = bool(self._search.searches)
        self.steps, self.held_out_steps = 0, self._search_steps
        if self._has_trial:
            is_short = bool(copies) or source.rows >= _ROWS_FOR_SHORT_FINISH
            finish = _SHORT_FINISH_SHARE if is_short else _FINISH_SHARE
            self.held_out_steps = math.ceil((1 - finish) * steps)

        affordable = steps * settings.batch_size // _VISITS_PER_HELD_OUT_ROW
        fitting = _MOST_HELD_OUT_VALUES // max(source.outputs_per_row, 1)
        self._most_rows = min(max(affordable, 64), _MOST_HELD_OUT, max(fitting, _FEWEST_HELD_OUT))
        parts = [(network, [held_out]) for network, held_out, _ in self.stand_ins]
        if self.held_out_steps and not (parts or self._cross_fit):
            parts = [(model, source.hold_out(_HELD_OUT_SHARE, self._most_rows))]
        self._held_out = Scorer(parts, likelihood, replicas)
        self._prefix_scorer: Scorer | CrossFitScorer = self._held_out
        if isinstance(source, CrossFitSource) and self.held_out_steps:
            rows = source.scored_rows(self._most_rows)
            self._prefix_scorer = CrossFitScorer(model, likelihood, rows)
        self.fallback = Fallback(functools.partial(_weights, model, self.stand_ins))
        self._probe, self._spread = DropoutProbe(), SpreadEstimate()
        self._is_finished = False

    def _prefix_losses(self, sticks: Sticks, keep_rate: float, depths: range) -> Tensor:
        return self._prefix_scorer.prefix_losses(sticks, keep_rate, depths)

    @functools.cached_property
    def _trained_on(self) -> Scorer:
        pairs = self._source.training_sample(max(self._held_out.rows, self._most_rows // 4))
        return Scorer([(self._model, pairs)], self._likelihood, self._replicas)

    @property
    def _search_steps(self) -> int:
        return self._search.length if self._has_search else 0

    @property
    def searching(self) -> bool:
        return bool(self._search.searches)

    @property
    def holds_out(self) -> bool:
        return self.steps < self.held_out_steps

    def start(self) -> None:
        """Begin the course.

        Call this before the first step of this process, once any checkpoint is loaded.
        """
        for stand_in in self.stand_ins:
            start_training(stand_in.network)
        earlier = self._likelihood._fitted_log_spread()
        if earlier is not None and self.steps == 0 and self._has_trial:
            held_out_spread = self._held_out.score(with_spread=True).log_spread
            assert held_out_spread is not None
            self._spread = SpreadEstimate.after_earlier_fit(earlier, held_out_spread)
        for stack in self._search.stacks:
            stack.sticks.hold()
        self._search.set_sticks()

    def close(self) -> None:
        """Leave the sticks to the paper's objective.

        An interrupted first search leaves them as they started, so that it binds no later one.
        """
        for stack, search in () if self._is_finished else self._search.searches.items():
            if not search.trained_depth:
                stack.sticks.reset_parameters()
        for stack in self._search.stacks:
            stack.sticks.release()

    def learning_rates(
        self, schedule: Callable[[float], float], progress: Sequence[float]
    ) -> list[float]:
        """Return the rates of the next steps, before which these shares of the run are done.

        The schedule ends wherever networks are to be compared, so that they are at rest, and then
        starts again. With patience it does not, as the rise of the loss would end the run.
        """
        restarts = [self._search_steps, *self._probe.ends]
        restarts += [] if self.fallback.lr_scale is None else [self.held_out_steps]
        restarts = [] if self._stops_early else restarts
        start = max((step for step in restarts if step <= self.steps), default=0)
        end = min((step for step in restarts if step > self.steps), default=self._run_steps)
        scale, start_share = self.fallback.lr_scale or 1.0, start / self._run_steps
        length = (end - start) / self._run_steps
        return [scale * schedule((done - start_share) / length) for done in progress]

    def _moments_to_note(self) -> list[int]:
        """Return the numbers of steps after which the weights may be worth going back to."""
        searches = self._search.searches
        is_fresh = len(searches) == len(self._search.stacks) and not self._cross_fit
        if not (searches and is_fresh) or any(s.trained_depth for s in searches.values()):
            return []
        return [self._search_steps >> halving for halving in range(_HALVINGS + 1)]

    def steps_to_next_event(self) -> int:
        """Return the number of steps until the next decision. Call this only while `holds_out`."""
        events = [*self._moments_to_note(), *self._probe.ends, self.held_out_steps]
        events += [self.steps + self._search.steps_to_next_scoring()] if self.searching else []
        return min(step for step in events if step > self.steps) - self.steps

    def advance(self, count: int) -> None:
        """Move on by `count` steps that have been taken, which are at most
        `steps_to_next_event`.
        """
        self.steps += count
        stacks = self._search.stacks
        if self.steps in self._moments_to_note():
            for stack in stacks:
                stack.sticks.settle(0)
            self.fallback.observe(self._search.losses_of(stacks[0], range(1))[0], self.steps)
        if self.searching and (ended := self._search.advance(count)):
            self._end_search(ended)
        if self.steps in self._probe.ends:
            self._set_keep_rate(self._probe.observe(self._held_out.score().errors, self.steps))
        if not self.holds_out:
            self._end_trial()

    @staticmethod
    def _settle(stack: AdaptiveStack, depth: int, keep_rate: float = 1.0) -> None:
        stack.sticks.settle(depth, keep_rate)
        stack.sticks.stop_prefixes()

    def _stacks_with_free_rate(self) -> list[AdaptiveStack]:
        """Return the stacks whose keep rate may be chosen.

        A cap is the user's own choice of the rate, and fading rates come from another objective.
        """
        stacks = (s for s in self._search.stacks if s.sticks.max_keep_rate == 1)
        return [stack for stack in stacks if stack.sticks.common_keep_rate() is not None]

    def _set_keep_rate(self, keep_rate: float) -> None:
        for stack in self._stacks_with_free_rate():
            self._settle(stack, stack.sticks.depth(), keep_rate)

    def _end_search(self, searches: Mapping[AdaptiveStack, StackSearch]) -> None:
        if any(search.depth for search in searches.values()):
            self.fallback.close()
        if not self._has_trial:
            return
        held_out = self._held_out.score()
        # If no layer has helped yet, the trial gives one a longer chance, or two on a plateau.
        layers = 1 + (held_out.log_error - held_out.log_chance_error > math.log(_PLATEAU_ERROR))
        for stack in searches if self.fallback.is_open else ():
            self._settle(stack, min(layers + stack.mask_input, stack.max_depth))
        length = round(_PROBE_SHARE * self._run_steps)
        if length < _LEAST_PROBE_STEPS or not self._stacks_with_free_rate():
            return
        log_optimism = 2 * float(np.mean(self._spread.optimism))
        keep_rate = candidate_keep_rate(held_out, self._trained_on.score(), log_optimism)
        self._set_keep_rate(keep_rate)
        if keep_rate < 1:
            self._probe = DropoutProbe(keep_rate, [self.steps + length, self.steps + 2 * length])

    def _go_back(self) -> None:
        left = self._run_steps - self.steps
        self.fallback.go_back(min(left, DEFAULT_STEPS) if self._stops_early else left)
        for stack in self._search.stacks:
            self._settle(stack, 0)

    def _end_trial(self) -> None:
        if not self._has_trial:
            if self.fallback.is_open:
                self._go_back()
            return
        held_out = self._held_out.score(with_spread=True)
        has_units = self._likelihood._log_unit() is not None
        if goes_back := self.fallback.is_better_than(held_out, has_units=has_units):
            self._go_back()
            held_out = self._held_out.score(with_spread=True)
        self.fallback.close()
        if held_out.log_spread is not None:
            follows = self._held_out.rows >= _ROWS_TO_FOLLOW and not (goes_back or self.stand_ins)
            trained_on = self._trained_on.score(with_spread=True).log_spread if follows else None
            self._spread.observe(held_out.log_spread, trained_on)

    def as_if_ended(self) -> AbstractContextManager[None]:
        """Give the sticks the depths that the held-out rows want now. The course is not changed."""
        return self._search.scored_afresh()

    def finish(self, validation: Validation | None) -> None:
        """End the course. Call this once the model has its last weights."""
        source, self._is_finished = self._source, True
        if self._cross_fit:
            return  # The caller has held-out predictions of every row to calibrate on.
        if isinstance(source, ArraySource) and source.rows <= _MOST_ROWS_TO_MIRROR:
            mirror_silent_units(self._model, source.example[0])
        self._calibrate(validation)

    def _calibrate(self, validation: Validation | None) -> None:
        """Give the likelihood the spread of the finished network's errors on new rows."""
        likelihood = self._likelihood
        if likelihood._log_spread() is None:
            return
        if self._stops_early and validation is not None:
            pairs = validation.first_rows(_MOST_HELD_OUT)
            scorer = Scorer([(self._model, pairs)], likelihood, self._replicas)
            spread, rows = scorer.score(with_spread=True).log_spread, scorer.rows
        elif self._spread.held_out is not None:
            follows = self._spread.trained_on is not None
            trained_on = self._trained_on.score(with_spread=True).log_spread if follows else None
            spread, rows = self._spread.at_end(trained_on), self._held_out.rows
        else:
            return
        assert spread is not None
        likelihood._set_log_spread(spread + likelihood._log_margin(rows))

    def state_dict(self) -> dict[str, object]:
        return {
            "steps": self.steps,
            "held_out_steps": self.held_out_steps,
            "has_stand_ins": bool(self.stand_ins),
            "search": self._search.state_dict() if self._has_search else None,
            "fallback": self.fallback.state_dict(),
            "probe": asdict(self._probe),
            "spread": asdict(self._spread),
        }

    def load_state_dict(self, state_dict: Mapping[str, Json]) -> None:
        """Resume from a stored state. The sticks are left as they are until `start`."""
        self.steps, self.held_out_steps = state_dict["steps"], state_dict["held_out_steps"]
        self._has_search = state_dict["search"] is not None
        self._search.load_state_dict(state_dict["search"] or self._search.ended_state())
        self.fallback.load_state_dict(state_dict["fallback"])
        self._probe = DropoutProbe(**state_dict["probe"])
        self._spread = SpreadEstimate(**state_dict["spread"])
