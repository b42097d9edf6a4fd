"""Tries each group on the example: removing units must compute what closing their gates does."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fastsb.compression._conversion._cost import FlopModel
from fastsb.compression._conversion._gates import Gates
from fastsb.compression._conversion._groups import Group
from fastsb.compression._conversion._model import ConversionReport, GatedModel
from fastsb.compression._conversion._tracing import Calls
from fastsb.nn import Inputs, call, row_outputs, row_tensors

_TOLERANCE = 1e-4  # of an output's largest value


@torch.no_grad()
def same_outputs(first: nn.Module, second: nn.Module, example: Inputs) -> bool:
    ours, theirs = (row_tensors(row_outputs(call(m, example))) for m in (first, second))
    if [t.shape for t in ours] != [t.shape for t in theirs]:
        return False
    pairs = [(a.double(), b.double()) for a, b in zip(ours, theirs, strict=True) if a.numel()]
    return all(
        a.allclose(b, 0, _TOLERANCE * float(a.nan_to_num(0, 0, 0).abs().max())) for a, b in pairs
    )


def _kept(group: Group, share: float, generator: torch.Generator) -> Tensor:
    order: Any = torch.randperm(group.size, generator=generator, device="cpu")
    return (order.sort()[0] if group.blocks else order) < max(
        int(share * group.size), group.step * group.fewest
    )


@dataclass
class Verifier:
    model: nn.Module
    example: Inputs
    calls: Calls

    def _fault(self, groups: Sequence[Group]) -> str | None:
        """With several shares of each group, down to as few units as it can be left with."""
        gates = Gates(groups, FlopModel(self.model, self.calls, groups), None)
        gated = GatedModel(copy.deepcopy(self.model), gates, ConversionReport({}, {}), self.model)
        generator = torch.Generator().manual_seed(0)
        gates.threshold.fill_(1)
        for share in (0.9, 0.7, 0.4, 0.0):
            kept = (_kept(group, share, generator) for group in groups)
            gates.scores.copy_(torch.cat([*kept]))
            try:
                if not same_outputs(gated, gated._pruned(None), self.example):
                    return "without some of them, the outputs are not those of closed gates"
            except Exception as error:  # of the user's code, on sizes that it does not expect
                return f"the model does not run without some of them ({error!r})"
        return None

    def faults(self, groups: Sequence[Group]) -> Iterator[tuple[Group, str]]:
        """Most models pass with all their groups at once. Otherwise they are halved."""
        if groups and (fault := self._fault(groups)):
            if len(groups) == 1:
                yield groups[0], fault
            else:
                yield from self.faults(groups[: len(groups) // 2])
                yield from self.faults(groups[len(groups) // 2 :])
