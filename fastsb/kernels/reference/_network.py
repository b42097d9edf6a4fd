"""A whole dense network or ensemble, and its negative ELBO, composed of the other operations.

A value is (S, B, units), or (1, B, units) while the samples share it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastsb.kernels import network as ops
from fastsb.kernels.network import Batch, Network, Objective, Operation
from fastsb.kernels.reference._embedding import embed
from fastsb.kernels.reference._masks import Operations, draw_masks, masks_kl

_LEAST_SCALE = 1e-6  # This is the floor of the heteroscedastic likelihood's scale.
_FUNCTIONS: dict[str, Callable[[Tensor, float, float], Tensor]] = {
    "affine": lambda x, a, b: a * x + b,
    "leaky_relu": lambda x, a, _: F.leaky_relu(x, a),
    "clamp": F.hardtanh,
    "elu": lambda x, a, b: torch.where(x > 0, x, a * (b * x.clamp(max=0)).expm1()),
    "softplus": F.softplus,
    "gelu_tanh": lambda x, *_: F.gelu(x, approximate="tanh"),
    "log_sigmoid": lambda x, *_: F.logsigmoid(x),
    "clip": torch.clamp,
    "threshold": F.threshold,
    "hardshrink": lambda x, a, _: F.hardshrink(x, a),
    "log": lambda x, *_: x.log(),
    "sqrt": lambda x, *_: x.sqrt(),
    "reciprocal": lambda x, *_: x.reciprocal(),
    "exp": lambda x, *_: x.exp(),
}


class Member:
    """Runs one member of a network. `masks` and `factors` are taken in the operations' order."""

    def __init__(
        self,
        network: Network,
        number: int,
        parts: Operations,
        masks: Iterator[Tensor],
        factors: Iterator[Tensor],
    ) -> None:
        self._members, self._number, self._parts = network.members, number, parts
        self._masks, self._factors = masks, factors

    def run(self, operations: Sequence[Operation], x: Tensor) -> Tensor:
        """Run the operations on x.

        An embedding is shared by the members, so `x` is its output if the network has one.
        """
        values = [x]
        for op in operations:
            values.append(self._apply(op, [values[source] for source in ops.sources_of(op)]))
        return values[-1]

    def _own(self, tensor: Tensor) -> Tensor:
        return (
            tensor.view(self._members, -1)[self._number] if self._members > 1 else tensor.view(-1)
        )

    def _scale(self, x: Tensor, gain: Tensor | None, shift: Tensor | None) -> Tensor:
        x = x if gain is None else x * self._own(gain)
        return x if shift is None else x + self._own(shift)

    def _apply(self, op: Operation, sources: list[Tensor]) -> Tensor:
        x = sources[0]
        match op:
            case ops.Embed():
                return x
            case ops.Linear():
                bias = None if op.bias is None else self._own(op.bias)
                weight, inputs = self._own(op.weight), x.shape[2]
                weight = weight.view(inputs, -1).T if op.transposed else weight.view(-1, inputs)
                return F.linear(x, weight, bias)
            case ops.Activate():
                function = _FUNCTIONS.get(op.function)
                return function(x, op.a, op.b) if function else getattr(F, op.function)(x)
            case ops.PReLU():
                return torch.where(x > 0, x, x * self._own(op.slopes))
            case ops.Scale():
                return self._scale(x, op.gain, op.shift)
            case ops.BatchNorm():
                normalised = torch.stack([self._batch_norm(op, sample) for sample in x])
                return self._scale(normalised, op.gain, op.shift)
            case ops.LayerNorm():
                x = x.unflatten(-1, (op.groups, -1))
                x = (F.layer_norm if op.centred else F.rms_norm)(x, x.shape[-1:], eps=op.eps)
                return self._scale(x.flatten(-2), op.gain, op.shift)
            case ops.LogSoftmax():
                return x.log_softmax(-1)
            case ops.Dropout():
                return x * next(self._factors)
            case ops.Add():
                return x + op.factor * sources[1]
            case ops.Multiply():
                return x * sources[1]
            case ops.Join():
                shape = torch.broadcast_shapes(*(part.shape[:-1] for part in sources))
                return torch.cat([part.expand(*shape, -1) for part in sources], -1)
            case ops.Units():
                return x[..., op.start : op.stop]
            case ops.Stack():
                return self._stack(op, x)
            case ops.Blocks():
                return self._blocks(op, x)

    def _batch_norm(self, op: ops.BatchNorm, x: Tensor) -> Tensor:
        if op.stats is None:
            return F.batch_norm(x, None, None, training=True, eps=op.eps)
        mean, var, count = map(self._own, op.stats)
        if not op.fixed:
            count += 1
        momentum = 1 / max(int(count), 1) if op.momentum is None else op.momentum
        return F.batch_norm(x, mean, var, training=not op.fixed, momentum=momentum, eps=op.eps)

    def _stack(self, op: ops.Stack, h: Tensor) -> Tensor:
        layers, stats = op.layers[self._number], op.stats[self._number]
        options = op.options._replace(half=0, saturated=True, pooled=False)
        if op.masks is None:
            masks = h.new_ones(len(h), len(layers.weight) + op.mask_input, h.shape[2])
        else:
            masks = next(self._masks)
        if op.mask_input:
            first = masks[:, :1] if masks.dim() == 3 else masks[:, 0]
            h, masks = h * torch.where(first <= options.cutoff, 0, first), masks[:, 1:]
        if stats is not None and options.fixed_stats:
            masks = masks * (stats[2] > 0 if masks.dim() == 3 else (stats[2] > 0)[:, None])
        return self._parts.stack((h.squeeze(0), masks, *layers), stats, options)

    def _blocks(self, op: ops.Blocks, x: Tensor) -> Tensor:
        """Run an `AdaptiveDepth`'s blocks.

        A block runs once for the samples that share a state, unless all their masks are dead.

        With gradients the first block always runs.
        """
        masks = next(self._masks)
        off, on = masks.abs() <= op.cutoff, masks == 1
        dead, binary = off.all(2).tolist(), (off | on).all(2).tolist()
        samples = [*range(len(masks))]
        states = [(x, samples)] if len(x) == 1 else [(x[s : s + 1], [s]) for s in samples]
        for k, block in enumerate(op.blocks):
            forced, after = k == 0 and torch.is_grad_enabled(), []
            for h, sharing in states:
                skipping = [s for s in sharing if dead[s][k] and not forced]
                after += [(h, skipping)] if skipping else []
                groups: dict[object, list[int]] = defaultdict(list)
                for s in sorted({*sharing} - {*skipping}):
                    merges = binary[s][k] and not dead[s][k] and op.cutoff >= 0
                    groups[(*on[s, k].tolist(),) if merges else s].append(s)
                y = self.run(block, h) - op.adds_residual * h if groups else h
                for first, *others in groups.values():
                    added = torch.where(off[first, k], 0, y * masks[first, k])
                    after.append((h + added, [first, *others]))
            states = after
        outputs = {s: h for h, sharing in states for s in sharing}
        return torch.cat([outputs[s] for s in samples])


