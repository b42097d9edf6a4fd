"""What `fit` adds to a `DepthScheduler`: held-out rows, a learning rate for each stage, a stop
before noise is memorised, and the noise scale."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastsb._graph import UnsupportedError
from fastsb.nn import (
    DepthScheduler,
    SearchPlan,
    Sticks,
    count_rows,
    drawing_from,
    learning_sticks,
    rows_per_chunk,
    run_samples,
    standard_error,
    take_rows,
)
from fastsb.training._batch_norm import FEWEST_ROWS, batch_norms, running_statistics
from fastsb.training._data import count_batches
from fastsb.training._likelihood import Likelihood, TensorLikelihood
from fastsb.training._prefixes import FusedPrefixes
from fastsb.training._read_ahead import join_alike
from fastsb.training._replicas import Replicas
from fastsb.training._row_hashes import Pair
from fastsb.training._settings import DEFAULT_STEPS, Settings
from fastsb.training._sources import Source
from fastsb.training._threads import LayerSizes

_LEAST_STEPS = 50  # With fewer, a search would learn nothing.
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 4096
_VISITS_PER_HELD_OUT_ROW = 64  # keeps the scoring a small part of a short run
# An ensemble averages away what a spare layer overfits, and its scores are steadier.
_FOR_ENSEMBLES = SearchPlan(share=0.25, strictness=0.15, drops_from=3)
_TRIAL_ROWS = 32
_HALVINGS = 7  # of the search's length, to the first moment that it can go back to


def can_search(model: nn.Module, steps: int) -> bool:
    return steps >= _LEAST_STEPS and bool(learning_sticks(model))


class CrossFitLikelihood(Likelihood):
    """Of an ensemble that holds every row out from some member, so that `fit` holds out none."""

    @abstractmethod
    def prefix_losses(self, model: Any, x: Tensor, y: Tensor, deepest: int) -> Tensor:
        """(1 + deepest, rows): each row's held-out loss with that many layers on."""


@dataclass
class _Findings:
    """Attributes:
    early_step: The last moment at which the network without layers had clearly improved.
    early_losses: Its held-out losses then.
    lr_scale: Of the steps after the search.
    error: The mean held-out loss of the network that those start from; for each output, if the
        likelihood has a scale for each.
    """

    early_step: int = 0
    early_losses: list[float] = field(default_factory=list)
    lr_scale: float = 1.0
    error: float | list[float] | None = None


