"""Starts the sticks where held-out rows want them. See docs/how-it-works/depth.md."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastsb import _checks, _compat
from fastsb.functional import at_least_float32
from fastsb.nn._adaptive import AdaptiveStack
from fastsb.nn._annealing import Annealing
from fastsb.nn._depth_choice import choose_depth
from fastsb.nn._draws import inference
from fastsb.nn._residual import ResidualLayers
from fastsb.nn._stick_breaking import Sticks
from fastsb.nn._user_models import unsharded
from fastsb.nn._variational import find_variational

# The prefixes are scored at the end of each eighth of the search but the first. Until the fifth,
# deeper ones can join; from then on, each keeps its best score.
_SCORINGS, _LAST_TO_DEEPEN = 8, 5


class SearchPlan(NamedTuple):
    share: float = 0.4  # of the steps
    strictness: float = 1.0  # of `choose_depth`
    drops_from: int = _SCORINGS  # the scoring from which prefixes well behind are no longer drawn


_WORST_LOSS = 1e15  # stands for one that is not finite
_LEAST_COST = 50  # times the prior's α: it keeps a stick closed, however few the units or rows


@dataclass
class _Search:
    """Of one stack. `losses` (1 + deepest, rows) has each prefix at its best scoring."""

    deepest: int
    depth: int
    shallowest: int = 0  # that is still drawn
    losses: Tensor | None = None

    def observe(self, losses: Tensor, strictness: float) -> None:
        if self.losses is not None and self.losses.shape == losses.shape:
            better = losses.mean(1, keepdim=True) <= self.losses.mean(1, keepdim=True)
            losses = torch.where(better, losses, self.losses)
        self.losses, self.depth = losses, choose_depth(losses, strictness)

    def move(self, scorings: int, plan: SearchPlan, max_depth: int) -> None:
        """The range grows only while its deepest wins, so the cost does not follow `max_depth`."""
        if scorings <= _LAST_TO_DEEPEN and self.depth == self.deepest:
            self.deepest = min(self.deepest * 3 // 2, max_depth)
        if scorings >= plan.drops_from:
            self.shallowest = max(self.depth - 1, 0)

    def stored(self) -> dict[str, Any]:
        return {**vars(self), "losses": [] if self.losses is None else self.losses.tolist()}

    @staticmethod
    def restored(stored: dict[str, Any], max_depth: int) -> "_Search":
        deepest = _checks.integer("deepest", stored["deepest"], 1, max_depth)
        losses = torch.tensor(stored["losses"], dtype=torch.float64, device="cpu")
        depth = _checks.integer("depth", stored["depth"], 0, deepest)
        shallowest = _checks.integer("shallowest", stored["shallowest"], 0, deepest)
        return _Search(deepest, depth, shallowest, losses if len(losses) else None)


def _first_state(stack: AdaptiveStack) -> "_Search | int":
    deepest = min(stack._first_deepest, stack.max_depth)
    return (
        unsharded(stack.sticks).depth() if stack.sticks.is_trained() else _Search(deepest, deepest)
    )


def _later_norms(stack: nn.Module, model: nn.Module) -> list[nn.Module]:
    """Their running statistics mix all the stack's prefixes, and so suit none of them."""
    modules, own = [*model.modules()], {*stack.modules()}
    later = (m for m in modules[modules.index(stack) :] if m not in own and m.training)
    return [m for m in later if isinstance(m, (_compat.NormBase, ResidualLayers))]


@contextmanager
def _batch_statistics(norms: list[nn.Module]) -> Iterator[None]:
    """For layers in eval(). Their running statistics are left as they were."""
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


def learning_sticks(model: nn.Module) -> list[Sticks]:
    """Those that are not frozen."""
    found = find_variational(model, Sticks)
    return [sticks for sticks in found if sticks.log_a.requires_grad and sticks.log_b.requires_grad]


