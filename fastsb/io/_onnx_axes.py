"""Decides which axes of an exported graph's inputs may be declared free.

torch.export records the conditions on the sizes under which its trace holds, and ONNX drops them.
So the graph is compared with the model at a few other sizes, and at the nearest sizes that break
each condition. An axis stays free if some of those sizes agree, and none differs.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from fastsb.io._onnx_trials import Outcome, Shapes, Trials

if TYPE_CHECKING:
    from sympy import Expr, Symbol  # type: ignore[import-untyped]

# An axis is the number of an input, and the number of one of its dimensions.
Axis = tuple[int, int]
Sizes = dict["Symbol", int]

_TRIAL_ROWS = 3
_NEAR_SIZES = 16  # Conditions are tested at every size this close to 0 or to the example's.
_MAX_SIZE = 2**30
# These sizes are tried where the exporter has taken a size for a constant, which hides any branch
# on it.
_LARGE_SIZES = 33, 258, 2049, 8194


class AxisCheck:
    """The sizes of the inputs, as expressions of the exporter's symbols.

    Args:
        trials: They run the model and the graph at other sizes.
        shapes: The expression of each axis of each input.
        conditions: What the exporter assumed of the symbols.
        is_lowered: Whether the graph is of plain layers, which were fitted to the example's size
            and lack the model's own checks of it.

    Attributes:
        ties: The symbols that the graph must hold equal to others, besides those that are shared.
    """

    def __init__(
        self,
        trials: Trials,
        shapes: Sequence[Sequence["Expr"]],
        conditions: Sequence["Expr"],
        *,
        is_lowered: bool,
    ) -> None:
        self._trials, self._is_lowered = trials, is_lowered
        self._axes = {
            (i, k): size for i, shape in enumerate(shapes) for k, size in enumerate(shape) if k
        }
        self._batch = [*dict.fromkeys(shape[0] for shape in shapes if shape[0].is_Symbol)]
        self._example: Sizes = {
            size: trials.shapes[i][k]
            for i, shape in enumerate(shapes)
            for k, size in enumerate(shape)
            if size.is_Symbol
        }
        self._conditions = [c for c in conditions if c.free_symbols <= self._example.keys()]
        self._rows = trials.shapes[0][0]
        self.ties: dict[Symbol, Symbol] = {}

    def _shapes(self, changes: dict[Axis, int], rows: int) -> Shapes:
        return tuple(
            (rows, *(changes.get((i, k), size) for k, size in enumerate(shape) if k))
            for i, shape in enumerate(self._trials.shapes)
        )

    def _changes(self, sizes: Sizes) -> dict[Axis, int]:
        """Return the axes whose size is not the example's when some symbols have these values."""
        changed = {a: size for a, size in self._axes.items() if size.free_symbols & sizes.keys()}
        return {
            axis: max(int(size.subs(self._example | sizes)), 1) for axis, size in changed.items()
        }

    def _holds(self, condition: "Expr", sizes: Sizes) -> bool:
        from sympy import Integer

        values = {symbol: Integer(size) for symbol, size in (self._example | sizes).items()}
        try:
            return bool(condition.xreplace(values))
        except (ArithmeticError, AssertionError, TypeError):  # A divisor may have become zero.
            return False

    def _breaking_sizes(self, symbols: Sequence["Symbol"]) -> list[int]:
        """Return the nearest sizes on either side of the example's that break each condition."""
        from sympy import Number

        size, breaking = self._example[symbols[0]], set[int]()
        usual = {
            *range(1, _NEAR_SIZES),
            *range(size - _NEAR_SIZES, size + _NEAR_SIZES),
            *(2**k for k in range(31)),
        }
        for condition in self._conditions:
            if not condition.free_symbols & {*symbols}:
                continue
            numbers = [abs(int(number)) for number in condition.atoms(Number) if number.is_finite]
            candidates = sorted(usual | {number + k for number in numbers for k in (-1, 0, 1)})
            above = [n for n in candidates if size < n <= _MAX_SIZE]
            for side in (above, [n for n in reversed(candidates) if 0 < n < size]):
                broken = (n for n in side if not self._holds(condition, dict.fromkeys(symbols, n)))
                breaking.add(next(broken, size))
        return sorted(breaking - {size})

    def _is_pinned(self, symbol: "Symbol") -> bool:
        """Return True if the trace holds only at the example's size, as after `len` or an LSTM."""
        size = self._example[symbol]
        bounds = symbol >= size, symbol <= size
        return all(bound in self._conditions for bound in bounds)

    def _fault(self, shapes: Shapes, *, is_required: bool) -> str | None:
        """Return what is wrong at these shapes. If they are not required, they may be skipped."""
        where = " and ".join(map(str, shapes))
        if not self._trials.is_affordable(shapes):
            if is_required and self._trials.model_takes(shapes):
                return f"the traced path ends before {where}, which is too large to try"
            return None
        outcome = self._trials.compare(shapes)
        if outcome is Outcome.DIFFERS:
            return f"the graph differs from the model at {where}"
        return f"the graph fails at {where}" if outcome is Outcome.GRAPH_FAILS else None

    def batch_fault(self) -> str | None:
        """Return why the number of rows cannot be free, or None if it can."""
        if not self._batch:
            return "the model reads it as a Python number, as len(x) does and x.shape[0] does not"
        breaking = self._breaking_sizes(self._batch)
        others = [1, 2, *(2 * rows for rows in breaking if rows > self._rows)]
        if any(map(self._is_pinned, self._batch)):
            others += _LARGE_SIZES
        for rows in (*breaking, *others):
            if fault := self._fault(self._shapes({}, rows), is_required=rows in breaking):
                return fault
        return None

    def _sizes_to_try(self, symbols: list["Symbol"]) -> Iterator[tuple[Sizes, bool]]:
        """Yield values for symbols that change together, and whether the trial is required."""
        example = {symbol: self._example[symbol] for symbol in symbols}
        yield {symbol: size + 1 for symbol, size in example.items()}, False
        yield {symbol: 2 * size for symbol, size in example.items()}, False
        if len(symbols) == 1:
            for size in (example[symbols[0]] // 2, 3 * example[symbols[0]] // 2 + 3, 1):
                yield {symbols[0]: max(size, 1)}, False
            for size in _LARGE_SIZES if self._is_pinned(symbols[0]) else ():
                yield {symbols[0]: size}, False
        for size in self._breaking_sizes(symbols):
            yield dict.fromkeys(symbols, size), len(symbols) == 1
            if size > max(example.values()) + 1:  # Two paths often agree where they meet.
                yield dict.fromkeys(symbols, 2 * size), False

    def _takes_other_sizes(self, axis: Axis, rows: int) -> bool:
        """Return False if the model itself needs about this size, as for a layer's width."""
        sizes = {(i, k): self._trials.shapes[i][k] for i, k in self._axes}
        alike = [other for other in sizes if sizes[other] == sizes[axis]]
        return any(
            self._trials.model_takes(self._shapes(dict.fromkeys(axes, size), rows))
            for axes in {(axis,), tuple(alike)}
            for size in (sizes[axis] // 2, 2 * sizes[axis])
            if size > 1
        )

    def _try_together(
        self, symbols: list["Symbol"], rows: int, confirmed: set["Symbol"]
    ) -> str | None:
        """Try other sizes for symbols that change together, add them to `confirmed`, and return any
        fault.

        An empty fault needs no warning.
        """
        for sizes, is_required in self._sizes_to_try(symbols):
            changed = {symbol for symbol in symbols if sizes[symbol] != self._example[symbol]}
            shapes = self._shapes(self._changes(sizes), rows)
            if fault := self._fault(shapes, is_required=is_required):
                return fault
            if not self._trials.is_affordable(shapes):
                continue
            if self._trials.compare(shapes) is Outcome.AGREES:
                confirmed |= changed
                continue
            # Plain layers may pick their inputs by position, and so accept too large a tensor.
            is_larger = all(sizes[symbol] > self._example[symbol] for symbol in symbols)
            if self._is_lowered and is_larger and self._trials.graph_takes(shapes):
                return ""
        return None

    def _try_apart(self, symbol: "Symbol", rows: int) -> str | None:
        """Try unequal sizes for the axes that the exporter has assumed to be equal."""
        axes = [axis for axis, size in self._axes.items() if symbol in size.free_symbols]
        for i, k in axes if len(axes) > 1 and symbol not in self.ties.values() else ():
            shapes = self._shapes({(i, k): self._trials.shapes[i][k] + 1}, rows)
            if self._trials.compare(shapes) is Outcome.DIFFERS:
                return self._fault(shapes, is_required=False)
        return None

    def _tied(self) -> "AxisCheck":
        """Return the check for a graph in which the example's equal lengths must stay equal."""
        tied, first = copy.copy(self), dict[tuple[int, int], "Symbol"]()
        tied.ties = {}
        for (_, k), size in self._axes.items():
            if (
                size.is_Symbol
                and (other := first.setdefault((k, self._example[size]), size)) != size
            ):
                tied.ties[size] = other
        tied._axes = {axis: size.xreplace(tied.ties) for axis, size in self._axes.items()}
        tied._conditions = [condition.xreplace(tied.ties) for condition in self._conditions]
        tied._example = {s: size for s, size in self._example.items() if s not in tied.ties}
        return tied

    def fixed_axes(self, *, has_free_batch: bool) -> dict[Axis, str]:
        """Return the axes past the first that must be fixed, each with the reason.

        The reason is empty if the model has no use for another size either.
        """
        rows = _TRIAL_ROWS if has_free_batch else self._rows
        fixed = self._fixed_axes(rows)
        # A graph that is wrong for a mask of another length than its ids may be right otherwise.
        if any(fixed.values()) and (tied := self._tied()).ties:
            fewer = tied._fixed_axes(rows)
            if len(fewer) < len(fixed):
                self.ties, fixed = tied.ties, fewer
        return fixed

    def _fixed_axes(self, rows: int) -> dict[Axis, str]:
        symbols = [symbol for symbol in self._example if symbol not in self._batch]
        sizes = dict.fromkeys(self._example[symbol] for symbol in symbols)
        alike = [[symbol for symbol in symbols if self._example[symbol] == n] for n in sizes]
        faults, confirmed = dict["Symbol", str](), set["Symbol"]()
        for symbol in symbols:
            fault = self._try_together([symbol], rows, confirmed)
            if (fault := self._try_apart(symbol, rows) if fault is None else fault) is not None:
                faults[symbol] = fault
        for group in dict.fromkeys(map(tuple, [*alike, symbols])):
            free = [symbol for symbol in group if symbol not in faults]
            # A layer's width would make the model refuse every trial of the others.
            free = [symbol for symbol in free if symbol in confirmed or not self._is_pinned(symbol)]
            if len(free) > 1 and (fault := self._try_together(free, rows, confirmed)) is not None:
                faults |= dict.fromkeys(free, fault)
        fixed = {}
        for axis, size in self._axes.items():
            if size.free_symbols and size.free_symbols <= confirmed - faults.keys():
                continue
            fixed[axis] = next((faults[s] for s in size.free_symbols if faults.get(s)), "")
            if not fixed[axis] and self._takes_other_sizes(axis, rows):
                fixed[axis] = "no other size could be confirmed"
        return fixed
