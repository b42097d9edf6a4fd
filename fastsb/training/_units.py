"""Measures the units of the data, and converts rows to standard ones.

`_boundaries.py` puts the conversion into the model's first and last layers.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fastsb import _compat
from fastsb.nn import Inputs, count_rows, map_rows, row_tensors, take_rows
from fastsb.training._row_hashes import Pair

# Training copes with a standard deviation in these ranges, and with a mean below their tops.
INPUT_RANGE, TARGET_RANGE = (0.05, 4.0), (0.1, 4.0)
FAR_RANGE = 0.02, 30.0  # Outside this range, training fails.
_MOST_SAMPLED_VALUES, _SAMPLED_ROWS = 1 << 18, (64, 512)
_SAMPLED_BATCHES, _FEWEST_ROWS_TO_CLIP = 16, 20
_LEAST_VARIATION = 0.1  # Without a shift, values that vary by less of their size are hard to learn.
_MOST_SIZE_RATIO = 10.0


class Scaling(NamedTuple):
    """A value in the user's units is `shift + scale * standard`. Both are float64, on the CPU."""

    shift: Tensor
    scale: Tensor

    def inverse(self) -> Self:
        return type(self)(-self.shift / self.scale, 1 / self.scale)

    def standardise(self, values: Tensor) -> Tensor:
        dtype = torch.promote_types(values.dtype, torch.float32)
        shift, scale = (part.to(values.device, dtype) for part in self)
        return (values - shift).div_(scale).to(values.dtype)


class Units(NamedTuple):
    """The conversions between the user's units and standard ones.

    Attributes:
        inputs: The scalings of some tensors of x, by their positions among those that have rows.
        targets: The scaling of y, if it needs one.
    """

    inputs: Mapping[int, Scaling]
    targets: Scaling | None

    def standard_inputs(self, x: Inputs) -> Inputs:
        positions = itertools.count()

        def convert(values: Tensor) -> Tensor:
            scaling = self.inputs.get(next(positions))
            return values if scaling is None else scaling.standardise(values)

        return map_rows(convert, x)

    def standard_pair(self, x: Inputs, y: Inputs) -> Pair:
        return self.standard_inputs(x), y if self.targets is None else self.targets.standardise(y)


class Columns:
    """The statistics of each column of a matrix."""

    def __init__(self, values: Tensor) -> None:
        values = values.detach().cpu().double()
        # An indicator, or a pixel at the edge of an image, is nearly always at its least value.
        self.is_sparse = (values == values.amin(0)).sum(0) > len(values) / 2
        if len(values) >= _FEWEST_ROWS_TO_CLIP:  # A mistyped value must not set a column's scale.
            count = 2 + len(values) // 200
            least, most = (values.topk(count, 0, top).values[-1] for top in (False, True))
            is_kept = self.is_sparse | (least == most)
            values = torch.where(is_kept, values, values.clamp(least, most))
        self.mean, self.varies = values.mean(0), values.amax(0) > values.amin(0)
        self.deviation = (values - self.mean).square().mean(0).sqrt()

    @property
    def root_mean_square(self) -> float:
        return float((self.mean.square() + self.deviation.square()).mean().sqrt())

    def are_within(self, limits: tuple[float, float]) -> bool:
        """Return whether the columns are within these limits.

        Values that are not finite, as in an attention mask, are no measurements.
        """
        is_large = self.deviation.maximum(self.mean.abs()) > limits[1]
        is_small = (self.deviation < limits[0]) & ~self.is_sparse
        return not (self.mean.isfinite().all() and (is_large | is_small).any())

    def are_far_from_standard(self) -> bool:
        """Return whether some column is huge, or most of them hardly vary for their size."""
        dense = self.deviation[~self.is_sparse]
        least = max(_LEAST_VARIATION * self.root_mean_square, FAR_RANGE[0] / 10)
        is_faint = len(dense) > 0 and bool(dense.median() < least)
        return is_faint or not self.are_within((0.0, FAR_RANGE[1]))

    def differ_in_size(self) -> bool:
        sizes = self.deviation.hypot(self.mean)[~self.is_sparse]
        return len(sizes) > 0 and bool(sizes.max() > _MOST_SIZE_RATIO * sizes.min())

    def own_scalings(self, *, centred: bool) -> Scaling:
        """Return a scale for each column, with a shift if it is `centred`.

        A sparse column may be far larger in new rows than it has been, so it is never magnified,
        and is reduced at least as much as the usual one of its kind.
        """
        sizes = self.deviation if centred else self.deviation.hypot(self.mean)
        others = sizes[self.is_sparse & self.varies]
        least = max(float(others.quantile(0.75)), 1.0) if len(others) else 1.0
        return Scaling(
            self.mean * centred, torch.where(self.is_sparse, sizes.clamp(min=least), sizes)
        )

    def common_scaling(self, *, centred: bool) -> Scaling:
        """Return one scale for all the columns, with a shift for each if it is `centred`."""
        if not centred:
            scale = self.root_mean_square or 1.0
            return Scaling(self.mean.new_zeros(1), self.mean.new_full((1,), scale))
        scale = float(self.deviation.square().mean().sqrt()) if self.varies.any() else 1.0
        return Scaling(self.mean, torch.full_like(self.mean, scale))

    def describe(self) -> str:
        """Name the column that is furthest from the standard."""
        sizes = self.deviation.maximum(self.mean.abs()).clamp(min=1)
        sizes = sizes.maximum(torch.where(self.is_sparse, 1, 1 / self.deviation))
        worst = int(sizes.argmax())
        return f"mean {self.mean[worst]:.3g} and standard deviation {self.deviation[worst]:.3g}"


def _shapes(pair: Pair) -> list[torch.Size]:
    return [tensor.shape[1:] for tensor in row_tensors(pair)]


def sample_rows(pairs: Iterable[Pair], batches: int) -> list[Pair]:
    """Return an even sample of `batches` batches, without those unlike the first in shape.

    Rows of different batches stay apart, as a model may rely on how a loader groups them.
    """
    kept, stride, most = list[Pair](), 1, 1
    for number, pair in enumerate(pairs):
        rows = count_rows(pair[0])
        if not kept:
            size = max(sum(shape.numel() for shape in _shapes(pair)), 1)
            wanted = min(max(_MOST_SAMPLED_VALUES // size, _SAMPLED_ROWS[0]), _SAMPLED_ROWS[1])
            count = min(batches, max(_SAMPLED_BATCHES, _SAMPLED_ROWS[0] // rows))
            stride, most = batches // count, -(-wanted // count)
        if number % stride == 0 and (not kept or _shapes(pair) == _shapes(kept[0])):
            chosen = torch.arange(0, rows, max(rows // most, 1), device="cpu")
            kept.append((take_rows(pair[0], chosen), take_rows(pair[1], chosen)))
    # Only tensors can be joined for the statistics.
    return kept if len(row_tensors(kept[0])) == len(_compat.tree_leaves(kept[0])) else kept[:1]


def joined(pairs: Sequence[Pair]) -> Pair:
    return pairs[0] if len(pairs) == 1 else map_rows(lambda *parts: torch.cat(parts), *pairs)
