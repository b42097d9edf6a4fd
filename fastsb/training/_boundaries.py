"""Lets a model train in standard units, and work in the user's before and after.

The conversion of x is an affine map, which the layers that read x can take into their weights. The
same goes for y and the layer that writes the outputs. So the model needs no further parts. Each
such change is tried on some rows first. See docs/how-it-works/depth.md.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fastsb.nn import (
    Inputs,
    count_rows,
    map_rows,
    row_tensors,
)
from fastsb.training._boundary_layers import (
    AFFINE,
    TELLING_WEIGHTS,
    Boundary,
    can_shift,
    columns_read,
    has_weights,
    looks_untrained,
    suits,
    weight_of,
)
from fastsb.training._cross_fit import CrossFitSource
from fastsb.training._likelihood import Likelihood
from fastsb.training._model_trials import NORMS, ModelTrials, restoring
from fastsb.training._replicas import Replicas
from fastsb.training._row_hashes import Pair
from fastsb.training._sources import Source
from fastsb.training._units import (
    FAR_RANGE,
    INPUT_RANGE,
    TARGET_RANGE,
    Columns,
    Scaling,
    Units,
    joined,
    sample_rows,
)

# This holds the shift and the scale of each boundary.
StoredUnits = Mapping[str, Sequence[Sequence[float]]]

_FEWEST_ROWS_TO_JUDGE, _MOST_BATCHES_TO_READ = 8, 2048


def _refuse(name: str, columns: Columns, cause: str) -> ValueError:
    return ValueError(
        f"{name} must be in standard units for this model, got values with {columns.describe()}; "
        f"fit cannot convert them, as {cause}. Subtract the mean of {name} and divide by its "
        "standard deviation"
    )


def _float_columns(values: Inputs) -> dict[int, Columns]:
    parts = enumerate(row_tensors(values))
    return {i: Columns(t.reshape(len(t), -1)) for i, t in parts if t.is_floating_point()}


def _target_columns(y: Tensor) -> Columns:
    return Columns(y.flatten(0, -2))


def _are_standard(sample: Pair, likelihood: Likelihood) -> bool:
    """Return whether the rows plainly need no conversion."""
    if likelihood._log_unit() is not None and not _target_columns(sample[1]).are_within(
        TARGET_RANGE
    ):
        return False
    return all(columns.are_within(INPUT_RANGE) for columns in _float_columns(sample[0]).values())


class Boundaries:
    """Finds the conversions that a model needs for some rows. The model stays as it is.

    Args:
        sample: Checked batches from all over the data.
        stored: The result of `state_dict` in the run that this one resumes, if any.

    Raises:
        ValueError: If the data are far from standard, and the model cannot take the conversion.
    """

    @torch.no_grad()
    def __init__(
        self,
        model: nn.Module,
        likelihood: Likelihood,
        sample: Sequence[Pair],
        stored: StoredUnits | None,
    ) -> None:
        self._likelihood, self._stored = likelihood, stored
        self._trials = ModelTrials(model, likelihood, sample)
        self._x, self._y = self._trials.x, self._trials.y
        self._boundaries: dict[str, Boundary] = {}
        self._trained: list[Boundary] = []  # The other layers take their values as standard.
        self._inputs: dict[int, Scaling] = {}
        self.units = Units(self._inputs, None)
        with restoring([p for m in model.modules() if has_weights(m) for p in m.parameters()]):
            columns = _float_columns(self._x)
            wanted = [i for i in columns if self._is_wanted(f"x{i}", columns[i], INPUT_RANGE)]
            for position in wanted:
                self._plan_input(position)
            if wanted and stored is None:
                self._check_first_layer()
            if likelihood._log_unit() is not None:
                self._plan_targets()

    def _is_untrained(self, boundary: Boundary, x: Inputs) -> bool:
        weights = sum(weight_of(layer).numel() for layer in boundary.layers)
        if not all(map(looks_untrained, boundary.layers)):
            return False
        return weights >= TELLING_WEIGHTS or not self._trials.beats_chance(x)

    def _chosen(self, name: str, measured: Scaling) -> Scaling:
        """Return the stored scaling, or else the measured one.

        A resumed run keeps its own units, since a loader may now yield other rows.
        """
        stored = (self._stored or {}).get(name)
        if stored is None or [*map(len, stored)] != [*map(len, measured)]:
            return measured
        return Scaling(*(measured.scale.new_tensor(part) for part in stored))

    def _is_wanted(self, name: str, columns: Columns, limits: tuple[float, float]) -> bool:
        return not columns.are_within(limits) if self._stored is None else name in self._stored

    def _input_candidates(
        self, name: str, values: Tensor, calls: Mapping[nn.Module, Tensor]
    ) -> Iterator[tuple[Boundary, Scaling]]:
        """Yield conversions to try, each with its scaling in a shape that suits `values`."""
        layers = [m for m in calls if has_weights(m)]
        readers = [m for m in calls if torch.equal(calls[m].flatten(), values.flatten())]
        if not all(map(has_weights, readers)):
            return  # A new stack or norm passes x on unchanged, but will not once it has trained.
        firsts = [next((m for m in calls if m in parts), None) for parts in self._trials.members]
        for group in filter(None, (readers, [m for m in firsts if m is not None and m in layers])):
            read, weight = calls[group[0]], weight_of(group[0])
            columns = columns_read(group[0], read)
            if not self._is_wanted(name, columns, INPUT_RANGE):
                continue
            are_alike = all(weight_of(m).shape[1:2] == columns.mean.shape for m in group)
            are_alike &= all(calls[m].shape == read.shape for m in group)
            shifts = all(map(can_shift, group))
            # One scale for all the columns keeps the weights alike, which suits rounding them.
            if group is readers and are_alike and (shifts or columns.differ_in_size()):
                scaling = self._chosen(name, columns.own_scalings(centred=shifts))
                parts = [part.view(-1, *[1] * (weight.dim() - 2)) for part in scaling]
                if read.shape != values.shape:
                    parts = [p.expand(read.shape)[: len(read) // len(values)] for p in parts]
                    parts = [part.reshape(values.shape[1:]) for part in parts]
                yield Boundary(group, scaling, False), Scaling(*parts)
            common = self._chosen(name, columns.common_scaling(centred=False))
            yield Boundary(group, common, False), common

    def _plan_input(self, position: int) -> None:
        given, name = self.units.standard_inputs(self._x), f"x{position}"
        calls = self._trials.calls(given)
        for boundary, scaling in self._input_candidates(name, row_tensors(given)[position], calls):
            standard = Units({position: scaling}, None).standard_inputs(given)
            learns = all(parameter.requires_grad for parameter in boundary.parameters())
            if not (learns and self._trials.is_exact(boundary, standard, given)):
                continue
            first = boundary.layers[0]
            if self._stored is None and not self._is_untrained(boundary, given):
                if suits(first, calls[first]) or self._trials.has_learned(given):
                    self._trained.append(boundary)
                    boundary.to_standard_units()
                elif isinstance(first, AFFINE):
                    # The layer's weights may be pretrained, or may come from any initialisation.
                    return
            self._boundaries[name], self._inputs[position] = boundary, scaling
            return

    def _check_first_layer(self) -> None:
        """Raise ValueError if the first layer has yet to learn from values that are far from
        standard.
        """
        x = self.units.standard_inputs(self._x)
        for layer, read in itertools.islice(self._trials.calls(x).items(), 1):
            learns = all(parameter.requires_grad for parameter in layer.parameters())
            if isinstance(layer, NORMS) or not learns or self._trained:
                return
            if columns_read(layer, read).are_far_from_standard() and not self._trials.has_learned(
                x
            ):
                kind = f"{type(layer).__name__}({layer.extra_repr()})"
                raise _refuse(
                    "x",
                    columns_read(layer, self._trials.calls(self._x)[layer]),
                    "that needs a first layer which reads x itself, has torch's initial weights, a "
                    f"bias and no padding; this one is {kind}",
                )

    def _plan_targets(self) -> None:
        columns, likelihood = _target_columns(self._y), self._likelihood
        if not self._is_wanted("y", columns, TARGET_RANGE):
            return
        x, targets = self.units.standard_inputs(self._x), self._y.shape[1]
        draws = self._trials.draws(x)
        dense = [m for m in self._trials.calls(x) if has_weights(m) and weight_of(m).dim() == 2]
        heads = [m for m in reversed(dense) if len(weight_of(m)) in (targets, draws.shape[2])]
        heads = heads if self._y.dim() == 2 else []  # Tokens and pixels take no conversion.
        by_member = ([m for m in heads if m in parts] for parts in self._trials.members)
        for layers in zip(*by_member, strict=False):
            has_bias = all(getattr(layer, "bias", None) is not None for layer in layers)
            scaling = columns.common_scaling(centred=has_bias)
            if has_bias and likelihood._has_scale_per_output():
                scaling = scaling._replace(scale=torch.where(columns.varies, columns.deviation, 1))
            scaling = self._chosen("y", Scaling(*(p.expand(targets).clone() for p in scaling)))
            boundary = Boundary([*dict.fromkeys(layers)], scaling, True)
            if not all(parameter.requires_grad for parameter in boundary.parameters()):
                return
            if not self._trials.is_exact(boundary, x, x):
                continue
            means = draws.mean(0)[:, :targets].double()
            as_given = scaling.standardise(means) - scaling.standardise(self._y)
            as_standard = means - scaling.standardise(self._y)
            if as_given.norm() < as_standard.norm() and not self._is_untrained(boundary, x):
                self._trained.append(boundary)
            self._boundaries["y"], self.units = boundary, self.units._replace(targets=scaling)
            return
        # The model may scale its outputs itself. A new network's outputs have a size of about 0.1.
        size = Columns(draws.mean(0)[:, :targets]).root_mean_square
        wanted = columns.root_mean_square
        is_scaled = FAR_RANGE[0] * wanted < size < FAR_RANGE[1] * wanted
        is_scaled &= wanted > FAR_RANGE[1] or size < FAR_RANGE[0] / 4
        if self._stored is None and not (columns.are_within(FAR_RANGE) or is_scaled):
            raise _refuse(
                "y", columns, "that needs outputs which come from one linear layer, in float32"
            )

    def state_dict(self) -> StoredUnits:
        return {
            name: [p.tolist() for p in boundary.scaling]
            for name, boundary in self._boundaries.items()
        }

    @property
    def loss_shift(self) -> float:
        """Return how much larger a row's negative log-likelihood is in the user's units."""
        return 0.0 if self.units.targets is None else float(self.units.targets.scale.log().sum())

    def _log_units(self) -> list[tuple[Tensor, Tensor]]:
        """Return the likelihood's tensor that follows the units of y, with their logarithm."""
        tensor, scaling = self._likelihood._log_unit(), self.units.targets
        if tensor is None or scaling is None:
            return []
        return [(tensor, (scaling.scale if tensor.dim() else scaling.scale[0]).log().to(tensor))]

    @torch.no_grad()
    def _enter(self) -> None:
        for boundary in self._trained:
            boundary.to_standard_units()
        likelihood = self._likelihood
        for tensor, log_unit in self._log_units():
            is_fitted = likelihood._fitted_log_spread() is not None
            is_kept = is_fitted and any(boundary.writes_outputs for boundary in self._trained)
            is_nearer = bool((tensor - log_unit).norm() < tensor.norm())
            if is_kept or is_nearer or likelihood._log_spread() is None:
                tensor.sub_(log_unit)
            if not is_kept:
                likelihood._initial_log_spread = float(tensor.mean())

    @torch.no_grad()
    def _leave(self) -> None:
        for boundary in self._boundaries.values():
            boundary.to_users_units()
        for tensor, log_unit in self._log_units():
            tensor.add_(log_unit)

    @contextmanager
    def standardised(self, has_started: Callable[[], bool]) -> Iterator[None]:
        """Within the block the model works in standard units, however the block ends.

        Unless training `has_started` by then, the model gets its earlier values back.
        """
        tensors = [p for boundary in self._boundaries.values() for p in boundary.parameters()]
        tensors += [tensor for tensor, _ in self._log_units()]
        before = [tensor.detach().clone() for tensor in tensors]
        initial = self._likelihood._initial_log_spread
        self._enter()
        try:
            yield
        except BaseException:
            self._leave()
            for tensor, values in zip(tensors, before, strict=True):
                if not has_started():
                    tensor.detach().copy_(values)
            raise
        finally:
            self._likelihood._initial_log_spread = initial
        with torch.no_grad():
            if not self._trials.survives(self.units, self._leave):
                raise ValueError(
                    "x and y must be in standard units for this model, as its trained layers could "
                    "not take their conversion. Standardise them, and fit a new model"
                )


