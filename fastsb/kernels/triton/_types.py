"""The types in a kernel's signature. Pointers are to contiguous tensors."""

from typing import NamedTuple

import torch
import triton.language as tl

from fastsb._types import Untyped

Floats: Untyped = tl.pointer_type(tl.float32)
Aligned: Untyped = tl.pointer_type(
    tl.float32
)  # The address is aligned to 16 bytes, which allows wide loads.
# The address is aligned, and the dtype is the one that the variant multiplies.
Operands: Untyped = tl.pointer_type(tl.float32)
Doubles: Untyped = tl.pointer_type(tl.float64)
Ints: Untyped = tl.pointer_type(tl.int32)
Longs: Untyped = tl.pointer_type(tl.int64)
Padded: Untyped = tl.dtype("int32")  # The value is a multiple of 16.

_NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.int32: "i32",
    torch.int64: "i64",
}
_DTYPES = {name.replace("i", "int"): dtype for dtype, name in _NAMES.items()}


class Argument(NamedTuple):
    name: str
    type: str
    dtype: torch.dtype | None  # For a pointer, this is the dtype of its tensor.
    unit: int  # The address or the value is a multiple of this.


def describe_argument(name: str, kind: Untyped, operands: torch.dtype) -> Argument:
    unit = 16 if kind is Aligned or kind is Operands or kind is Padded else 1
    if not kind.is_ptr():
        return Argument(name, kind.name.replace("int", "i"), None, unit)
    dtype = operands if kind is Operands else _DTYPES[kind.element_ty.name]
    return Argument(name, f"*{_NAMES[dtype]}", dtype, unit)
