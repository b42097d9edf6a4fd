"""The share of a model's FLOPs that is left, as a function of its gates."""

import copy
import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fastsb._structure import Recording, Units
from fastsb.compression._groups import Group


class FlopModel:
    """A model's FLOPs as a function of its gates: a sum with a term for each product, convolution
    and attention.

    A term shrinks with its inputs and with its outputs, and goes with its block.
    """

    def __init__(
        self, recording: Recording, groups: Sequence[Group], coupled: Mapping[Group, Units]
    ) -> None:
        terms = [operation for operation in recording.operations if operation.flops]
        rows, self._sizes = {op: i for i, op in enumerate(terms)}, [group.size for group in groups]
        self._shares = torch.tensor([op.flops for op in terms], dtype=torch.float64, device="cpu")
        self._shares /= recording.flops()
        # One unit of a group stands for this share of a term's inputs, and of its outputs.
        self._reach = self._shares.new_zeros(2, len(terms), len(groups))
        # A term outside the blocks has the unit past the last.
        self._block = torch.full((len(terms),), sum(self._sizes), device="cpu")
        for g, group in enumerate(groups):
            for (op, factor), share in coupled[group].shares.items() if group in coupled else ():
                if op in rows:
                    self._reach[factor, rows[op], g] = share / group.size
            for unit, path in enumerate(group.blocks, sum(self._sizes[:g])):
                within = recording.calls[path][0].operations
                self._block[[i for op, i in rows.items() if op.number in within]] = unit

    def __call__(self, gates: Tensor) -> Tensor:
        """Return the share of the FLOPs that the gates (units,) keep.

        Each gate is between 0 and 1.
        """
        gates = gates.double()
        sums = torch.cat([gates.new_zeros(1), (1 - gates).cumsum(0)])
        closed = sums[[0, *itertools.accumulate(self._sizes)]].diff()
        blocks = torch.cat([gates, gates.new_ones(1)])[self._block]
        return (self._shares * (1 - self._reach @ closed).prod(0) * blocks).sum()

    def savings(self, gates: Tensor) -> Tensor:
        """Return what each unit costs, with the others as they are."""
        with torch.inference_mode(False), torch.enable_grad():
            gates = gates.double().clone().requires_grad_()
            return torch.autograd.grad(self(gates), gates)[0]

    def of_groups(self, is_kept: Sequence[bool]) -> "FlopModel":
        """Return the model in which only those groups have gates."""
        result, groups = copy.copy(self), torch.tensor(is_kept, device="cpu")
        result._sizes, result._reach = (
            [*itertools.compress(self._sizes, is_kept)],
            self._reach[..., groups],
        )
        units = groups.repeat_interleave(torch.tensor(self._sizes, device="cpu"))
        numbers = torch.where(units, units.cumsum(0) - 1, units.sum())
        result._block = torch.cat([numbers, units.sum()[None]])[self._block]
        return result
