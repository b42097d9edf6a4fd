"""Warnings about data that an estimator takes, but that its answers cannot be trusted on."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from fastsb._warnings import warn
from fastsb.estimators._predictor import Predictor
from fastsb.tabular import (
    AS_ASKED,
    Column,
    Features,
    Table,
    distinct_texts,
    first_true,
    is_blank,
    shorten,
)

_MOST_NAMED = 5
_FAR_SHARE = 0.5  # A value is far if it lies this share of the training range beyond either end.
_NEW_BLANK = "is blank, as it never was in training,"
_UNRELIABLE_NOTE = "their predictions may be far off, and too confident"
_WIDENED = "their predictions are less accurate, and their uncertainty is raised to suit"
_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|subject|patient|person|participant|user|customer))|.*[a-z]I[Dd]"
)
_FEWEST_IDS, _INSPECTED_ROWS, _INSPECTED_COLUMNS = 20, 20_000, 10


def warn_of_ignored(columns: Sequence[Column]) -> None:
    if ignored := [c for c in columns if not c.used and c.note != AS_ASKED]:
        named = ", ".join(f"{c.name!r} ({c.note})" for c in ignored[:_MOST_NAMED])
        more = f" and {len(ignored) - _MOST_NAMED:,} more" * (len(ignored) > _MOST_NAMED)
        warn(f"fit ignores {len(ignored):,} of {len(columns):,} columns: {named}{more}")


def _is_repeating_id(x: np.ndarray, k: int, name: str) -> bool:
    """Return whether a column identifies subjects that have several rows.

    Its name may show that. So may values that recur about equally often, if two other columns never
    change within one value, as sex and year of birth do not.
    """
    _, first, codes, counts = np.unique(x[:, k], True, True, True)
    if _ID_NAME.fullmatch(name):
        return True
    fixed = (x == x[first][codes]).all(0) & (x != x[0]).any(0)
    return bool(fixed.sum() >= 3 and counts.std() < 0.6 * counts.mean())


def warn_of_repeating_ids(table: Table, x: np.ndarray, columns: Sequence[Column]) -> None:
    x, id_columns = x[:_INSPECTED_ROWS], []
    for k, column in enumerate(columns):
        whole = column.kind != "date" and not (x[:, k] % 1).any()
        if whole and _FEWEST_IDS <= len(pd.unique(x[:, k])) <= len(x) / 1.5:
            id_columns.append((not _ID_NAME.fullmatch(column.name), k, column.name))
    for _, k, name in sorted(id_columns)[:_INSPECTED_COLUMNS]:
        if _is_repeating_id(x, k, name):
            remedy = f"--group {name}" if table.in_file else "it as groups="
            return warn(
                f"column {name!r} looks like the id of a subject with several rows, so the scores "
                f"and the intervals hold only for known subjects; for new ones, pass {remedy}"
            )


def warn_of_remote_targets(table: Features, y: np.ndarray, is_remote: np.ndarray) -> None:
    if is_remote.any():
        row, rest = first_true(is_remote), y[~is_remote]
        warn(
            f"the target {table.target.name or 'y'!r} is far from all its other values in "
            f"{is_remote.sum():,} of {len(y):,} rows: row {table.frame.index[row]} has {y[row]:g}, "
            f"and the others lie between {rest.min():g} and {rest.max():g}. They count in the "
            "mean; correct them if they are mistakes"
        )


def _levels(
    table: Table, i: int, column: Column, codes: np.ndarray
) -> Iterator[tuple[np.ndarray, str]]:
    if codes.all():
        return
    values, index = distinct_texts(table, i, column.verbatim)
    seen = {*column.rare}
    new = np.array([value not in seen for value in values])[index] & (codes == 0)
    blank = np.array([*map(is_blank, values)])[index]
    yield new & blank, _NEW_BLANK
    if (row := first_true(new & ~blank)) >= 0:
        example = shorten(values[index[row]])
        yield new & ~blank, f"has a level that fit did not learn, such as {example},"


def _shown(value: float, column: Column) -> str:
    if column.kind == "date":
        return str(np.datetime64(int(np.floor(value + 1e-6)), "D"))
    return f"{value:.6g}"


def familiar_bounds(low: float, high: float) -> tuple[float, float]:
    """Return the values beyond which a column with that training range is far outside it."""
    reach = _FAR_SHARE * (high - low) + 1e-6 * max(abs(low), abs(high)) * (low == high)
    return low - reach, high + reach


def _amounts(
    table: Table, i: int, column: Column, values: np.ndarray, bounds: tuple[float, float]
) -> Iterator[tuple[np.ndarray, str]]:
    (low, high), (least, most) = bounds, familiar_bounds(*bounds)
    if (far := (values < np.float64(least)) | (values > np.float64(most))).any():
        seen = f"{_shown(low, column)} to {_shown(high, column)}"
        yield far, f"is far outside its training range, {seen},"
    if column.zoned is not None:
        change = "has a time zone, but had none in training, where times counted as UTC,"
        if column.zoned:
            change = "has no time zone, unlike in training, and is read as UTC"
        yield ~pd.isna(values) & (table.zoned(i) != column.zoned), change


def warn_of_unfamiliar(
    table: Table, columns: dict[int, Column], values: Sequence[np.ndarray], predictor: Predictor
) -> None:
    """Warn of values that training did not see.

    `columns` maps positions in `table` to the used columns, and `values` holds their cells.
    """
    ranges = (encoder := predictor.encoder).ranges()
    for k, ((i, column), cells) in enumerate(zip(columns.items(), values, strict=True)):
        if column.kind == "category":
            findings = [*_levels(table, i, column, cells)]
        else:
            findings = [] if k in encoder.layout.with_missing else [(np.isnan(cells), _NEW_BLANK)]
            findings += _amounts(table, i, column, cells, ranges[k])
        for rows, finding in findings:
            if rows.any():
                unknown = column.kind == "category" or finding == _NEW_BLANK
                widened = unknown and predictor.blanks is not None and predictor.blanks.watched[k]
                warn(
                    f"column {column.name!r} {finding} in {rows.sum():,} of {len(table):,} rows, "
                    f"from row {table.frame.index[first_true(rows)]}; "
                    f"{_WIDENED if widened else _UNRELIABLE_NOTE}"
                )
