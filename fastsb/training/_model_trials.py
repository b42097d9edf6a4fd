"""Runs a model on a sample of the data, to learn how its layers meet them."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from fastsb import _compat
from fastsb._structure import disagreement
from fastsb.nn import (
    Inputs,
    ResidualLayers,
    copy_inputs,
    count_rows,
    map_rows,
    members_of,
    row_tensors,
    sample_outputs,
    take_rows,
)
from fastsb.training._boundary_layers import Boundary, has_weights
from fastsb.training._likelihood import Likelihood
from fastsb.training._row_hashes import Pair
from fastsb.training._seeding import restoring_generators
from fastsb.training._units import Scaling, Units, joined

NORMS = _compat.NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm
# These layers need standard inputs too, but cannot take a conversion.
_OTHER_LAYERS = nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention, nn.Bilinear, ResidualLayers
_TRIAL_ROWS, _TOLERANCE, _FINAL_TOLERANCE = 8, 0.02, 0.2
# This is a share of the error that predictions have when they are shuffled among the rows.
_LEARNED_ERROR = 0.7
_BATCHES_OF_TRAINING = 10  # Norms that have seen fewer batches may only have been tried.


@contextmanager
def restoring(tensors: Sequence[Tensor]) -> Iterator[None]:
    before = [tensor.clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, values in zip(tensors, before, strict=True):
            tensor.copy_(values)


def _agree(standard: Inputs, given: Inputs, targets: Scaling | None, tolerance: float) -> bool:
    """Compare draws in standard units with draws in those of the `targets`."""
    if targets is not None:
        in_units = given[..., : len(targets.scale)]
        in_units.copy_(targets.standardise(in_units))
    return not disagreement(row_tensors(given), row_tensors(standard), tolerance, every_row=True)


class ModelTrials:
    """Tries a model on a sample of the rows.

    Each method takes the sample's inputs in some units, and leaves the model as it was.

    Attributes:
        x, y: The sample's batches, joined. The model still sees them one at a time.
        members: The modules of each member of an ensemble, or else those of the model.
    """

    def __init__(self, model: nn.Module, likelihood: Likelihood, sample: Sequence[Pair]) -> None:
        self._model, self._likelihood = model, likelihood
        self.x, self.y = joined(sample)
        self.members = [{*member.modules()} for member in members_of(model)]
        ends = itertools.accumulate((count_rows(x) for x, _ in sample), initial=0)
        self._batches = [*itertools.starmap(slice, itertools.pairwise(ends))]

    def _draws(self, x: Inputs, rows: slice) -> Inputs:
        x, select = copy_inputs(take_rows(x, rows)), self._likelihood._select
        samples, size = len(self.members), count_rows(x)
        with restoring_generators(self._model, row_tensors(x)[0].device):
            return sample_outputs(self._model, x, samples, seed=0, chunk_size=size, select=select)

    def draws(self, x: Inputs) -> Inputs:
        """Return one sample of each member."""
        parts = [self._draws(x, rows) for rows in self._batches]
        return map_rows(lambda *tensors: torch.cat(tensors, 1), *parts)

    def calls(self, x: Inputs) -> dict[nn.Module, Tensor]:
        """Return the layers and norms that run, in their order, each with its first input.

        That is kept only for a member's first layer, and where it has the size of a tensor of x.
        The others get an empty tensor.
        """
        seen: dict[nn.Module, list[Tensor]] = {}
        in_batch: set[nn.Module] = set()
        sizes: set[int] = set()

        def note(layer: nn.Module, arguments: tuple[object, ...]) -> None:
            if layer in in_batch or not arguments or not isinstance(read := arguments[0], Tensor):
                return
            is_first = any(layer in parts and not parts & in_batch for parts in self.members)
            in_batch.add(layer)
            kept = read.clone() if is_first or read.numel() in sizes else read.new_empty(0)
            if layer not in seen or seen[layer][0].shape[1:] == kept.shape[1:]:
                seen.setdefault(layer, []).append(kept)

        with ExitStack() as hooks:
            for module in self._model.modules():
                if has_weights(module) or isinstance(module, (*NORMS, *_OTHER_LAYERS)):
                    hooks.enter_context(module.register_forward_pre_hook(note))
            for rows in self._batches:
                in_batch, sizes = set(), {tensor[rows].numel() for tensor in row_tensors(x)}
                self._draws(x, rows)
        return {layer: torch.cat(parts) for layer, parts in seen.items()}

    def beats_chance(self, x: Inputs) -> bool:
        likelihood, draws = self._likelihood, self.draws(x)
        others = map_rows(lambda tensor: tensor.roll(len(tensor) // 2, 0), self.y)
        errors = (likelihood._row_errors(draws, y) for y in (self.y, others))
        model_error, by_chance = map(likelihood._log_mean_error, errors)
        return model_error - by_chance < math.log(_LEARNED_ERROR)

    def _norms(self) -> list[_compat.NormBase]:
        return [module for module in self._model.modules() if isinstance(module, _compat.NormBase)]

    def has_learned(self, x: Inputs) -> bool:
        counts = (norm.num_batches_tracked for norm in self._norms())
        has_trained = any(count is not None and count >= _BATCHES_OF_TRAINING for count in counts)
        return has_trained or self.beats_chance(x)

    def is_exact(self, boundary: Boundary, standard: Inputs, given: Inputs) -> bool:
        """Return whether the converted layers predict from `given` as they do from `standard`."""
        rows = slice(min(_TRIAL_ROWS, self._batches[0].stop))
        zeros = [parameter for parameter in self._model.parameters() if not parameter.any()]
        means = [norm.running_mean for norm in self._norms() if norm.running_mean is not None]
        with restoring([*zeros, *means, *boundary.parameters()]):
            # A layer that starts at zero, or a norm that does nothing yet, would hide an error.
            for parameter in zeros:
                parameter.fill_(0.01)
            for mean in means:
                mean.add_(0.5)
            before = self._draws(standard, rows)
            boundary.to_users_units()
            after = self._draws(given, rows)
        return _agree(
            before, after, boundary.scaling if boundary.writes_outputs else None, _TOLERANCE
        )

    def survives(self, units: Units, convert: Callable[[], None]) -> bool:
        """Call `convert`, which takes a trained model to the user's units, and return whether
        it then predicts as before."""
        rows = slice(min(_TRIAL_ROWS, self._batches[0].stop))
        try:
            before = self._draws(units.standard_inputs(self.x), rows)
        finally:
            convert()
        return _agree(before, self._draws(self.x, rows), units.targets, _FINAL_TOLERANCE)