def find_boundaries(
    model: nn.Module,
    likelihood: Likelihood,
    source: Source,
    replicas: Replicas,
    stored: StoredUnits | None,
) -> Boundaries | None:
    """Return None if the run needs no conversion. All the processes follow the first.

    A loader is read further only if its first rows are not standard, as those of sorted data may
    not be.
    """
    if isinstance(source, CrossFitSource):
        return None  # An estimator's network reads rows that have been encoded for it.
    stored = replicas.all_gather(stored)[0]
    if stored is not None and not stored:
        return None
    rows, reader = count_rows(source.example[0]), source.reader
    sample = sample_rows([source.example], 1)

    def read(batches: int) -> list[Pair]:
        assert reader is not None
        return sample_rows(itertools.islice(reader.read(), batches), batches)

    if reader and rows < _FEWEST_ROWS_TO_JUDGE:
        sample = read(_FEWEST_ROWS_TO_JUDGE)
    if replicas.all_gather(stored is None and _are_standard(joined(sample), likelihood))[0]:
        return None
    if reader:
        sample = read(min(source.steps * replicas.size, _MOST_BATCHES_TO_READ))
    if replicas.size > 1:
        device = row_tensors(sample)[0].device
        sample = replicas.all_gather(map_rows(Tensor.cpu, sample))[0]
        sample = map_rows(lambda tensor: tensor.to(device), sample)
    boundaries = Boundaries(model, likelihood, sample, stored)
    return boundaries if boundaries.state_dict() else None
