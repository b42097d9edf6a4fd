"""A user's model with gates."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from tabulate import tabulate
from torch import Tensor, nn

from fastsb.compression import _old_data
from fastsb.compression._choice import ALWAYS
from fastsb.compression._gates import Gates
from fastsb.compression._hooks import add_gates, remove_gates, without_units
from fastsb.compression._other_outputs import anchored, float_outputs
from fastsb.nn import UNPRUNED, Inputs, Prunable, copy_inputs, copy_of, row_tensors


@dataclass(frozen=True)
class ConversionReport:
    """What `convert` did; print it.

    Attributes:
        gated: The number of units in each group, by a label such as "the channels of conv1".
        left_alone: The reason for each group that has no gates.
        gateable_flops: The share of the FLOPs that closing every gate would save.
    """

    gated: dict[str, int]
    left_alone: dict[str, str]
    gateable_flops: float | None = None

    def __str__(self) -> str:
        parts: dict[str, Mapping[str, object]] = {
            "gated": self.gated,
            "left alone": self.left_alone,
        }
        tables = [
            tabulate(rows.items(), [name, ""], "plain") for name, rows in parts.items() if rows
        ]
        if self.gateable_flops is not None:
            tables.append(f"{self.gateable_flops:.1%} of the FLOPs can be removed")
        return "\n\n".join(tables)


class GatedModel(Prunable):
    """What `fastsb.convert` returns. Call it as you did the model, whose attributes it passes on.

    Attributes:
        model: The copy of your model.
        report: What has gates, and what was left alone and why.
    """

    _example: Inputs = None  # The FLOPs are counted on these rows.
    _has_several_outputs = _plain_module_is_a_copy = True
    _moved_reference: tuple[nn.Module, ...] = ()

    def __init__(
        self, model: nn.Module, gates: Gates, report: ConversionReport, original: nn.Module
    ) -> None:
        super().__init__()
        self.model, self.gates, self.report = model, gates, report
        self.training = gates.training = model.training
        self._reference = (original,)  # A tuple keeps it out of the state_dict.
        add_gates(model, gates.groups, gates)

    def __getattr__(self, name: str) -> Inputs:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "model" or name.startswith("_"):
                raise
            return getattr(self.model, name)

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_moved_reference": ()}

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        _old_data.upgrade_groups(self._reference[0], self.gates.groups)

    def _adopt_layout(self, state: Mapping[str, Tensor], prefix: str) -> None:
        """Give up the groups that a stored state has no gates for."""
        if is_stored := _old_data.stored_groups(self.gates, self.model, state, f"{prefix}gates."):
            remove_gates(self.model)
            self.gates.keep_groups(is_stored)
            add_gates(self.model, self.gates.groups, self.gates)

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *others: Inputs
    ) -> None:
        self._adopt_layout(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *others)

    @property
    def flops_kept(self) -> float:
        """Return the share of the example's FLOPs that the open gates use."""
        return self.gates.flops_kept()

    @torch.no_grad()
    def _original_outputs(
        self, args: tuple[Inputs, ...], kwargs: dict[str, Inputs]
    ) -> list[Tensor]:
        like, reference = (
            next(self.model.parameters()),
            (*self._moved_reference, *self._reference)[0],
        )
        first_parameter = next(reference.parameters())
        if (first_parameter.device, first_parameter.dtype) != (like.device, like.dtype):
            self._moved_reference = (reference := copy_of(self._reference[0]).to(like),)
        return float_outputs(reference(*args, **kwargs))

    def forward(self, *args: Inputs, **kwargs: Inputs) -> Inputs:
        if not self.gates.training:
            return self.model(*args, **kwargs)
        tensors = row_tensors((args, kwargs))
        self.gates.draw(max(len(tensors[0]), 1) if tensors else 1)
        if not (self._has_several_outputs and torch.is_grad_enabled()):
            return self.model(*args, **kwargs)
        original = functools.partial(self._original_outputs, *copy_inputs((args, kwargs)))
        return anchored(self.model(*args, **kwargs), original, self.gates.loss_scale)

    def _unit_scores(self) -> Tensor:
        """Return the scores of the open units.

        The model was trained without its closed units, so those never come back.
        """
        scores = self.gates.scores
        return torch.cat([scores[self.gates.kept()], scores.new_full((1,), ALWAYS)])

    def _plain_module(self, threshold: float | None) -> nn.Module:
        """Return the user's own class, without hooks or the units that score too low."""
        gates = self.gates
        if threshold == UNPRUNED:
            return copy_of(self._reference[0]).to(gates.scores.device)
        model = copy_of(self.model, shared=[gates])
        return without_units(model, gates.groups, gates.by_group(gates.kept(threshold)))