def _member_inputs(network: Network, x: Tensor, seed: Tensor | None) -> Sequence[Tensor]:
    first = network.operations[0] if network.operations else None
    if isinstance(first, ops.Embed):
        return embed(first, x, network.members, seed).unbind()
    return [x] * network.members


def network(net: Network, x: Tensor, masks: Sequence[Tensor], parts: Operations) -> Tensor:
    """Return (G, S, B, outputs), under masks (G, S, K, M) for each operation that draws some."""
    samples, outputs = masks[0].shape[1] if masks else 1, []
    for g, h in enumerate(_member_inputs(net, x, None)):
        member = Member(net, g, parts, (given[g] for given in masks), iter(()))
        outputs.append(member.run(net.operations, h[None]).expand(samples, -1, -1))
    return torch.stack(outputs)


def residual_scale_nll(log_scales: Tensor, y: Tensor) -> Tensor:
    """Return the negative log-likelihood of a Student t with 4 degrees of freedom, summed over the
    last axis and without its constant.
    """
    return (log_scales + 2.5 * F.softplus(2 * ((y.abs() / 2 + 1e-4).log() - log_scales))).sum(-1)


def row_losses(objective: Objective, draws: Tensor, y: Tensor) -> Tensor:
    """Return the negative log-likelihoods (S, B)."""
    if objective.likelihood == "categorical":
        return F.cross_entropy(draws.mT, y.expand(len(draws), -1), reduction="none")
    if objective.likelihood == "residual_scale":
        return residual_scale_nll(draws, y)
    if objective.likelihood == "bernoulli":
        return F.binary_cross_entropy_with_logits(draws, y.expand_as(draws), reduction="none").sum(
            2
        )
    if (log_scale := objective.log_scale) is None:
        draws, raw = draws.chunk(2, 2)
        log_scale = (F.softplus(raw) + _LEAST_SCALE).log()
    squares = ((draws - y) * (-log_scale).exp()).square()
    return (0.5 * squares + log_scale + 0.5 * math.log(2 * math.pi)).sum(2)


