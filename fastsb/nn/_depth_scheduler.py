"""Starts the sticks where held-out rows want them. See docs/how-it-works/depth.md."""

import math
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastsb import _checks
from fastsb._types import Json, JsonObject
from fastsb.functional import at_least_float32
from fastsb.nn._annealing import Annealing
from fastsb.nn._gated import KL_WARMUP, KL_WEIGHT
from fastsb.nn._prefix_search import PrefixSearch, SearchRule, StackSearch
from fastsb.nn._stick_breaking import Sticks

_SEARCH_SHARE = 0.4  # The search takes this share of the steps.
# A layer costs at least this multiple of the prior's α, which keeps a stick closed however few the
# units or rows are.
_LEAST_COST = 50
# A loop may end long before its first regular scoring. So the prefixes are also scored after this
# many steps, and whenever that number has doubled.
_FIRST_EARLY_SCORING = 32


class DepthScheduler:
    """Makes the depth follow the data in a loop of one's own, as `fit` does by default.

    For the first 40% of the steps every draw is a random prefix of the layers. The sticks are then
    opened to the depth that held-out rows support, and learn from there, while `fastsb.kl_loss`
    also charges for any further layer. Sticks that are already trained get only that charge.
    If the loop ends during the search, eval() and the state_dict have the best prefix so far.

    It also gives SB-LWTA layers the KL weight, warm-up and temperatures of `fit`, and tells a
    converted model how far the run has come.

    Args:
        model: Any module with adaptive stacks or SB-LWTA layers, or one from `fastsb.convert`.
        validation_loss: Returns the model's loss on each of some held-out rows, as a loss function
            does with `reduction="none"`. It is called about 50 times, in eval() and without
            gradients, and must not switch the mode itself. Only adaptive stacks need it.
        total_steps: The number of optimiser steps in the run.
        dataset_size: The number of training rows, as for `kl_loss`.
        distributed: Pool the held-out rows of a process group; by default, if there is one.
        kl_weight: Multiplies the SB-LWTA layers' KL terms. They prune more as it grows.
        kl_warmup: The share of the run over which that weight rises linearly from zero.
        temperature: Their first and last temperature. None leaves each layer its own.

    Examples:
        >>> x, x_val = torch.randn(2, 200, 1)
        >>> net = fastsb.models.MLP(1, width=16)
        >>> optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)
        >>> depth = fastsb.DepthScheduler(
        ...     net, lambda: (net(x_val) - x_val.sin()) ** 2, total_steps=100, dataset_size=200
        ... )
        >>> for _ in range(100):
        ...     optimizer.zero_grad()
        ...     ((net(x) - x.sin()).square().mean() + fastsb.kl_loss(net, 200)).backward()
        ...     optimizer.step()
        ...     depth.step()
        >>> depth.searching
        False
    """

    def __init__(
        self,
        model: nn.Module,
        validation_loss: Callable[[], Tensor] | None = None,
        *,
        total_steps: int,
        dataset_size: int,
        distributed: bool | None = None,
        kl_weight: float = KL_WEIGHT,
        kl_warmup: float = KL_WARMUP,
        temperature: tuple[float, float] | None = (1.0, 0.5),
    ) -> None:
        _checks.module("model", model)
        total_steps = _checks.integer("total_steps", total_steps, 1, 2**63 - 1)
        length = math.ceil(_SEARCH_SHARE * total_steps)
        self._search = PrefixSearch(model, self._prefix_losses, length, SearchRule())
        if (self._search.stacks or validation_loss is not None) and not callable(validation_loss):
            raise TypeError(
                f"validation_loss must be a function, got {type(validation_loss).__name__}; pass "
                "lambda: loss(model(x_val), y_val, reduction='none')"
            )
        self._rows = _checks.integer("dataset_size", dataset_size, 1, 2**63 - 1)
        if distributed is None:
            distributed = dist.is_available() and dist.is_initialized()
        self._distributed = _checks.boolean("distributed", distributed)
        self._annealing = Annealing(
            model,
            rows=self._rows,
            kl_weight=kl_weight,
            kl_warmup=kl_warmup,
            temperature=temperature,
        )
        if not (self._search.stacks or self._annealing.layers or self._annealing.scheduled):
            raise ValueError(
                "model must hold gates, or an adaptive stack whose sticks are not frozen, of your "
                f"own class or with a prior each, got {type(model).__name__} with none; it needs "
                "no DepthScheduler"
            )
        self._total_steps, self._validation_loss = total_steps, validation_loss
        self._set_gates(0)
        self._set_objectives()
        self._search.set_sticks()

    @property
    def searching(self) -> bool:
        """Return whether the draws in training are still prefixes."""
        return bool(self._search.searches)

    def step(self) -> None:
        """Advance the schedule. Call this after each step of the optimiser."""
        self._set_gates(self._all_steps + 1)
        if not self.searching:
            return
        search = self._search
        for stack, ended in search.advance(1).items():
            stack.sticks.open(ended.depth)
        is_doubled = search.steps >= _FIRST_EARLY_SCORING and search.steps.bit_count() == 1
        if not self.searching:
            self._set_objectives()
        elif is_doubled and 4 * search.steps < search.length:
            search.score(forget=True)

    def state_dict(self) -> JsonObject:
        """Return the scheduler's state as numbers in lists and dicts.

        Store it beside the optimiser's.
        """
        return self._search.state_dict() | {"all_steps": self._all_steps}

    def load_state_dict(self, state_dict: Mapping[str, Json]) -> None:
        """Resume from a stored state. The model's own state may be loaded before or after."""
        try:
            all_steps = _checks.integer("all_steps", state_dict["all_steps"], 0)
            self._search.load_state_dict(state_dict)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"state_dict must be that of a DepthScheduler of the same model, got {error!r}"
            ) from None
        for stack in self._search.stacks:
            stack.sticks.stop_prefixes()
        self._search.set_sticks()
        self._set_objectives()
        self._set_gates(all_steps)

    def _set_gates(self, steps: int) -> None:
        self._all_steps = steps
        self._annealing.set(progress := min(steps / self._total_steps, 1.0))
        # The loop's own call of `kl_loss` knows nothing of the weight, so the layers apply it.
        for layer in self._annealing.layers:
            layer._scale_kl(self._annealing.kl_weight(progress))

    def _set_objectives(self) -> None:
        for stack, state in zip(self._search.stacks, self._search.states, strict=True):
            sticks = stack.sticks
            if isinstance(state, StackSearch):
                sticks.set_objective(kl_scale=0.0)
            else:
                # This is the BIC's penalty for a parameter, which Theorem 1 of K C et al. charges
                # for each unit.
                cost = sticks.width * 0.5 * math.log(self._rows / (2 * math.pi))
                cost = max(cost, _LEAST_COST * sticks._priors_by_stick()[0][0])
                sticks.set_objective(layer_cost=cost, free_layers=state)

    def _row_losses(self) -> Tensor:
        assert self._validation_loss is not None
        losses = self._validation_loss()
        _checks.floating("the result of validation_loss", losses)
        if losses.dim() == 0 or len(losses) < 2:
            raise ValueError(
                "validation_loss must return a loss for each of two or more rows, got shape "
                f"{tuple(losses.shape)}; pass reduction='none' to the loss function"
            )
        return at_least_float32(losses).reshape(len(losses), -1).mean(1)

    def _prefix_losses(self, sticks: Sticks, keep_rate: float, depths: range) -> Tensor:
        """Return the held-out losses of the prefixes, which are the same in every process."""
        by_depth = []
        for depth in depths:
            sticks.settle(depth, keep_rate)
            by_depth.append(self._row_losses())
        losses = torch.stack(by_depth).cpu()
        if not self._distributed:
            return losses
        parts = [losses] * dist.get_world_size()
        dist.all_gather_object(parts, losses)
        return torch.cat(parts, 1)