class DepthSearch(DepthScheduler):
    """Its held-out rows follow from the number of rows alone, so the seed does not move the depth
    through them."""

    def __init__(
        self,
        model: nn.Module,
        likelihood: Likelihood,
        source: Source,
        settings: Settings,
        *,
        rows: int,
        steps: int,
        replicas: Replicas,
    ) -> None:
        self._likelihood, self._replicas = likelihood, replicas
        self._layer_sizes = LayerSizes(model)
        # Each stack is scored with the norms after it in a mode of their own.
        self._fused: dict[Sticks, FusedPrefixes | None] = {}
        self._cross_fit, self._run_steps = isinstance(likelihood, CrossFitLikelihood), steps
        if self._cross_fit:
            self._plan = _FOR_ENSEMBLES
        # With patience the epochs are only a limit, which the search must not follow.
        self._stops_early = settings.patience is not None
        steps = min(steps, DEFAULT_STEPS) if self._stops_early else steps
        most = min(max(steps * settings.batch_size // _VISITS_PER_HELD_OUT_ROW, 64), _MOST_HELD_OUT)
        share = 1.0 if self._cross_fit else _HELD_OUT_SHARE
        self._held_out = source.hold_out(share, most)
        self._batch_norms = batch_norms(model)
        self._found, self._early_weights = _Findings(), dict[str, Tensor]()
        options: Any = {"total_steps": steps, "dataset_size": rows, "distributed": False}
        super().__init__(model, self._row_errors, **options)

    def _set_gates(self, steps: int) -> None:
        """`fit` does that by its own settings."""
        self._all_steps = steps

    @property
    def length(self) -> int:
        """The search takes so many of the run's first steps. It takes none of trained sticks."""
        return self._search_steps if self.searching else self._steps

    def learning_rates(
        self, schedule: Callable[[float], float], progress: Sequence[float]
    ) -> list[float]:
        """Return the rates of the next steps, before which these shares of the run are done.

        Each stage runs through the whole schedule, so the prefixes are compared at rest.
        With patience they share one: the rise of the loss at a restart would end the run.
        """
        scale, first = self._found.lr_scale, self._steps
        if self._stops_early:
            return [scale * schedule(done) for done in progress]
        if self.searching:
            return [schedule((first + i) / self._search_steps) for i in range(len(progress))]
        share = first / self._run_steps
        return [scale * schedule((done - share) / (1 - share)) for done in progress]

    def held_parameters(self) -> list[Tensor]:
        """Return the parameters that the search sets, whatever the optimiser makes of them."""
        return [parameter for stack in self._searches for parameter in stack.sticks.parameters()]

    @contextmanager
    def as_if_ended(self) -> Iterator[None]:
        """Opens the sticks as the held-out rows would have them now. The search does not change."""
        searches = {stack: replace(search) for stack, search in self._searches.items()}
        self._score(searches, forget=True)
        for stack, search in searches.items():
            stack.sticks.open(search.depth)
        yield
        self._draw_prefixes()

    def keep_sticks(self) -> None:
        """For a run that stops early, with weights that it copied in `as_if_ended`."""
        self._searches = {}

    def _moments_to_note(self) -> list[int]:
        """Return the numbers of steps after which the weights may be worth going back to."""
        halvings = range(_HALVINGS + 1) if self._may_go_back() else ()
        return [self._search_steps >> halving for halving in halvings]

    def steps_to_next_scoring(self) -> int:
        moments = (moment for moment in self._moments_to_note() if moment > self._steps)
        return min([self._next_scoring(), *moments]) - self._steps

    def advance(self, count: int) -> None:
        """Call it after `count` steps of the search, which are at most `steps_to_next_scoring`."""
        self._steps, self._all_steps = self._steps + count - 1, self._all_steps + count - 1
        if self._steps + 1 in self._moments_to_note():
            self._note_improvement(self._steps + 1)
        self.step()

    def early_weights(self) -> dict[str, Tensor]:
        """The copy to go back to, if there is one: read it to save, and copy into it to resume."""
        if not (self._found.early_losses and self.searching):
            self._early_weights = {}
        elif not self._early_weights:
            self._early_weights = {name: t.clone() for name, t in self._model.state_dict().items()}
        return self._early_weights

    def fit_likelihood(self) -> None:
        if self._found.error is not None:
            self._likelihood._fit_to_error(self._found.error)

    def close(self) -> None:
        """Leaves the paper's objective; and the sticks at their start, if the search was cut."""
        for stack in self._stacks:
            stack.sticks.set_objective()
        for stack in self._searches:
            stack.sticks.reset_parameters()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"found": asdict(self._found)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._found = _Findings(**state_dict["found"])

    def _may_go_back(self) -> bool:
        return not self._cross_fit and len(self._searches) == len(self._stacks)

    def _note_improvement(self, steps: int) -> None:
        for stack in self._stacks:
            stack.sticks.draw_prefixes(0, 0)
        losses, found = self._held_out_losses(self._stacks[0], 0)[0], self._found
        # A resumed run may hold out other rows, if no seed fixes the order of its loader.
        if len(found.early_losses) == len(losses):
            gains = losses.new_tensor(found.early_losses) - losses
            if gains.mean() <= standard_error(gains):
                return
        found.early_step, found.early_losses, self._early_weights = steps, losses.tolist(), {}
        self.early_weights()

    def _end_search(self) -> None:
        """If no layer helps, more steps of the same length would mostly learn the noise. The run
        goes back to where the held-out loss stopped falling, and takes shorter ones from there."""
        found, searches = self._found, self._searches.values()
        error = min(float(s.losses.mean(1).min()) for s in searches if s.losses is not None)
        goes_back = self._may_go_back() and not any(search.depth for search in searches)
        if goes_back:
            self._model.load_state_dict(self.early_weights())
            left = self._total_steps - self._steps
            found.lr_scale = min(2 * found.early_step / left, 1.0)
            error = min(error, math.fsum(found.early_losses) / len(found.early_losses))
        found.error = self._output_errors() if self._likelihood._has_scale_per_output() else error
        if goes_back:
            self.fit_likelihood()
        found.early_losses, self._early_weights = [], {}
        super()._end_search()

    def _errors(self) -> Tensor:
        likelihood, parts = self._likelihood, []
        fewest = FEWEST_ROWS if len(self._held_out) > 1 else 2
        with drawing_from(torch.Generator().manual_seed(0), in_eval=True):
            for x, y in self._held_out:
                chunks = count_batches(count_rows(x), rows_per_chunk(x, 1))
                # Slices need no row numbers, which a GPU would have to wait for.
                for numbers in np.array_split(np.arange(count_rows(x)), chunks):
                    rows = slice(int(numbers[0]), int(numbers[-1]) + 1)
                    with running_statistics(self._batch_norms if len(numbers) < fewest else ()):
                        draws = run_samples(self._model, take_rows(x, rows), 1, likelihood._select)
                    parts.append(likelihood._row_errors(draws, take_rows(y, rows)))
        return torch.cat(parts)

    def _evened(self, errors: Tensor) -> Tensor:
        """Outputs with scales of their own count alike, whatever their sizes."""
        if not self._likelihood._has_scale_per_output():
            return errors
        variances = torch.cat([y for _, y in self._held_out]).var(0)
        return errors / torch.where(variances > 0, variances, 1)

    def _row_errors(self) -> Tensor:
        return self._evened(self._errors())

    @functools.cached_property
    def _joined_rows(self) -> Pair | None:
        """Return the held-out rows as one pair of tensors, if they can be that."""
        (x, y), batches = next(join_alike(self._held_out))
        is_whole = len(batches) == len(self._held_out)
        return (x, y) if is_whole and isinstance(x, Tensor) and isinstance(y, Tensor) else None

    def _fused_prefixes(self, sticks: Sticks) -> FusedPrefixes | None:
        """Return None if the prefixes must go through the modules one by one."""
        if sticks not in self._fused:
            self._fused[sticks], likelihood = None, self._likelihood
            if isinstance(likelihood, TensorLikelihood) and self._joined_rows:
                with suppress(UnsupportedError):
                    trial = self._joined_rows[0][:_TRIAL_ROWS]
                    self._fused[sticks] = FusedPrefixes(self._model, likelihood._select, trial)
        fused = self._fused[sticks]
        return fused if fused and fused.is_current() else None

    def _fused_losses(self, outputs_of: Callable[[Tensor], Tensor], prefixes: int) -> Tensor:
        assert self._joined_rows is not None
        size, parts = rows_per_chunk(self._joined_rows[0], prefixes), []
        for x, y in zip(*(part.split(size) for part in self._joined_rows), strict=True):
            errors = [self._likelihood._row_errors(out, y) for out in outputs_of(x).split(1)]
            parts.append(torch.stack(errors))
        joined = self._evened(torch.cat(parts, 1))
        return joined.reshape(*joined.shape[:2], -1).mean(2)

    def _output_errors(self) -> list[float]:
        with self._scoring(self._stacks[0]):
            return self._pooled(self._errors().mean(0).cpu().double()).tolist()

    def _prefix_losses(self, sticks: Sticks, deepest: int) -> Tensor:
        with self._layer_sizes.threads_for(self._held_out[0][0]):
            if isinstance(self._likelihood, CrossFitLikelihood):
                return self._likelihood.prefix_losses(self._model, *self._held_out[0], deepest)
            if fused := self._fused_prefixes(sticks):
                return self._fused_losses(fused.of_stack(sticks, deepest), 1 + deepest)
            return super()._prefix_losses(sticks, deepest)

    def _pooled(self, losses: Tensor) -> Tensor:
        """The processes have the same rows, but running statistics of their own."""
        return self._replicas.all_gather(losses)[0]
