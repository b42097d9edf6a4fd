"""A whole dense network or ensemble, and its negative ELBO, composed of the other operations."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastsb.kernels import arguments
from fastsb.kernels.arguments import Batch, Embedding, Network, Objective, StackOptions
from fastsb.kernels.reference._philox import uniforms
from fastsb.kernels.reference._stack import stack
from fastsb.kernels.reference._sticks import beta_kl, size_cost, structure


class Operations(NamedTuple):
    """The parts. Another backend's can take their places."""

    structure: Callable[..., Any] = structure
    stack: Callable[..., Any] = stack
    beta_kl: Callable[..., Any] = beta_kl


def _look_up(spec: Embedding, table: Tensor, x: Tensor, seed: Tensor | None) -> Tensor:
    """(G, B, C channels). Dropout is sample 0 of the Philox stream."""
    position = x.index_select(1, spec.columns)[:, :, None] * spec.stretch
    low = torch.minimum(position.long(), spec.last)
    beyond, low = position - low, low + spec.first
    shares = torch.stack([1 - beyond, beyond], 3) * spec.strength[..., None]
    if seed is not None:
        kept = uniforms(seed, 1, shares)[0] >= spec.dropout[..., None]
        shares = shares * kept / spec.divisor[..., None]
    knots = torch.stack([low, low + 1], 3).flatten(2)
    found = (table[knots] * shares.flatten(2)[..., None]).sum(2)
    return found.unflatten(2, (-1, spec.channels)).permute(2, 0, 1, 3).flatten(2)


def _input_layer(net: Network, x: Tensor, seed: Tensor | None) -> Tensor:
    """(G, B, M), before any norm. With a `seed` an embedding adds its noise."""
    own, spec, members = net.parameters, net.embedding, len(net.stats)
    weight, bias = own.input[:2]
    if spec is None:
        features, weight = x.expand(members, -1, -1), weight.reshape(members, -1, net.inputs).mT
    else:
        dense = x[:, : spec.dense]
        dense = dense if spec.whitener is None else dense @ spec.whitener
        if seed is not None and spec.jitter:
            normal = math.sqrt(2) * torch.erfinv(2 * uniforms(seed, 2, dense)[1] - 1)
            dense = dense + spec.jitter * normal
        features = dense.expand(members, -1, -1)
        if len(spec.columns) and own.table is not None:
            features = torch.cat([features, _look_up(spec, own.table, x, seed)], 2)
        if own.log_gain is not None and own.log_gain.numel():
            gains = own.log_gain.view(members, -1, 1).exp()
            repeated = gains[:, spec.dense :].expand(-1, -1, spec.channels).flatten(1)
            weight = weight * torch.cat([gains[:, : spec.dense], repeated[..., None]], 1)
    h = features @ weight
    return F.leaky_relu(h if bias is None else h + bias.view(members, 1, -1), net.slope)


def _member(
    net: Network, member: int, h: Tensor, masks: Tensor, training: bool, parts: Operations
) -> Tensor:
    """From the input layer's activations (B, M) to the outputs (S, B, outputs)."""
    own, stats, members = net.parameters, net.stats[member], len(net.stats)
    if net.input_stats is not None:
        h = F.batch_norm(h, *net.input_stats[:2], *own.input[2:], training)
        net.input_stats[2].add_(int(training))
    if net.mask_input:
        h, masks = h * torch.where(masks[:, :1] <= net.cutoff, 0, masks[:, :1]), masks[:, 1:]
    norm = stats is not None
    options = StackOptions(norm, norm and not training, net.cutoff, net.slope, saturated=True)
    h = parts.stack((h, masks, *own.stacks[member]), stats, options)
    weight = own.head_weight.view(members, -1, h.shape[-1])[member]
    return F.linear(h, weight, own.head_bias.view(members, -1)[member])


def network(net: Network, x: Tensor, masks: Tensor, parts: Operations) -> Tensor:
    """(G, S, B, outputs) under masks (G, S, K, M), with the running statistics."""
    each = enumerate(_input_layer(net, x, None).unbind())
    return torch.stack([_member(net, g, h, masks[g], False, parts) for g, h in each])


def residual_scale_nll(log_scales: Tensor, y: Tensor) -> Tensor:
    """Of a Student t with 4 degrees of freedom, summed over the last axis, less its constant."""
    return (log_scales + 2.5 * F.softplus(2 * ((y.abs() / 2 + 1e-4).log() - log_scales))).sum(-1)


def _row_losses(net: Network, likelihood: str, draws: Tensor, y: Tensor) -> Tensor:
    """(S, B) negative log-likelihoods."""
    if likelihood == "categorical":
        return F.cross_entropy(draws.mT, y.expand(len(draws), -1), reduction="none")
    if likelihood == "residual_scale":
        return residual_scale_nll(draws, y)
    log_scale: Any = net.parameters.log_scale
    squares = ((draws - y) * (-log_scale).exp()).square()
    return (0.5 * squares + log_scale + 0.5 * math.log(2 * math.pi)).sum(2)


def network_loss(
    net: Network, objective: Objective, batch: Batch, parts: Operations
) -> tuple[Tensor, Tensor]:
    """The negative log-likelihood, summed over the members, and the weighted KL."""
    own, members, samples = net.parameters, len(net.stats), objective.samples
    h = _input_layer(net, batch.x, batch.seed ^ 1)
    sticks: Any = {"a": own.log_a, "b": own.log_b, "logs": True}
    masks, _ = parts.structure(
        arguments.Structure(
            **sticks,
            seed=batch.seed,
            width=h.shape[2],
            samples=members * samples,
            temperature=net.temperature,
            hard=False,
        )
    )
    nll = h.new_zeros(())
    for g, own_masks in enumerate(masks.split(samples)):
        rows: Any = slice(None) if batch.weights is None else batch.weights[:, g] != 0
        draws = _member(net, g, h[g][rows], own_masks, True, parts)
        losses = _row_losses(net, objective.likelihood, draws, batch.y[rows]).mean(0)
        nll = nll + (losses if batch.weights is None else losses * batch.weights[rows, g]).sum()
    alpha, beta = net.prior
    weight = batch.kl_weight * net.sticks_objective.kl_scale
    kl = parts.beta_kl(arguments.BetaKL(**sticks, alpha=alpha, beta=beta, weight=weight))[0]
    if net.sticks_objective.layer_cost:
        kl = kl + batch.kl_weight * size_cost(own.log_a, own.log_b, net.sticks_objective)
    return nll / len(batch.x), kl
