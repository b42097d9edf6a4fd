"""The state of a training run: what a step changes, and what a checkpoint keeps."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, dataclass, field
from typing import cast

from torch import Tensor, nn

from fastsb._checks import InvalidSticksError
from fastsb._graph import UnsupportedError
from fastsb.nn import Annealing, Inputs, count_rows, members_of, searchable_sticks
from fastsb.training._batch_norm import small_batch_limit
from fastsb.training._course import Course
from fastsb.training._cross_fit import JoinedMembers
from fastsb.training._cuda_graphs import CudaGraphStep, runs_no_user_code
from fastsb.training._fusing import fused_or_general_step
from fastsb.training._likelihood import Likelihood
from fastsb.training._members import MembersInThreads, MembersInTurn, split_into_members
from fastsb.training._optimizer import LayerwiseOptimizer
from fastsb.training._replicas import Replicas
from fastsb.training._row_hashes import Pair
from fastsb.training._seeding import Generators
from fastsb.training._settings import Settings
from fastsb.training._stacked_members import StackedMembers, own_storage
from fastsb.training._steps import (
    Block,
    GeneralStep,
    Losses,
    Scalar,
    SmallBatchStep,
    Step,
    StepByStep,
    StepParts,
)


@dataclass
class History:
    """The losses of a fit, with one value for each epoch, and the way that it took its steps.

    Attributes:
        loss: The negative log-likelihood plus the KL term, per training row.
        validation_loss: The negative log predictive density per validation row, if there are any.
        winner_kl: The KL of the SB-LWTA layers' winners per row, if there are any; not in `loss`.
        route: "fused" if each step was one call of the CPU's kernels, "cuda_graph" if it was
            replayed from a graph, and "general" if it went through the modules and autograd.
        reason: Why the route was the general one, such as "model.head has a forward hook". It is
            empty for the others.

    Two histories are equal if their losses are.
    """

    loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    winner_kl: list[float] = field(default_factory=list)
    route: str = field(default="", compare=False)
    reason: str = field(default="", compare=False)


@dataclass
class EpochProgress:
    """How far the present epoch has come.

    Attributes:
        loss_sum: The sum of its steps' losses, each times its weight. On a GPU it stays there.
        winner_kl_sum: The sum of their winners' KL.
        generator_states: A resumed run goes on from these, once it has skipped the done steps.
    """

    steps: int = 0
    loss_sum: Scalar = 0.0
    weight_sum: int = 0
    winner_kl_sum: Scalar = 0.0
    generator_states: dict[str, object] = field(default_factory=dict)


def shapes_and_dtypes(tensors: dict[str, Tensor]) -> dict[str, str]:
    return {name: f"{tuple(t.shape)} {t.dtype}" for name, t in tensors.items()}


def is_temperature(name: str) -> bool:
    """Return whether a checkpoint's tensor is the temperature of a classifier's likelihood."""
    return re.fullmatch(r"(best\.)?likelihood\d*\.log_temperature", name) is not None


class Run:
    def __init__(
        self,
        model: nn.Module,
        likelihood: Likelihood,
        settings: Settings,
        *,
        rows: int,
        seed: int,
        replicas: Replicas | None = None,
        cuda_graph: bool | None = None,
        course: Course | None = None,
        typical_rows: float | None = None,
        fixed_norms: Sequence[nn.Module] = (),
        only_tensors: bool = True,
        cross_fit: bool = False,
        row_maps: Callable[[int, int], list[Tensor]] = lambda members, seed: [],
    ) -> None:
        """Set up a run, with its optimisers and generators.

        Args:
            typical_rows: The usual size of the batches, if they may differ from the batch size.
            fixed_norms: The batch norms that the caller holds to their running statistics.
            only_tensors: Whether x and y are one tensor each.
            cross_fit: Whether the batches are a `CrossFitSource`'s, which the members take as one.
            row_maps: See `Source.row_maps`.
        """
        self._typical_rows = typical_rows or min(settings.batch_size, rows)
        self._small_batch_limit = small_batch_limit(typical_rows or 0)
        self.fixed_norms, self._only_tensors = fixed_norms, only_tensors
        self.progress = EpochProgress()
        self.model, self.likelihood, self.rows = model, likelihood, rows
        self.settings, self.seed, self.history = settings, seed, History()
        self.replicas = replicas or Replicas()
        self.annealing = Annealing(
            model,
            rows=rows,
            kl_weight=settings.kl_weight,
            kl_warmup=settings.kl_warmup,
            temperature=settings.temperature,
            samples=settings.num_samples,
        )
        for layer in self.annealing.layers:
            layer._scale_kl(None)  # A `DepthScheduler` may have left its weight there.
        share = max((module.settles_at for module in self.annealing.scheduled), default=0.0)
        # This is the first epoch that ends with the final structure.
        self._settled_epoch = min(math.floor(share * settings.epochs), settings.epochs - 1)
        self.modules = nn.ModuleDict({"model": model, "likelihood": likelihood})
        trained = JoinedMembers(model) if cross_fit else model
        self._members = split_into_members(trained, likelihood, course.stand_ins if course else [])
        self._row_maps = row_maps
        rule = settings.optimizer, settings.weight_decay, settings.momentum
        held = [p for sticks in searchable_sticks(model) if course for p in sticks.parameters()]
        self._optimizers = [
            LayerwiseOptimizer(member.root, *rule, held, decay_all=settings.decay_all)
            for member in self._members
        ]
        self.generators = Generators(self.modules, next(model.parameters()).device, seed)
        self.reset_best_weights()
        self._wants_cuda_graph, self.course = cuda_graph, course
        self._has_step, self._is_stacked = False, cross_fit
        if cuda_graph is not None and not isinstance(cuda_graph, bool):
            raise TypeError(f"cuda_graph must be True, False or None, got {cuda_graph!r}")
        if cuda_graph and not self._can_capture():
            raise ValueError(
                "cuda_graph=True needs one process, the Triton backend, contiguous float32 "
                "parameters on one GPU, one tensor each for x and y, and a model that is not from "
                "fastsb.convert; leave it at None to capture only where that is possible"
            )

    def _can_capture(self) -> bool:
        optimizer = self._optimizers[0]
        able = optimizer.on_device and optimizer.parameters[0].is_cuda and self.replicas.size == 1
        return able and self._only_tensors and not self.annealing.scheduled

    def _captured(self, parts: StepParts, step: GeneralStep) -> StepByStep:
        wanted = self._wants_cuda_graph
        if wanted or (wanted is None and self._can_capture() and runs_no_user_code(self.modules)):
            kl_varies = bool(self.settings.kl_warmup)
            return CudaGraphStep(parts, step, required=bool(wanted), kl_varies=kl_varies)
        return step

    def _step_of(self, parts: StepParts) -> Step:
        step = fused_or_general_step(parts)
        return self._captured(parts, step) if isinstance(step, GeneralStep) else step

    def _step_of_members(
        self, member_parts: Sequence[StepParts], maps: list[Tensor], counted: int
    ) -> Step:
        if self.replicas.size == 1 and all(parts.optimizer.can_stack for parts in member_parts):
            in_turn = MembersInTurn(
                [GeneralStep(parts, "") for parts in member_parts], maps, counted
            )
            with suppress(UnsupportedError):
                step = StackedMembers(member_parts, maps, counted, self._captured, in_turn)
                self._is_stacked = True
                return step
        steps = [*map(self._step_of, member_parts)]
        in_threads = MembersInThreads.suits(steps, self._members[: len(member_parts)])
        return (MembersInThreads if in_threads else MembersInTurn)(steps, maps, counted)

    def close(self) -> None:
        if self._is_stacked:
            own_storage(self.modules)

    def choose_step(self, example: Pair) -> None:
        """Choose the route of the steps. Call this once the modules are in their training modes."""
        shared = self.generators, self.annealing, self.replicas, example, self._typical_rows
        counted = len(members_of(self.model))
        members = (
            self._members if self.course and self.course.holds_out else self._members[:counted]
        )
        member_parts = [
            StepParts(
                model, likelihood, self.settings.num_samples, optimizer, *shared, self.fixed_norms
            )
            for (model, likelihood, *_), optimizer in zip(members, self._optimizers, strict=False)
        ]
        small = [SmallBatchStep(parts, "") for parts in member_parts]
        if len(members) == 1:
            self.usual_step, self._small_batch_step = (
                self._step_of(member_parts[0]),
                cast(Step, small[0]),
            )
        else:
            maps = self._row_maps(len(members), self.seed)
            for number, member in enumerate(members[counted:], counted):
                maps[number] = cast(Tensor, member.row_map)[maps[number]]
            self.usual_step = self._step_of_members(member_parts, maps, counted)
            self._small_batch_step = MembersInTurn(small, maps, counted)
        self._has_step = True

    def keep_step_current(self, example: Pair) -> None:
        """Choose again if the user's code has changed something that the step has built in."""
        if not self.usual_step.is_current():
            self.choose_step(example)

    def step_for(self, sizes: Sequence[int]) -> Step:
        """Return the step object for batches of these sizes. A small batch comes by itself."""
        return self._small_batch_step if sizes[0] < self._small_batch_limit else self.usual_step

    def _copy_weights(self) -> dict[str, Tensor]:
        return {name: value.clone() for name, value in self.modules.state_dict().items()}

    def reset_best_weights(self) -> None:
        self._best = self._copy_weights() if self.settings.patience else {}

    def _diverged(self, cause: str) -> FloatingPointError:
        return FloatingPointError(
            f"training stopped in epoch {len(self.history.loss) + 1}: {cause}; "
            f"standardise x and y, or lower lr (now {self.settings.lr:g})"
        )

    def step(self, block: Block) -> Losses:
        """Take the block's steps. The caller records the losses, and calls `check_losses`."""
        try:
            return self.step_for(block.sizes).take(block)
        except InvalidSticksError as error:
            raise self._diverged("the sticks are no longer positive and finite") from error

    def check_losses(self, losses: Losses) -> None:
        """Raise an error if a loss is not finite.

        A loss on a GPU is left for `record` to check at the end of the epoch.
        """
        if isinstance(loss := losses.totals[-1], float) and not math.isfinite(loss):
            raise self._diverged(f"the loss is {loss}, with a KL term of {float(losses.last_kl):g}")

    def step_on(self, x: Inputs, y: Inputs, lr: float) -> Scalar:
        """Take one step outside `fit`, as a benchmark does, and return its loss.

        The schedules stay where `annealing.set` last put them.
        """
        if not self._has_step:
            self.choose_step((x, y))
        sizes, progress = [count_rows(x)], [self.annealing.progress]
        draws = [self.step_for(sizes).draw(sizes)]
        losses = self.step(
            Block(x, y, None, sizes, [lr], self.kl_weights(progress), progress, draws)
        )
        self.check_losses(losses)
        return losses.totals[0]

    def learning_rates(self, progress: Sequence[float]) -> list[float]:
        """Return the rates of the next steps, before which these shares of the run are done."""
        schedule, course = self.settings.learning_rate, self.course
        return course.learning_rates(schedule, progress) if course else [*map(schedule, progress)]

    def kl_weights(self, progress: Sequence[float]) -> list[float]:
        return [self.annealing.kl_weight(done) / self.rows for done in progress]

    def as_it_would_end(self) -> AbstractContextManager[None]:
        """Give the model, within the block, the depth that it would have if the run ended now.

        It is validated and copied in that state.
        """
        return self.course.as_if_ended() if self.course and self.course.searching else nullcontext()

    def mean_loss(self) -> float:
        """Return the loss of the present epoch so far, and raise if it has diverged."""
        if not math.isfinite(loss := float(self.progress.loss_sum) / self.progress.weight_sum):
            self.check_weights()
            raise self._diverged(f"the loss is {loss}")
        return loss

    def record(self, validation_loss: float | None) -> None:
        """Record the losses at the end of an epoch."""
        loss = self.mean_loss()
        if validation_loss is not None:
            if math.isnan(validation_loss):
                raise self._diverged("the validation loss is nan")
            if self._best and validation_loss < min(self._comparable_losses(), default=math.inf):
                self._best = self._copy_weights()
            self.history.validation_loss.append(validation_loss)
        self.history.loss.append(loss)
        if self.annealing.competing:
            self.history.winner_kl.append(float(self.progress.winner_kl_sum) / self.progress.steps)
        self.progress = EpochProgress()

    def _comparable_losses(self) -> list[float]:
        return self.history.validation_loss[self._settled_epoch :]

    @property
    def done(self) -> bool:
        losses, patience = self._comparable_losses(), self.settings.patience
        if patience and losses and len(losses) - 1 - losses.index(min(losses)) >= patience:
            return True
        return len(self.history.loss) >= self.settings.epochs

    def check_weights(self) -> None:
        """Raise an error if a weight is not finite, which can happen even after a step with a
        finite loss.
        """
        for name, value in self.modules.named_parameters():
            if not bool(value.isfinite().all()):
                raise self._diverged(f"{name} is no longer finite")

    def finish(self) -> None:
        self.history.route, self.history.reason = self.usual_step.route, self.usual_step.reason
        if self._best:
            self.modules.load_state_dict(self._best)
        self.annealing.finish()
        self.modules.eval()

    def tensors(self) -> dict[str, Tensor]:
        """Return the state that training changes, which a temperature is no part of."""
        state = self.modules.state_dict() | {f"best.{name}": t for name, t in self._best.items()}
        for member, optimizer in zip(self._members, self._optimizers, strict=True):
            state |= {f"optimizer.{name}": t for name, t in optimizer.tensors().items()}
            if member.likelihood is not self.likelihood:
                state |= member.root.state_dict()
        return {name: t for name, t in state.items() if not is_temperature(name)}

    def synchronise(self, data: str) -> None:
        """Check that the processes run one job, and start all from the state of the first."""
        tensors, replicas = self.tensors(), self.replicas
        replicas.check_same({**asdict(self.settings), "data": data, **shapes_and_dtypes(tensors)})
        shared = self.seed, self.history, self.progress
        self.seed, self.history, self.progress = replicas.all_gather(shared)[0]
        replicas.broadcast(tensors.values())
        if self.course and replicas.size > 1:
            self.course.load_state_dict(replicas.all_gather(self.course.state_dict())[0])
            replicas.broadcast(self.course.fallback.weights().values())
