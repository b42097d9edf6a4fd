"""Launchers of a whole dense network: its prediction, and its loss with every gradient."""

from typing import Any

import torch
from torch import Tensor

from fastsb._checks import InvalidSticksError
from fastsb.kernels.arguments import LIKELIHOODS, Batch, Network, NetworkParameters, Objective
from fastsb.kernels.cpu._extension import native
from fastsb.kernels.cpu._memory import address, empty, scratch
from fastsb.kernels.cpu._stack import stats_addresses
from fastsb.kernels.cpu._threads import get_num_threads


class _Sizes:
    def __init__(self, net: Network) -> None:
        own, spec, self.members = net.parameters, net.embedding, len(net.parameters.stacks)
        self.layers, self.width, _ = own.stacks[0].weight.shape
        self.sticks, self.outputs = self.layers + net.mask_input, len(own.head_bias) // self.members
        self.features, self.gains, self.table_rows, self.table = net.inputs, 0, 0, 0
        if spec is not None and own.table is not None:
            self.features = spec.dense + len(spec.columns) * spec.channels
            self.gains, self.table_rows = spec.dense + len(spec.columns), len(own.table)
            self.table = self.table_rows * self.members * spec.channels

    def arrays(self, own: NetworkParameters) -> Any:
        """The checked addresses of the parameters, or of their gradients."""
        members, width = self.members, self.width

        def layers(tensors: Any, units: int, inputs: int) -> list[int]:
            return [address(tensors[0], units * inputs), *(address(t, units) for t in tensors[1:])]

        return native.NetworkArrays(
            input=layers(own.input, members * width, self.features),
            stacks=[layers(stack, self.layers * width, width) for stack in own.stacks],
            head_weight=address(own.head_weight, members * self.outputs * width),
            head_bias=address(own.head_bias, members * self.outputs),
            log_a=address(own.log_a, own.log_b.numel()),
            log_b=address(own.log_b, own.log_a.numel()),
            log_scale=address(own.log_scale, 1),
            table=address(own.table, self.table),
            log_gain=address(own.log_gain, members * self.gains),
        )


def _embedding(net: Network, sizes: _Sizes) -> Any:
    if (spec := net.embedding) is None:
        return None
    columns = spec.columns[:, None].expand_as(spec.first)
    fields = columns, spec.first, spec.last, spec.stretch, spec.strength, spec.dropout, spec.divisor
    knots = [*zip(*(field.flatten().tolist() for field in fields), strict=True)]
    inside = (
        0 <= column < net.inputs and 0 <= first <= first + last < sizes.table_rows - 1
        for column, first, last, *_ in knots
    )
    if net.parameters.table is None or spec.dense > net.inputs or not all(inside):
        raise ValueError(
            f"an embedding must stay within its {net.inputs} inputs and its table of "
            f"{sizes.table_rows} rows, and reaches past them; fit the estimator again"
        )
    return native.Embedding(
        dense=spec.dense,
        channels=spec.channels,
        grids=spec.first.shape[1],
        table_rows=sizes.table_rows,
        whitener=address(spec.whitener, spec.dense**2),
        jitter=spec.jitter,
        knots=knots,
    )


def _bind(net: Network, sizes: _Sizes) -> Any:
    """The caller keeps `net` alive."""
    normed = {stats is not None for stats in net.stats}
    if (
        len(net.stats) != sizes.members
        or len(normed) > 1
        or (net.input_stats and sizes.members > 1)
    ):
        raise ValueError("the members must all have batch norm or none, and no input norm")
    mean, var, count = net.input_stats or (None, None, None)
    return native.Network(
        values=sizes.arrays(net.parameters),
        input_stats=(
            address(mean, sizes.width),
            address(var, sizes.width),
            address(count, 1, torch.int64),
        ),
        stats=[stats_addresses(stats, sizes.layers * sizes.width) for stats in net.stats],
        embedding=_embedding(net, sizes),
        inputs=net.inputs,
        width=sizes.width,
        layers=sizes.layers,
        outputs=sizes.outputs,
        mask_input=net.mask_input,
        slope=net.slope,
        cutoff=net.cutoff,
    )


def network(net: Network, x: Tensor, masks: Tensor) -> Tensor:
    sizes, x, masks = _Sizes(net), x.contiguous(), masks.contiguous()
    rows, samples = len(x), masks.shape[1]
    out = empty(sizes.members, samples, sizes.outputs, rows)
    call = native.NetworkPrediction(
        _bind(net, sizes),
        x=address(x, rows * net.inputs),
        rows=rows,
        masks=address(masks, sizes.members * samples * sizes.sticks * sizes.width),
        samples=samples,
        out=out.data_ptr(),
        threads=get_num_threads(),
    )
    work = scratch(call.scratch_size)
    call.run(work.data_ptr())
    return out.mT


class NetworkLoss:
    """Checks a network once, for any number of batches. Each call overwrites `gradients`."""

    def __init__(self, net: Network, objective: Objective) -> None:
        # Aliases keep the memory alive, whatever becomes of the parameters.
        self._net = net = net._replace(parameters=net.parameters.map(Tensor.detach))
        self._sizes = sizes = _Sizes(net)
        self._classes = objective.likelihood == "categorical"
        address(net.parameters.log_a, sizes.sticks)
        if (objective.likelihood == "gaussian") != (net.parameters.log_scale is not None):
            raise ValueError("a log_scale belongs to the Gaussian likelihood, and to no other")
        if objective.likelihood == "residual_scale" and sizes.outputs != 1:
            raise ValueError(f"a residual's scale is one output, got {sizes.outputs}")
        gradients = net.parameters.map(lambda t: empty(*t.shape))
        self.gradients = gradients.tensors()
        self._kernel = native.NetworkLoss(
            _bind(net, sizes),
            grads=sizes.arrays(gradients),
            likelihood=LIKELIHOODS.index(objective.likelihood),
            samples=objective.samples,
            temperature=net.temperature,
            prior=net.prior,
            **net.sticks_objective._asdict(),
        )

    def __call__(self, batch: Batch) -> tuple[float, float]:
        """The negative log-likelihood and the weighted KL."""
        x, y, rows, sizes = batch.x.contiguous(), batch.y.contiguous(), len(batch.x), self._sizes
        weights = None if batch.weights is None else batch.weights.contiguous()
        size = self._kernel.plan(
            address(x, rows * self._net.inputs),
            address(y, rows, torch.int64) if self._classes else address(y, rows * sizes.outputs),
            address(weights, rows * sizes.members),
            rows,
            int(batch.seed),
            get_num_threads(),
        )
        if size < 0:
            own = self._net.parameters
            raise InvalidSticksError(own.log_a.exp(), own.log_b.exp())
        work = scratch(size)
        return self._kernel.run(work.data_ptr(), batch.kl_weight)