class DepthScheduler:
    """Makes the depth follow the data in a loop of one's own, as `fit` does by default.

    For the first 40% of the steps every draw is a random prefix of the layers. The sticks are then
    opened to the depth that held-out rows support, and learn from there, while `fastsb.kl_loss`
    also charges for any further layer. Sticks that are already trained get only that charge.

    It also gives SB-LWTA layers the KL weight, warm-up and temperatures of `fit`, and tells a
    converted model how far the run has come.

    Args:
        model: Any module with adaptive stacks or SB-LWTA layers, or one from `fastsb.convert`.
        validation_loss: Returns the model's loss on each of some held-out rows, as a loss function
            does with `reduction="none"`. It is called about 35 times, in eval() and without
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

    _plan = SearchPlan()

    def __init__(
        self,
        model: nn.Module,
        validation_loss: Callable[[], Tensor] | None = None,
        *,
        total_steps: int,
        dataset_size: int,
        distributed: bool | None = None,
        kl_weight: float = 0.2,
        kl_warmup: float = 0.3,
        temperature: tuple[float, float] | None = (1.0, 0.5),
    ) -> None:
        _checks.module("model", model)
        learning = learning_sticks(model)
        stacks = find_variational(model, AdaptiveStack)
        self._stacks = [*{s.sticks: s for s in stacks if s.sticks in learning}.values()]
        if (self._stacks or validation_loss is not None) and not callable(validation_loss):
            raise TypeError(
                f"validation_loss must be a function, got {type(validation_loss).__name__}; pass "
                "lambda: loss(model(x_val), y_val, reduction='none')"
            )
        total_steps = _checks.integer("total_steps", total_steps, 1, 2**63 - 1)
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
        if not (self._stacks or self._annealing.layers or self._annealing.scheduled):
            raise ValueError(
                f"model must hold gates, or an adaptive stack whose sticks are not frozen, got "
                f"{type(model).__name__} with none; it needs no DepthScheduler"
            )
        self._model, self._total_steps = model, total_steps
        self._validation_loss: Any = validation_loss
        self._set_gates(0)
        self._steps, self._search_steps = 0, math.ceil(self._plan.share * total_steps)
        # For each stack, the search that is going on, or else the layers that need pay nothing.
        self._states = [_first_state(stack) for stack in self._stacks]
        self._set_sticks()

    @property
    def searching(self) -> bool:
        """Whether the draws are still prefixes. Until then, do not stop early or keep the model."""
        return bool(self._searches)

    def step(self) -> None:
        """Call it after each step of the optimiser."""
        self._set_gates(self._all_steps + 1)
        if not self._searches:
            return
        self._steps += 1
        before, done = (_SCORINGS * s // self._search_steps for s in (self._steps - 1, self._steps))
        if done > max(before, 1):
            self._score(self._searches, forget=done <= _LAST_TO_DEEPEN)
            if done == _SCORINGS:
                return self._end_search()
            for stack, search in self._searches.items():
                search.move(done, self._plan, stack.max_depth)
        self._draw_prefixes()  # whatever the optimiser made of the sticks

    def _next_scoring(self) -> int:
        """Return the number of steps after which `step` will next score the prefixes."""
        scoring = max(_SCORINGS * self._steps // self._search_steps, 1) + 1
        return -(-scoring * self._search_steps // _SCORINGS)

    def state_dict(self) -> dict[str, Any]:
        """Numbers in lists and dicts, to keep beside the optimiser's state."""
        stacks = [s.stored() if isinstance(s, _Search) else s for s in self._states]
        steps = {"steps": self._steps, "search_steps": self._search_steps}
        return steps | {"all_steps": self._all_steps, "stacks": stacks}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Goes on from there. The model's own state may be loaded before or after."""
        try:
            steps = _checks.integer("steps", state_dict["steps"], 0)
            all_steps = _checks.integer("all_steps", state_dict["all_steps"], 0)
            last = _checks.integer("search_steps", state_dict["search_steps"], max(steps, 1))
            states = [
                _Search.restored(state, stack.max_depth)
                if isinstance(state, dict)
                else _checks.integer("a depth", state, 0, stack.max_depth)
                for state, stack in zip(state_dict["stacks"], self._stacks, strict=True)
            ]
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"state_dict must be that of a DepthScheduler of the same model, got {error!r}"
            ) from None
        self._steps, self._search_steps, self._states = steps, last, states
        self._set_sticks()
        self._set_gates(all_steps)

    def _set_gates(self, steps: int) -> None:
        self._all_steps = steps
        self._annealing.set(progress := min(steps / self._total_steps, 1.0))
        # The loop's own call of `kl_loss` knows nothing of the weight, so the layers apply it.
        for layer in self._annealing.layers:
            layer._scale_kl(self._annealing.kl_weight(progress))

    def _set_sticks(self) -> None:
        each = [*zip(self._stacks, self._states, strict=True)]
        self._searches = {stack: state for stack, state in each if isinstance(state, _Search)}
        for stack, state in each:
            sticks = stack.sticks
            if isinstance(state, _Search):
                sticks.set_objective(kl_scale=0.0)
            else:
                # The BIC's charge for a parameter, which Theorem 1 of K C et al. makes for a unit.
                cost = sticks.width * 0.5 * math.log(self._rows / (2 * math.pi))
                cost = max(cost, _LEAST_COST * sticks.prior[0])
                sticks.set_objective(layer_cost=cost, free_layers=state)
        self._draw_prefixes()

    def _end_search(self) -> None:
        searches = self._searches
        self._states = [s.depth if isinstance(s, _Search) else s for s in self._states]
        self._set_sticks()
        for stack, search in searches.items():
            stack.sticks.open(search.depth)

    def _score(self, searches: dict[AdaptiveStack, _Search], *, forget: bool) -> None:
        """One stack at a time, with the others at their best depths so far."""
        for stack, search in searches.items():
            stack.sticks.draw_prefixes(search.depth, search.depth)
        for stack, search in searches.items():
            search.losses = None if forget else search.losses
            search.observe(self._held_out_losses(stack, search.deepest), self._plan.strictness)
            stack.sticks.draw_prefixes(search.depth, search.depth)

    def _draw_prefixes(self) -> None:
        for stack, search in self._searches.items():
            stack.sticks.draw_prefixes(search.shallowest, search.deepest)

    @contextmanager
    def _scoring(self, stack: AdaptiveStack) -> Iterator[None]:
        norms = _later_norms(stack, self._model)
        with inference(self._model, None), _batch_statistics(norms):
            yield

    def _held_out_losses(self, stack: AdaptiveStack, deepest: int) -> Tensor:
        """(1 + deepest, rows), the same in every process."""
        with self._scoring(stack):
            losses = self._pooled(self._prefix_losses(stack.sticks, deepest).cpu().double())
        if not losses.isfinite().all(1).any():
            raise FloatingPointError(
                f"the held-out loss is not finite at any depth, after {self._steps} steps; "
                "standardise the inputs and targets, or lower lr"
            )
        return losses.nan_to_num(_WORST_LOSS, _WORST_LOSS, _WORST_LOSS)

    def _prefix_losses(self, sticks: Sticks, deepest: int) -> Tensor:
        each = []
        for depth in range(deepest + 1):
            sticks.draw_prefixes(depth, depth)
            losses = self._validation_loss()
            _checks.floating("the result of validation_loss", losses)
            if losses.dim() == 0 or len(losses) < 2:
                raise ValueError(
                    "validation_loss must return a loss for each of two or more rows, got shape "
                    f"{tuple(losses.shape)}; pass reduction='none' to the loss function"
                )
            each.append(at_least_float32(losses).reshape(len(losses), -1).mean(1))
        return torch.stack(each)

    def _pooled(self, losses: Tensor) -> Tensor:
        if not self._distributed:
            return losses
        parts = [losses] * dist.get_world_size()
        dist.all_gather_object(parts, losses)
        return torch.cat(parts, 1)
