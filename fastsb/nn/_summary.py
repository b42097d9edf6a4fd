"""What a model has inferred about its size."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from fastsb import _checks
from fastsb._graph import keeps_method
from fastsb._warnings import warn
from fastsb.kernels import reference
from fastsb.nn._adaptive import AdaptiveStack
from fastsb.nn._gated import GatedLayer
from fastsb.nn._modes import evaluating
from fastsb.nn._old_data import OldStackSummary
from fastsb.nn._stick_breaking import MIN_KEEP_RATE, Sticks
from fastsb.nn._user_models import unsharded

_DRAWS, _LEAST_KL, _LEAST_MOVE = 2000, 1.0, 0.25
# Each draw of a user's sticks has a mask for every unit, so there are fewer of them.
_OWN_DRAWS = 256


@dataclass(frozen=True)
class StackSummary(OldStackSummary):
    """One adaptive stack.

    Attributes:
        name: Its path in the model.
        depth: The number of layers with E[π_k] ≥ 0.05, before any `max_keep_rate`.
        depth_posterior: For d = 0..K, the probability that exactly d layers have π_k ≥ 0.05.
        keep_rates: E[π_k] for each layer; the dropout rate is one minus this.
        live_parameters: The expected number of its parameters that one sampled network uses.
        parameters: The number that it stores.
        supported_depth: Of `depth`, the layers that the data support. The others have sticks that
            are no more open than the prior, within one nat of it, or close to their start.
        trained: False while the sticks are at their start, or a `DepthScheduler` is searching.
            The other fields then describe that state, and `supported_depth` is 0.
    """

    name: str
    depth: int
    depth_posterior: tuple[float, ...]
    keep_rates: tuple[float, ...]
    live_parameters: int
    parameters: int
    supported_depth: int = 0
    trained: bool = True

    def __str__(self) -> str:
        most = len(self.keep_rates)
        if not self.trained:
            return f"{self.name or 'stack'}: untrained, with room for {most} layers"
        rates = " ".join(f"{rate:.2f}" for rate in self.keep_rates[: self.depth + 1])
        likely = (f"{d}: {p:.0%}" for d, p in enumerate(self.depth_posterior) if p >= 0.01)
        lines = [
            f"{self.name or 'stack'}: depth {self.depth} of at most {most}",
            f"  layers           {self.supported_depth} supported by the data, "
            f"{self.depth - self.supported_depth} following the prior or the start",
            f"  keep rates       {rates}{' ...' if self.depth + 1 < most else ''}",
            f"  depth posterior  {', '.join(likely)}",
        ]
        if self.depth == most:
            lines.append("  every layer is in use: a larger max_depth may fit better")
        return "\n".join(lines)


@dataclass(frozen=True)
class GatedSummary:
    """One SB-LWTA layer.

    Attributes:
        name: Its path in the model.
        live_blocks: The blocks with a gate that is more likely open than closed.
        blocks: All its blocks.
        live_weights: The expected number of weights behind open gates.
        weights: All its weights.
    """

    name: str
    live_blocks: int
    blocks: int
    live_weights: int
    weights: int

    def __str__(self) -> str:
        dead = "" if self.live_blocks else "\n  no block is live: nothing gets past this layer"
        return (
            f"{self.name or 'layer'}: {self.live_blocks} of {self.blocks} blocks, "
            f"{self.live_weights:,} of {self.weights:,} weights{dead}"
        )


@dataclass(frozen=True)
class Summary:
    """What `fastsb.summary` returns; print it.

    Attributes:
        stacks: A `StackSummary` for each adaptive stack. Stacks that share their sticks, as those
            of an `Ensemble` do, have one together.
        gated: A `GatedSummary` for each SB-LWTA layer.
        live_parameters: The expected number that one sampled network uses, other layers included.
        parameters: The number stored. A weight of an SB-LWTA layer counts once, without its
            variance and its gate.
    """

    stacks: tuple[StackSummary, ...]
    live_parameters: int
    parameters: int
    gated: tuple[GatedSummary, ...] = ()

    @property
    def depth(self) -> int:
        """Return the sum of the stacks' depths."""
        return sum(stack.depth for stack in self.stacks)

    @property
    def supported_depth(self) -> int:
        """Return the sum of the depths that the data support."""
        return sum(stack.supported_depth for stack in self.stacks)

    def __str__(self) -> str:
        count = f"live parameters: {self.live_parameters:,} of {self.parameters:,}"
        return "\n".join([*map(str, self.stacks), *map(str, self.gated), count])


def _depth_posterior(a: Tensor, b: Tensor) -> tuple[float, ...]:
    """Estimate the depth's posterior from fixed draws.

    A stick is drawn only for the networks that reach it.
    """
    generator, keep_rates, reaching = np.random.default_rng(0), np.ones(_DRAWS), [_DRAWS]
    for concentrations in zip(a.tolist(), b.tolist(), strict=True):
        if not all(0 < value < math.inf for value in concentrations):
            raise _checks.InvalidSticksError(a, b)
        if len(keep_rates):
            keep_rates = keep_rates * generator.beta(*concentrations, len(keep_rates))
            keep_rates = keep_rates[keep_rates >= MIN_KEEP_RATE]
        reaching.append(len(keep_rates))
    return tuple((count - deeper) / _DRAWS for count, deeper in pairwise([*reaching, 0]))


