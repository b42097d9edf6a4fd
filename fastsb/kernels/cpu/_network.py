"""Launchers of a whole dense network: its prediction, its loss, and whole steps of training."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastsb._checks import InvalidSticksError
from fastsb.kernels import network as ops
from fastsb.kernels.cpu._extension import native
from fastsb.kernels.cpu._memory import address, dense, empty
from fastsb.kernels.cpu._operations import FlatNetwork
from fastsb.kernels.cpu._threads import get_num_threads
from fastsb.kernels.cpu._update import Update
from fastsb.kernels.network import Batch, Network, Objective, Steps


class NetworkPredictor:
    """Checks a network once, and then maps any x (B, inputs) to its outputs (G, S, B, outputs).

    There are masks (G, S, K, M) for each operation that draws some. Calls read them and the
    network's tensors in place, and several threads may make calls at once.
    """

    def __init__(self, network: Network, masks: Sequence[Tensor]) -> None:
        self._flat = flat = FlatNetwork(network, learns=False)
        self._inputs, self._members = network.inputs, network.members
        self._samples = masks[0].shape[1] if masks else 1
        self._masks = [0] * flat.mask_count
        for number, given, (layers, width) in zip(
            flat.given_masks, masks, flat.mask_shapes, strict=True
        ):
            size = network.members * self._samples * layers * width
            self._masks[number] = flat.address(given.contiguous(), size)

    def __call__(self, x: Tensor) -> Tensor:
        x, rows = x.contiguous(), x.shape[0]
        out = empty(self._members, self._samples, rows, self._flat.outputs)
        start = address(x, rows * self._inputs)
        if rows and self._samples:
            self._flat.native.predict(
                start, rows, self._masks, self._samples, out.data_ptr(), get_num_threads()
            )
        return out


class PlainPredictor(NetworkPredictor):
    """Maps x (B, inputs) to (B, outputs), for one member under one stack's masks (1, K, M).

    A few rows take a kernel of their own, so their last bits may differ from those in a batch.
    """

    def __init__(self, network: Network, masks: Tensor) -> None:
        super().__init__(network, [masks[None]])
        if (self._members, self._samples, len(self._masks)) != (1, 1, 1):
            raise ValueError("a plain prediction needs one member, one sample and one stack")
        self._predict, self._outputs = self._flat.native.predict_plain, self._flat.outputs

    def __call__(self, x: Tensor) -> Tensor:
        x, rows = x.contiguous(), x.shape[0]
        out, start = empty(rows, self._outputs), address(x, rows * self._inputs)
        if rows:
            self._predict(start, rows, self._masks[0], out.data_ptr(), get_num_threads())
        return out


def _count_targets(objective: Objective, outputs: int) -> int:
    """Return the number of a row's targets, and check that the outputs suit the likelihood."""
    name, scale = objective.likelihood, objective.log_scale
    if (name == "gaussian") != (scale is not None):
        raise ValueError("a log_scale belongs to the Gaussian likelihood, and to no other")
    expected = {"residual_scale": 1, "heteroscedastic": outputs // 2 * 2}.get(name, outputs)
    if not 0 < outputs == expected or (scale is not None and scale.numel() not in (1, outputs)):
        raise ValueError(f"the {name} likelihood cannot score {outputs} outputs")
    return {"categorical": 1, "heteroscedastic": outputs // 2}.get(name, outputs)


class NetworkLoss:
    """Checks a network once, for any number of batches.

    Attributes:
        parameters: These are the network's tensors that learn.
        gradients: Each step overwrites these, which are in the order of the parameters.
    """

    def __init__(self, network: Network, objective: Objective) -> None:
        self._network, self._flat = network, FlatNetwork(network, learns=True)
        flat, operations, scale = self._flat, network.operations, objective.log_scale
        if objective.samples < 1:
            raise ValueError(f"a step needs at least one sample, got {objective.samples}")
        self._targets = _count_targets(objective, flat.outputs)
        self._target_dtype = torch.int64 if objective.likelihood == "categorical" else torch.float32
        self._seeds = ops.count_seeds(network, objective.samples)
        widths = ops.value_widths(operations, network.inputs, network.members)
        self._factors_per_row = [
            (objective.samples if op.per_sample else 1) * widths[op.source]
            for op in operations
            if isinstance(op, ops.Dropout)
        ]
        self._sticks = [m for m in ops.masks_of(operations) if isinstance(m, ops.StickMasks)]
        self._masks_rows = bool(self._factors_per_row) or len(self._sticks) < len(flat.mask_shapes)
        scales = 0 if scale is None else scale.numel()
        self._kernel = native.NetworkLoss(
            flat.native,
            likelihood=ops.LIKELIHOODS.index(objective.likelihood),
            samples=objective.samples,
            log_scale=flat.address(scale, scales),
            grad_log_scale=flat.gradient_address(scale),
            scales=scales,
            least_log_scale=objective.least_log_scale,
            seeds_per_step=self._seeds,
        )
        self.parameters, self.gradients = [*flat.gradients], [*flat.gradients.values()]

    def __call__(self, batch: Batch) -> tuple[float, float]:
        """Return the negative log-likelihood and the weighted KL, and leave their gradients."""
        x, y, weights, seeds, kl_weight, factors = batch
        steps = Steps(x, y, weights, None, [len(x)], seeds, [0.0], [kl_weight], factors)
        return self._run(steps, None)[0]

    def train(self, steps: Steps, update: Update) -> list[tuple[float, float]]:
        """Take the steps, and return the two terms of each one's loss.

        It stops after a loss that is not finite, without that step's update.
        """
        flat = self._flat
        updates = native.NetworkUpdates(
            *update.operands(flat.gradients),
            users=[flat.users.get(param, []) for param in update.parameters],
        )
        return self._run(steps, updates)

    def _run(self, steps: Steps, updates: object) -> list[tuple[float, float]]:
        x, y, weights, numbers, seeds = map(dense, (*steps[:4], steps.seeds))
        factors, count = [*map(dense, steps.factors)], len(steps.sizes)
        total, network = sum(steps.sizes), self._network
        rows = total if numbers is None else len(x)
        if min(steps.sizes, default=1) < 1 or not (
            len(steps.learning_rates) == len(steps.kl_weights) == count
        ):
            raise ValueError("each step needs some rows, a learning rate and a weight for the KL")
        if self._masks_rows and (weights is not None or network.members > 1):
            raise ValueError("masks for each row cannot be combined with members or rows' weights")
        numbers_start = address(numbers, total, torch.int64)
        # NumPy reads a negative number as a huge one, and wakes no threads.
        if numbers is not None and total and numbers.numpy().view("uint64").max() >= rows:
            raise ValueError(f"the steps' row numbers must lie between 0 and {rows - 1}")
        terms = self._kernel.run(
            address(x, rows * network.inputs),
            address(y, rows * self._targets, self._target_dtype),
            address(weights, rows * network.members),
            numbers_start,
            steps.sizes,
            address(seeds, count * self._seeds, torch.int64),
            [address(f, total * n) for f, n in zip(factors, self._factors_per_row, strict=True)],
            steps.learning_rates,
            steps.kl_weights,
            updates,
            get_num_threads(),
        )
        if len(terms) < count and all(math.isfinite(nll + kl) for nll, kl in terms[-1:]):
            pairs = [[log.detach().exp() for log in masks.logs()] for masks in self._sticks]
            raise InvalidSticksError(*map(torch.cat, zip(*pairs, strict=True)))
        return terms
