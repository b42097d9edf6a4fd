"""The state of a training run: what a step changes, and what a checkpoint keeps."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fastsb._checks import InvalidSticksError
from fastsb.kernels.cpu import Workspace
from fastsb.nn import ScheduledModule, count_rows, find_variational, take_rows, total_kl
from fastsb.training._batch_norm import batch_norms, running_statistics, small_batch_limit
from fastsb.training._cuda_graphs import CudaGraphRunner, runs_no_user_code
from fastsb.training._depth_search import DepthSearch
from fastsb.training._expectation import expected_nll
from fastsb.training._fused_step import FusedStep, fuse
from fastsb.training._likelihood import Likelihood
from fastsb.training._optimizer import LayerwiseOptimizer
from fastsb.training._replicas import Replicas
from fastsb.training._seeding import Generators
from fastsb.training._settings import Annealing, Settings


@dataclass
class History:
    """One value for each epoch.

    Attributes:
        loss: The negative log-likelihood plus the KL term, per training row.
        validation_loss: The negative log predictive density per validation row, if there are any.
        winner_kl: The KL of the SB-LWTA layers' winners per row, if there are any; not in `loss`.
    """

    loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    winner_kl: list[float] = field(default_factory=list)


@dataclass
class EpochProgress:
    """How far the present epoch has come.

    Attributes:
        loss_sum: The sum of its steps' losses, each times its weight. On a GPU it stays there.
        generator_states: A resumed run goes on from these, once it has skipped the done steps.
    """

    steps: int = 0
    loss_sum: Tensor | float = 0.0
    weight_sum: int = 0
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
        self._variational = find_variational(model)
        self.annealing = Annealing(model, settings, rows)
        self.modules = nn.ModuleDict({"model": model, "likelihood": likelihood})
        self._optimizer = LayerwiseOptimizer(
            self.modules, settings.optimizer, settings.weight_decay, settings.momentum
        )
        self.generators = Generators(self.modules, next(model.parameters()).device, seed)
        self._workspace = Workspace()
        self.reset_best_weights()
        self._wants_cuda_graph, self.depth_search = cuda_graph, depth_search
        self.cuda_graph = self._plan_cuda_graph(cuda_graph)

    def _plan_cuda_graph(self, wanted: bool | None) -> CudaGraphRunner | None:
        if wanted is not None and not isinstance(wanted, bool):
            raise TypeError(f"cuda_graph must be True, False or None, got {wanted!r}")
        optimizer = self._optimizer
        able = optimizer.on_device and optimizer.parameters[0].is_cuda and self.replicas.size == 1
        able = able and self._only_tensors and not find_variational(self.model, ScheduledModule)
        if wanted and not able:
            raise ValueError(
                "cuda_graph=True needs one process, the Triton backend, contiguous float32 "
                "parameters on one GPU, one tensor each for x and y, and a model that is not from "
                "fastsb.convert; leave it at None to capture only where that is possible"
            )
        if wanted or (wanted is None and able and runs_no_user_code(self.modules)):
            parameters, generator = optimizer.parameters, self.generators.for_layers
            return CudaGraphRunner(self._step, parameters, generator, required=bool(wanted))
        return None

    def _copy_weights(self) -> dict[str, Tensor]:
        return {name: value.clone() for name, value in self.modules.state_dict().items()}

    def reset_best_weights(self) -> None:
        self._best = self._copy_weights() if self.settings.patience else {}

    def _diverged(self, cause: str) -> FloatingPointError:
        return FloatingPointError(
            f"training stopped in epoch {len(self.history.loss) + 1}: {cause}; "
            f"standardise x and y, or lower lr (now {self.settings.lr:g})"
        )

    @functools.cached_property
    def _fused(self) -> FusedStep | None:
        """Decided at the first step, when the modules are in their training modes."""
        if not self._only_tensors or self.fixed_norms:
            return None
        samples, fewest_rows = self.settings.num_samples, int(self._typical_rows)
        return fuse(self.model, self.likelihood, samples, fewest_rows=fewest_rows)

    @functools.cached_property
    def _fused_update(self) -> Callable[[float], None] | None:
        """The optimiser, reading the gradients where the fused step's kernel leaves them."""
        gradients = self._fused.gradients() if self._fused and self.replicas.size == 1 else None
        return self._optimizer.bind(gradients) if gradients else None

    def _kl_weight(self) -> Any:
        return self.annealing.kl_scale * self.settings.kl_weight / self.rows

    def _elbo(self, x: Tensor, y: Tensor, may_fuse: bool = True) -> tuple[Tensor, Tensor]:
        """The loss and its KL term."""
        weight = self._kl_weight()
        if may_fuse and self._fused:
            return self._fused.loss(self._fused.batch(x, y, self.generators.for_layers, weight))
        torch.clear_autocast_cache()  # its copies are of the weights before the last step
        nll = expected_nll(self.model, self.likelihood, x, y, self.settings.num_samples)
        if isinstance(weight, Tensor):
            kl = weight * total_kl(self._variational, 1.0)
        else:
            kl = total_kl(self._variational, weight)
        return nll + kl if self._variational else nll, kl

    def _check_loss(self, loss: float, kl: Any) -> float:
        if not math.isfinite(loss):
            raise self._diverged(f"the loss is {loss}, with a KL term of {float(kl):g}")
        return loss

    def _step(self, x: Tensor, y: Tensor, lr: float | Tensor, *, is_small: bool = False) -> Any:
        self._workspace.reserve_heap()
        with self._workspace, self.generators.passed_to_layers():
            loss, kl = self._elbo(x, y, may_fuse=not is_small)
            # A row of a small batch weighs no more than any other. `average` sees to that itself.
            rescaled = is_small and self.replicas.size == 1
            (loss * (count_rows(x) / self._typical_rows) if rescaled else loss).backward()
            loss = self.replicas.average(
                loss.detach(), count_rows(x), self._optimizer.parameters, self.model
            )
            self._optimizer.step(lr, loss)
        if self._optimizer.on_device or not loss.is_cpu:
            return loss.float()
        return self._check_loss(loss.item(), kl.detach())

    def _step_without_autograd(self, x: Tensor, y: Tensor, lr: float) -> float:
        fused: Any = self._fused
        update: Any = self._fused_update
        with self._workspace:
            nll, kl = fused.loss.kernel(
                fused.batch(x, y, self.generators.for_layers, self._kl_weight())
            )
        loss = self._check_loss(nll + kl, kl)
        update(lr)
        return loss

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        """A fused step wakes none of torch's threads, which collapse beside other work."""
        return (
            torch.from_numpy(x.numpy()[rows.numpy()]) if self._fused_update else take_rows(x, rows)
        )

    def step(self, x: Tensor, y: Tensor, lr: float) -> Any:
        """Returns the loss. On a GPU that is a tensor, which `record` checks at the epoch's end."""
        try:
            if count_rows(x) < self._small_batch_limit:
                with running_statistics(batch_norms(self.model)):
                    return self._step(x, y, lr, is_small=True)
            if self._fused_update:
                return self._step_without_autograd(x, y, lr)
            return (self.cuda_graph or self._step)(x, y, lr)
        except InvalidSticksError as error:
            raise self._diverged("the sticks are no longer positive and finite") from error

    @property
    def searching(self) -> bool:
        return self.depth_search is not None and self.depth_search.searching

    def step_depth_search(self) -> None:
        """Its end changes the objective, which a fused or a captured step has built in."""
        assert self.depth_search is not None
        self.depth_search.step()
        if not self.searching:
            for cached in ("_fused", "_fused_update"):
                vars(self).pop(cached, None)
            self.cuda_graph = self._plan_cuda_graph(self._wants_cuda_graph)

    def learning_rate(self, progress: float) -> float:
        schedule, search = self.settings.learning_rate, self.depth_search
        return search.learning_rate(schedule, progress) if search else schedule(progress)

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
        self.history.winner_kl += self.annealing.take_winner_kl(self.progress.steps)
        self.progress = EpochProgress()

    def _comparable_losses(self) -> list[float]:
        return self.history.validation_loss[self.annealing.settled_epoch :]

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