@torch.no_grad()
def _depths_of_draws(sticks: Sticks) -> tuple[float, ...]:
    """Estimate the depth's posterior for sticks of the user's own, which need not be Beta."""
    with evaluating(sticks):
        masks = sticks.draw(_OWN_DRAWS, torch.Generator().manual_seed(0))
    is_open = masks.float().mean(2) >= MIN_KEEP_RATE * sticks.max_keep_rate
    depths = (is_open.cpu() * torch.arange(1, masks.shape[1] + 1, device="cpu")).amax(1)
    return tuple((depths.bincount(minlength=masks.shape[1] + 1) / _OWN_DRAWS).tolist())


def _supported_depth(sticks: Sticks) -> int:
    """Return the number of layers up to the last one, within the depth, whose stick the data have
    opened.
    """
    if not keeps_method(sticks, Sticks, "draw"):
        return sticks.depth()
    (a, b), (alpha, beta) = sticks.concentrations(), torch.tensor(sticks.prior, device="cpu")
    a, b = a.cpu(), b.cpu()
    kl = reference.kl_by_stick(a.log(), b.log(), sticks.prior)
    moved = sticks.distance_from_start() >= _LEAST_MOVE
    opened = (moved & (kl >= _LEAST_KL) & (a / b > alpha / beta))[: sticks.depth()]
    return max((k for k, is_open in enumerate(opened.tolist(), 1) if is_open), default=0)


def _summarise(name: str, stack: AdaptiveStack, sharing: list[AdaptiveStack]) -> StackSummary:
    """Summarise one stack.

    `sharing` holds all the stacks that have its sticks, as the members of an ensemble do.
    """
    sticks = unsharded(stack.sticks)
    rates = sticks.keep_rates().cpu()
    a, b = (value.cpu() for value in sticks.concentrations())
    is_beta = keeps_method(sticks, Sticks, "draw")
    depth_posterior = _depth_posterior(a, b) if is_beta else _depths_of_draws(sticks)
    trained = stack.sticks.is_trained()
    sizes = [*map(sum, zip(*(sharer._parameters_per_layer() for sharer in sharing), strict=True))]
    return StackSummary(
        name=name,
        depth=sticks.depth(),
        depth_posterior=depth_posterior,
        keep_rates=tuple(rates.tolist()),
        live_parameters=round(float(rates.double() @ torch.tensor(sizes, device="cpu").double())),
        parameters=sum(sizes),
        supported_depth=_supported_depth(sticks) if trained else 0,
        trained=trained,
    )


def _summarise_gated(name: str, layer: GatedLayer) -> GatedSummary:
    p = unsharded(layer).keep_probabilities().double().reshape(len(layer.log_a), -1)
    weights = layer.weight.numel()
    blocks, live = int((p > 0.5).any(1).sum()), round(weights * float(p.mean()))
    return GatedSummary(name, live_blocks=blocks, blocks=len(p), live_weights=live, weights=weights)


@torch.no_grad()
def warn_of_dead_layers(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, GatedLayer) and not _summarise_gated(name, layer).live_blocks:
            warn(
                f"{name or 'the layer'} has no live block: every gate is more likely closed than "
                "open. Lower kl_weight or raise kl_warmup. A batch norm after a gated layer undoes "
                "its gates, so that nothing keeps them open; use LWTAConv2d(norm=True) in its place"
            )


@torch.no_grad()
def summary(model: nn.Module) -> Summary:
    """What each adaptive stack and SB-LWTA layer has inferred about its size; print it.

    Args:
        model: Any module. Under FSDP2 every process must make the call.

    Examples:
        >>> fastsb.summary(fastsb.models.MLP(8)).stacks[0].trained
        False
    """
    _checks.module("model", model)
    sharing: dict[Sticks, list[tuple[str, AdaptiveStack]]] = {}
    for name, module in model.named_modules():
        if isinstance(module, AdaptiveStack):
            sharing.setdefault(module.sticks, []).append((name, module))
    stacks = tuple(_summarise(*named[0], [s for _, s in named]) for named in sharing.values())
    stored = sum(p.numel() for p in model.parameters())
    dropped = sum(stack.parameters - stack.live_parameters for stack in stacks)
    layers = {name: m for name, m in model.named_modules() if isinstance(m, GatedLayer)}
    gated = tuple(_summarise_gated(name, layer) for name, layer in layers.items())
    stored -= sum(
        p.numel() for m in layers.values() for p in m.lr_multipliers() if p is not m.weight
    )
    dropped += sum(layer.weights - layer.live_weights for layer in gated)
    return Summary(stacks, stored - dropped, stored, gated)
