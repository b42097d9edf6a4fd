"""Matches the columns of a table without a header to a model's, by their positions."""

from collections.abc import Sequence

from fastsb.tabular._columns import Column
from fastsb.tabular._table import Table, positional_name, shorten


def _feature_positions(table: Table, features: Sequence[Column], others: set[int]) -> list[int]:
    """Return where the features are, given that the columns `others` are none of them."""
    width, count = len(table.names), len(features)
    training_width = features[0].table_width

    def is_empty(i: int) -> bool:
        return table.texts(i, verbatim=True).null_count == len(table)

    if width == training_width:
        positions = [column.position or 0 for column in features]
        # The features alone would be as wide, if an empty column stood before or after them.
        used = {column.position for column in features if column.used}
        padding = [i for i in (0, width - 1) if i in used and width == count + 1 and is_empty(i)]
        if padding and not any(is_empty(i) for i in range(width) if i not in positions):
            raise ValueError(
                f"the table has no header and its column {padding[0] + 1} is empty, so it is not "
                "clear whether it holds the target; remove that column if it is none of the "
                "model's, or else add a header"
            )
        return positions
    positions = [i for i in range(width) if i not in others]
    if len(positions) == count:
        placed = zip(positions, features, strict=True)
        if all(is_empty(i) for i, column in placed if column.note == "empty"):
            return positions
    whole = f", or all {training_width} of its training table" if training_width else ""
    names = ", ".join(repr(column.name) for column in features[:12]) + ", ..." * (count > 12)
    raise ValueError(
        f"a table without a header must have the model's {count} input columns in order "
        f"({names}){whole}; got {len(positions)} columns that do not match. Add a header, or "
        "arrange the columns as in training"
    )


def _check_some_name_matches(table: Table, features: Sequence[Column]) -> None:
    """Refuse a file that shares no name with the model: it or the training table had no header."""
    used = [column for column in features if column.used]
    if not (table.in_file and used) or any(table._positions_of(c.name) for c in features):
        return
    remedy = "if that is data,"
    if all(column.name == positional_name(column.position or 0) for column in features):
        remedy = "the model's columns are named by position, so remove any header and"
    names = ", ".join(map(shorten, table.names[:3]))
    raise ValueError(
        f"the model's column {used[0].name!r} is not in the table, nor is any other: its first row "
        f"starts with {names}; {remedy} pass --no-header (header=False)"
    )


def match_columns(
    table: Table,
    features: Sequence[Column],
    targets: Sequence[Column] = (),
    *,
    others: Sequence[str] = (),
) -> Table:
    """Return the table with a model's names for its columns, if it has no header of its own.

    It must have all the columns of the training table, or only the `features`, in their order.
    `others` names further columns that the user has pointed out as the target or the weight.
    """
    if not features:
        return table
    if table.has_header:
        _check_some_name_matches(table, features)
        return table
    pointed_out = {i for name in others for i in table._positions_of(name)}
    positions = _feature_positions(table, features, pointed_out)
    names = dict(zip(positions, (column.name for column in features), strict=True))
    if len(table.names) == features[0].table_width:
        names |= {column.position or 0: column.name for column in targets}
    return table._renamed(names)
