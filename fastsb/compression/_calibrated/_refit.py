"""Refits the readers of a pruned model by least squares, one after another.

Each is fitted to the original's residual sum from the inputs that the pruned model gives it, so it
also repairs the errors of earlier layers. The model runs only once on each batch: its recorded
graph stops before each reader, and waits in the store until that reader has its new weights.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from fastsb._structure import Axis, Replay, Value, record
from fastsb.compression._calibrated._elimination import cholesky, mean_square
from fastsb.compression._calibrated._products import add_squares, symmetric, times_transposed
from fastsb.compression._calibrated._readers import Reader, Regression, by_position, regression
from fastsb.compression._calibrated._rows import Batches
from fastsb.compression._calibrated._statistics import skip_in_own_units
from fastsb.compression._calibrated._store import Store

# A ridge pulls the weights towards those that the layer had. These are its strengths, as shares of
# the inputs' mean square. A quarter of the positions choose one, so that few rows do not overfit.
_RIDGES, _CHECKING_PARTS = (1e-3, 1e-2, 1e-1, 1.0, 1e2), 4


class _NormalEquations:
    """Sums for the change of a reader's weights, apart for the positions that check the ridge."""

    def __init__(self, target_regression: Regression) -> None:
        self._regression, self._start = target_regression, target_regression.matrices()
        groups, outputs, inputs = self._start.shape
        self._squares = self._start.new_zeros(2, groups, inputs, inputs)
        self._products = self._start.new_zeros(2, groups, inputs, outputs)

    def add(self, rows: Tensor, targets: Tensor, weights: Tensor, checks: Tensor) -> None:
        for part, is_own in enumerate((~checks, checks)):
            roots = weights[is_own].sqrt()[:, None]
            weighted_inputs = rows[:, is_own] * roots
            add_squares(self._squares[part], weighted_inputs)
            self._products[part] += times_transposed(
                weighted_inputs.mT, (targets[:, is_own] * roots).mT
            )

    def solve(self) -> Tensor:
        squares, matrices = symmetric(self._squares), self._start.clone()
        errors = self._products - squares @ matrices.mT
        used = squares.sum(0).diagonal(0, 1, 2).any(0).nonzero()[:, 0]
        if not len(used):
            return matrices
        if len(used) < squares.shape[2]:
            squares, errors = squares[:, :, used][..., used], errors[:, :, used]

        def change(squares: Tensor, errors: Tensor, ridge: float) -> Tensor:
            added = ridge * mean_square(squares, self._regression.has_constant)
            return torch.cholesky_solve(errors, cholesky(squares, added))

        best, least = _RIDGES[-1], torch.inf
        for ridge in _RIDGES:
            correction = change(squares[0], errors[0], ridge)
            loss = float(
                (correction * (times_transposed(squares[1], correction.mT) - 2 * errors[1])).sum()
            )
            if loss > least:
                break
            best, least = ridge, loss
        matrices[..., used] += change(squares.sum(0), errors.sum(0), best).mT
        return matrices


def _renamed(reader: Reader, paths: Mapping[str, str]) -> Reader:
    """Return the reader with the paths that its modules have now that blocks have been removed."""
    return reader._replace(
        path=paths[reader.path],
        norm=None if reader.norm is None else paths[reader.norm],
        scales=tuple((paths[path], name) for path, name in reader.scales),
        skip=tuple((paths[path], side) for path, side in reader.skip if path in paths),
    )


@torch.no_grad()
def refit(
    model: nn.Module,
    readers: Sequence[Reader],
    paths: Mapping[str, str],
    entries: Mapping[Axis, Tensor],
    batches: Batches,
    store: Store,
    step: Callable[[], object],
) -> None:
    """Refit the pruned model's layers by least squares, one after another.

    Args:
        model: The pruned model, whose attention modules are open.
        readers: The original model's readers, under whose paths the store has the targets.
        paths: The new path of each module that is left.
        entries: Which of each axis's entries stayed.
    """
    alive = {r.path: (r, _renamed(r, paths)) for r in readers if r.path in paths and r.runs_once}
    alive = {path: pair for path, pair in alive.items() if bool(pair[0].skip) == bool(pair[1].skip)}
    if not alive:
        return
    last = [*alive.values()][-1][1].path
    replays, stops = list[Replay](), list[dict[str, tuple[int, list[Value]]]]()
    for number, x in enumerate(batches):
        recording, layer_regressions = record(model, x, until=last), {}
        for path, (_, reader) in alive.items():
            if calls := recording.calls.get(reader.path):
                skip = [getattr(recording.calls[where][0], side) for where, side in reader.skip[:1]]
                layer_regressions[path] = (
                    calls[0].operations.start,
                    [cast(Value, calls[0].state), *skip],
                )
        needed = {value: stop for stop, values in layer_regressions.values() for value in values}
        replays.append(Replay(model, recording, needed))
        stops.append(layer_regressions)
        store["state", number] = replays[-1].first_state(recording)
    for path, (_, reader) in alive.items():
        equations = _NormalEquations(fitted := regression(model, reader))
        kept = entries.get(Axis(path, "weight", 1 - reader.input_axis))
        if kept is not None and fitted.is_transposed:
            taps = cast(Tensor, fitted.layer.weight)[0, 0].numel()
            kept = kept.repeat(fitted.groups).repeat_interleave(taps)
        for number, (replay, layer_regressions) in enumerate(zip(replays, stops, strict=True)):
            if path not in layer_regressions or (stored := store[path, number]) is None:
                continue
            replay.advance(state := store["state", number], layer_regressions[path][0])
            store["state", number] = state
            x, *skipped = (state[replay.numbers[value]] for value in layer_regressions[path][1])
            positions, weights, targets = stored
            targets = targets if kept is None else targets[:, kept.to(targets.device)]
            if skipped and not fitted.is_transposed:
                rows = by_position(fitted.layer, skipped[0])[positions]
                targets = targets - skip_in_own_units(model, reader, rows)
            # The positions of a row are neighbours, and mostly fall on one side.
            part = torch.arange(len(positions), device=positions.device) * _CHECKING_PARTS
            checks = part // max(len(positions), 1) == number % _CHECKING_PARTS
            equations.add(fitted.rows(x, positions), fitted.grouped(targets), weights, checks)
        fitted.assign(equations.solve())
        step()
