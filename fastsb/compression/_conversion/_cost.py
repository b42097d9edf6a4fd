"""The share of a model's FLOPs that is left, as a function of its gates."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastsb.compression._conversion._groups import Group, is_within
from fastsb.compression._conversion._tracing import Calls
from fastsb.compression._removal import AFFINE


class FlopModel:
    """A sum of terms: each linear or convolutional layer, and what else an attention module or a
    block computes. A term shrinks with its inputs and with its outputs, and goes with its block.
    """

    def __init__(self, model: nn.Module, calls: Calls, groups: Sequence[Group]) -> None:
        whole = {path: sum(call.flops for call in own) for path, own in calls.items()}
        paths = {path for path in calls if isinstance(model.get_submodule(path), AFFINE)}
        paths |= {"", *(p for group in groups for p in (group.name, *group.blocks) if p in calls)}
        terms: dict[str, int] = {}
        for path in sorted(paths, reverse=True):  # a module follows those within it
            terms[path] = whole[path] - sum(n for p, n in terms.items() if is_within(p, path))
        rows, units = {path: i for i, path in enumerate(terms)}, sum(g.size for g in groups)
        self._sizes = [group.size for group in groups]
        self._shares = torch.tensor([*terms.values()], dtype=torch.float64, device="cpu")
        self._shares /= whole[""]
        # The share of a term's inputs and of its outputs that one unit of a group stands for.
        self._reach = self._shares.new_zeros(2, len(terms), len(groups))
        self._block = torch.full((len(terms),), units, device="cpu")  # past the end: it has none
        for g, group in enumerate(groups):
            for (path, side), own in group.axes.items():
                if path in rows:
                    share = (own >= 0).double().mean() / group.size
                    self._reach[int(side == "out"), rows[path], g] = share
            if group.kind == "heads":
                self._reach[1, rows[group.name], g] = 1 / group.size
            for unit, block in enumerate(group.blocks, sum(self._sizes[:g])):
                self._block[[i for path, i in rows.items() if is_within(path, block)]] = unit

    def __call__(self, gates: Tensor) -> Tensor:
        """`gates` (units,) are between 0 and 1."""
        gates = gates.double()
        closed = torch.stack([part.sum() for part in (1 - gates).split(self._sizes)])
        blocks = torch.cat([gates, gates.new_ones(1)])[self._block]
        return (self._shares * (1 - self._reach @ closed).prod(0) * blocks).sum()

    def savings(self, gates: Tensor) -> Tensor:
        """What each unit costs, with the others as they are."""
        with torch.inference_mode(False), torch.enable_grad():
            gates = gates.double().clone().requires_grad_()
            return torch.autograd.grad(self(gates), gates)[0]
