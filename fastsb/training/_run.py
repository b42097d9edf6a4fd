"""The state of a training run: what a step changes, and what a checkpoint keeps."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fastsb._checks import InvalidSticksError
from fastsb.kernels.cpu import Workspace
from fastsb.nn import find_variational, total_kl
from fastsb.training._cuda_graphs import CudaGraphRunner, runs_no_user_code
from fastsb.training._expectation import expected_nll
from fastsb.training._likelihoods import Likelihood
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
    ) -> None:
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
        self._best = self._copy_weights() if settings.patience else {}
        self.cuda_graph = self._plan_cuda_graph(cuda_graph)

    def _plan_cuda_graph(self, wanted: bool | None) -> CudaGraphRunner | None:
        if wanted is not None and not isinstance(wanted, bool):
            raise TypeError(f"cuda_graph must be True, False or None, got {wanted!r}")
        optimizer = self._optimizer
        able = optimizer.on_device and optimizer.parameters[0].is_cuda and self.replicas.size == 1
        if wanted and not able:
            raise ValueError(
                "cuda_graph=True needs one process, the Triton backend, and contiguous float32 "
                "parameters on one GPU; leave it at None to capture only where that is possible"
            )
        if wanted or (wanted is None and able and runs_no_user_code(self.modules)):
            return CudaGraphRunner(self._step, self.generators.for_layers, required=bool(wanted))
        return None

    def _copy_weights(self) -> dict[str, Tensor]:
        return {name: value.clone() for name, value in self.modules.state_dict().items()}

    def _diverged(self, cause: str) -> FloatingPointError:
        return FloatingPointError(
            f"training stopped in epoch {len(self.history.loss) + 1}: {cause}; "
            f"standardise x and y, or lower lr (now {self.settings.lr:g})"
        )

    def _backward_elbo(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Leaves the gradients, and returns the loss with its two terms."""
        torch.clear_autocast_cache()  # its copies are of the weights before the last step
        try:
            nll = expected_nll(self.model, self.likelihood, x, y, self.settings.num_samples)
            weight, scale = self.settings.kl_weight / self.rows, self.annealing.kl_scale
            if isinstance(scale, Tensor):
                kl = scale * total_kl(self._variational, weight)
            else:
                kl = total_kl(self._variational, scale * weight)
            loss = nll + kl if self._variational else nll
            loss.backward()
        except InvalidSticksError as error:
            raise self._diverged("the sticks are no longer positive and finite") from error
        parameters = self._optimizer.parameters
        return self.replicas.average(loss.detach(), len(x), parameters, self.model), nll, kl

    def _step(self, x: Tensor, y: Tensor, lr: float | Tensor) -> Any:
        with self._workspace, self.generators.passed_to_layers():
            loss, nll, kl = self._backward_elbo(x, y)
            self._optimizer.step(lr, loss)
        if self._optimizer.on_device or not loss.is_cpu:
            return loss.float()
        if not math.isfinite(value := loss.item()):
            raise self._diverged(
                f"the loss is {value} (negative log-likelihood {nll.item():g}, KL {kl.item():g})"
            )
        return value

    def step(self, x: Tensor, y: Tensor, lr: float) -> Any:
        """Returns the loss. On a GPU that is a tensor, which `record` checks at the epoch's end."""
        return (self.cuda_graph or self._step)(x, y, lr)

    def record(self, loss: float, validation_loss: float | None) -> None:
        """Ends an epoch."""
        if not math.isfinite(loss):
            self.check_weights()
            raise self._diverged(f"the loss is {loss}")
        if validation_loss is not None:
            if math.isnan(validation_loss):
                raise self._diverged("the validation loss is nan")
            losses = self.history.validation_loss
            if self._best and validation_loss < min(losses, default=math.inf):
                self._best = self._copy_weights()
            losses.append(validation_loss)
        self.history.loss.append(loss)
        self.history.winner_kl += self.annealing.take_winner_kl()

    @property
    def done(self) -> bool:
        losses, patience = self.history.validation_loss, self.settings.patience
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
        self.seed, self.history = replicas.all_gather((self.seed, self.history))[0]
        replicas.broadcast(tensors.values())
