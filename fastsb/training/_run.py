"""The state of a training run: what a step changes, and what a checkpoint keeps."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field

from torch import Tensor, nn

from fastsb._checks import InvalidSticksError
from fastsb.nn import Annealing, Inputs, count_rows
from fastsb.training._batch_norm import small_batch_limit
from fastsb.training._cuda_graphs import CudaGraphStep, runs_no_user_code
from fastsb.training._depth_search import DepthSearch
from fastsb.training._fusing import fused_or_general_step
from fastsb.training._likelihood import Likelihood
from fastsb.training._optimizer import LayerwiseOptimizer
from fastsb.training._replicas import Replicas
from fastsb.training._row_hashes import Pair
from fastsb.training._seeding import Generators
from fastsb.training._settings import Settings
from fastsb.training._steps import (
    Block,
    GeneralStep,
    Losses,
    Scalar,
    SmallBatchStep,
    Step,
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
        depth_search: DepthSearch | None = None,
        typical_rows: float | None = None,
        fixed_norms: Sequence[nn.Module] = (),
        only_tensors: bool = True,
    ) -> None:
        """Args:
        typical_rows: The usual size of the batches, if they may differ from the batch size.
        fixed_norms: The batch norms that the caller holds to their running statistics.
        only_tensors: Whether x and y are one tensor each.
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
        self._optimizer = LayerwiseOptimizer(
            self.modules, settings.optimizer, settings.weight_decay, settings.momentum
        )
        self.generators = Generators(self.modules, next(model.parameters()).device, seed)
        self.reset_best_weights()
        self._wants_cuda_graph, self.depth_search = cuda_graph, depth_search
        self._has_step = False
        if cuda_graph is not None and not isinstance(cuda_graph, bool):
            raise TypeError(f"cuda_graph must be True, False or None, got {cuda_graph!r}")
        if cuda_graph and not self._can_capture():
            raise ValueError(
                "cuda_graph=True needs one process, the Triton backend, contiguous float32 "
                "parameters on one GPU, one tensor each for x and y, and a model that is not from "
                "fastsb.convert; leave it at None to capture only where that is possible"
            )

    def _can_capture(self) -> bool:
        optimizer = self._optimizer
        able = optimizer.on_device and optimizer.parameters[0].is_cuda and self.replicas.size == 1
        return able and self._only_tensors and not self.annealing.scheduled

    def choose_step(self, example: Pair) -> None:
        """Call it once the modules are in their training modes, and when the objective changes."""
        parts = StepParts(
            self.model,
            self.likelihood,
            self.settings.num_samples,
            self._optimizer,
            self.generators,
            self.annealing,
            self.replicas,
            example,
            self._typical_rows,
            self.fixed_norms,
            held=self.depth_search.held_parameters() if self.depth_search else [],
        )
        step, wanted = fused_or_general_step(parts), self._wants_cuda_graph
        if isinstance(step, GeneralStep) and (
            wanted or (wanted is None and self._can_capture() and runs_no_user_code(self.modules))
        ):
            kl_varies = bool(self.settings.kl_warmup)
            step = CudaGraphStep(parts, step, required=bool(wanted), kl_varies=kl_varies)
        self.usual_step, self._small_batch_step = step, SmallBatchStep(parts, "")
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

    def take(self, block: Block) -> Losses:
        """Take the block's steps. The caller records the losses, and calls `check_losses`."""
        try:
            return self.step_for(block.sizes).take(block)
        except InvalidSticksError as error:
            raise self._diverged("the sticks are no longer positive and finite") from error

    def check_losses(self, losses: Losses) -> None:
        """A loss on a GPU is left alone, for `record` to check at the end of the epoch."""
        if isinstance(loss := losses.totals[-1], float) and not math.isfinite(loss):
            raise self._diverged(f"the loss is {loss}, with a KL term of {float(losses.last_kl):g}")

    def step(self, x: Inputs, y: Inputs, lr: float) -> Scalar:
        """Take one step outside `fit`, as a benchmark does, and return its loss.

        The schedules stay where `annealing.set` last put them.
        """
        if not self._has_step:
            self.choose_step((x, y))
        sizes, progress = [count_rows(x)], [self.annealing.progress]
        draws = [self.step_for(sizes).draw(sizes)]
        losses = self.take(
            Block(x, y, None, sizes, [lr], self.kl_weights(progress), progress, draws)
        )
        self.check_losses(losses)
        return losses.totals[0]

    @property
    def searching(self) -> bool:
        return self.depth_search is not None and self.depth_search.searching

    def learning_rates(self, progress: Sequence[float]) -> list[float]:
        """Return the rates of the next steps, before which these shares of the run are done."""
        schedule, search = self.settings.learning_rate, self.depth_search
        return search.learning_rates(schedule, progress) if search else [*map(schedule, progress)]

    def kl_weights(self, progress: Sequence[float]) -> list[float]:
        return [self.annealing.kl_weight(done) / self.rows for done in progress]

    def as_it_would_end(self) -> AbstractContextManager[None]:
        """To validate the model in, and to copy it if it is the best."""
        search = self.depth_search
        return search.as_if_ended() if search and search.searching else nullcontext()

    def mean_loss(self) -> float:
        """Return the loss of the present epoch so far, and raise if it has diverged."""
        if not math.isfinite(loss := float(self.progress.loss_sum) / self.progress.weight_sum):
            self.check_weights()
            raise self._diverged(f"the loss is {loss}")
        return loss

    def record(self, validation_loss: float | None) -> None:
        """Ends an epoch."""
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
        """A step with a finite loss can still leave weights that are not."""
        for name, value in self.modules.named_parameters():
            if not bool(value.isfinite().all()):
                raise self._diverged(f"{name} is no longer finite")

    def finish(self) -> None:
        self.history.route, self.history.reason = self.usual_step.route, self.usual_step.reason
        if self._best:
            self.modules.load_state_dict(self._best)
        if search := self.depth_search:
            search.keep_sticks() if self._best else search.fit_likelihood()
        self.annealing.finish()
        self.modules.eval()

    def tensors(self) -> dict[str, Tensor]:
        parts = {"": self.modules.state_dict(), "optimizer.": self._optimizer.tensors()}
        parts["best."] = self._best
        return {prefix + name: t for prefix, part in parts.items() for name, t in part.items()}

    def synchronise(self, data: str) -> None:
        """Checks that the processes run one job, and starts all from the state of the first."""
        tensors, replicas = self.tensors(), self.replicas
        replicas.check_same({**asdict(self.settings), "data": data, **shapes_and_dtypes(tensors)})
        shared = self.seed, self.history, self.progress
        self.seed, self.history, self.progress = replicas.all_gather(shared)[0]
        replicas.broadcast(tensors.values())
        if self.depth_search and replicas.size > 1:
            self.depth_search.load_state_dict(
                replicas.all_gather(self.depth_search.state_dict())[0]
            )
            replicas.broadcast(self.depth_search.early_weights().values())