def draw_all_masks(
    net: Network, x: Tensor, samples: int, seeds: Iterator[Tensor], parts: Operations
) -> list[Tensor]:
    """Return the masks (G, S, ...) of each operation that draws some."""
    drawn: list[Tensor] = []
    widths = ops.value_widths(net.operations, net.inputs, net.members)
    for op, width in zip(net.operations, widths[1:], strict=True):
        if isinstance(op, ops.Stack | ops.Blocks) and op.masks:
            like = x.new_empty(()).expand(ops.count_mask_layers(op), len(x), width)
            masks = draw_masks(op.masks, like, net.members * samples, seeds, parts)
            drawn.append(masks.unflatten(0, (net.members, samples)))
    return drawn


def total_kl(net: Network, batch: Batch, parts: Operations) -> Tensor:
    """Return the weighted sum of the KL terms.

    Masks that several operations share have one term. No term's value depends on its seed.
    """
    terms: dict[Tensor | None, Tensor | None] = {}
    for op in net.operations:
        if isinstance(op, ops.Stack | ops.Blocks) and op.masks:
            weight = op.layers[0].weight if isinstance(op, ops.Stack) else None
            term = masks_kl(op.masks, weight, batch.kl_weight, batch.seeds[-1], parts)
            terms[next(ops.tensors_in(op.masks), None)] = term
    kls = [term for term in terms.values() if term is not None]
    return sum(kls[1:], kls[0]) if kls else batch.x.new_zeros(())


def network_loss(
    net: Network, objective: Objective, batch: Batch, parts: Operations
) -> tuple[Tensor, Tensor]:
    """Return the negative log-likelihood, summed over the members, and the weighted KL."""
    if objective.log_scale is not None and objective.least_log_scale > -math.inf:
        objective.log_scale.data.clamp_(min=objective.least_log_scale)
    inputs = _member_inputs(net, batch.x, batch.seeds[0] ^ 1 if len(batch.seeds) else None)
    calls = objective.samples if net.separate_calls else 1
    seeds, nll = iter(batch.seeds), batch.x.new_zeros(())
    for call in range(calls):
        masks = draw_all_masks(net, batch.x, objective.samples // calls, seeds, parts)
        factors = [f[call % len(f)] if net.separate_calls else f for f in batch.factors]
        for g, h in enumerate(inputs):
            rows = slice(None) if batch.weights is None else batch.weights[:, g] != 0
            member = Member(net, g, parts, (drawn[g] for drawn in masks), iter(factors))
            draws = member.run(net.operations, h[rows][None])
            losses = row_losses(objective, draws, batch.y[rows]).mean(0)
            nll = nll + (losses if batch.weights is None else losses * batch.weights[rows, g]).sum()
    return nll / (calls * len(batch.x)), total_kl(net, batch, parts)
