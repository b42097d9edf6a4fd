"""What tells two models apart whose tensors have the same names and shapes.

Classes and attributes show a prior, a dropout rate or an activation module. The outputs on a few
rows show what only the code of a `forward` holds.
"""

from types import UnionType

import torch
from torch import nn

from fastsb import _compat
from fastsb._attributes import Plain, as_plain, is_from, own_attributes
from fastsb._structure import disagreement
from fastsb.functional import without_autocast
from fastsb.nn import (
    AnnealedModule,
    Inputs,
    call,
    count_rows,
    inference,
    main_output,
    needs_num_samples,
    row_tensors,
    unwrapped,
)

PROBE_ROWS, _PROBE_OUTPUTS = 9, 16
# This share of the largest output is above the rounding of another device, or of TF32.
_TOLERANCE = 0.02


def classes(root: nn.Module) -> dict[str, str]:
    """Return the class names of torch's layers.

    Any other class may be renamed and remain the same model.
    """
    layers = {name: m for name, m in root.named_modules() if is_from(m, "torch.nn.modules.")}
    return {name: type(m).__name__ for name, m in layers.items() if not _compat.children(m)}


def _is_plain(value: object, kinds: type | UnionType) -> bool:
    parts = value if isinstance(value, tuple | list) else [value]
    return len(parts) <= 16 and all(isinstance(part, kinds) for part in parts)


def _spelling(value: Plain) -> str:
    """Return a value as text that is the same for 1 and 1.0, and for a list and a tuple."""
    if isinstance(value, list):
        return f"({', '.join(map(_spelling, value))})"
    return repr(value).removesuffix(".0") if isinstance(value, float) else repr(value)


def attributes(root: nn.Module, *, annealed: bool, users: bool = True) -> dict[str, str]:
    """Return the plain settings of every module.

    Text in a user's own module is left out, as it is often a path or a run's name.
    """
    settings = {}
    for prefix, module in root.named_modules():
        known = is_from(module, "torch.nn.modules.", "fastsb.")
        if not known and (not users or is_from(module, "torch.")):
            continue
        values = {name: v for name, v in own_attributes(module).items() if not name.startswith("_")}
        if isinstance(module, AnnealedModule):
            values |= module._identity() | ({} if annealed else {"temperature": module.temperature})
        kinds = int | float | str | None if known else int | float
        for name, value in values.items():
            if _is_plain(value, kinds):
                settings[f"{prefix}.{name}"] = _spelling(as_plain(value))
    return settings


def outputs(model: nn.Module, rows: Inputs) -> list[list[float]]:
    """Return the outputs of a plain call in eval(), or nothing if the model has no such call that
    is repeatable.
    """
    model = unwrapped(model)
    if needs_num_samples(model):
        return []
    with inference(model, None), without_autocast(row_tensors(rows)[0]):
        first, second = (main_output(call(model, rows)) for _ in range(2))
    if not first.numel() or not torch.equal(first, second):
        return []
    values, count = first.flatten(), count_rows(rows)
    values = values.view(count, -1) if len(values) % count == 0 else values[None]
    return values[:, :_PROBE_OUTPUTS].double().tolist() if bool(values.isfinite().all()) else []


def same_outputs(saved: list[list[float]], present: list[list[float]]) -> bool:
    """Compare two models' outputs by the median row, since rounding can change the winner of a
    block in a few rows.
    """
    if not saved or not present:
        return True
    if [*map(len, saved)] != [*map(len, present)]:
        return False
    old, new = (torch.tensor(rows, dtype=torch.float64, device="cpu") for rows in (saved, present))
    return not disagreement([new], [old], _TOLERANCE)
