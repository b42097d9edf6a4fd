"""Small floating-point formats, and weights packed in them. See docs/how-it-works/formats.md."""

import math
import zlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

MOST_PRECISION = 23
_EXPONENT, _MOST_EXPONENT = 3, 8


class FloatFormat(NamedTuple):
    """A floating-point format like IEEE 754's, without infinities and NaN.

    It has a sign, `exponent` bits and `precision` bits of fraction. The largest binade starts at
    2^`top`. Each `group` of rows shares one row of the index.
    """

    exponent: int
    precision: int
    top: int
    group: int

    @property
    def bits(self) -> int:
        return 1 + self.exponent + self.precision

    @property
    def bottom(self) -> int:
        """Return the exponent below which values are subnormal."""
        return self.top - (2**self.exponent - 2)


def precision_for(variance: float) -> int:
    """Return the least t whose unit round-off, 2^-(t + 1), is below the mean posterior variance."""
    return next((t for t in range(MOST_PRECISION) if 2.0 ** -(t + 1) < variance), MOST_PRECISION)


def choose_format(weight: Tensor, precision: int, group: int) -> FloatFormat:
    """Return a format with three exponent bits, or with as many more as keep three quarters of the
    weights normal.
    """
    sizes = np.abs(_array(weight[weight != 0]))
    if not sizes.size:
        return FloatFormat(_EXPONENT, precision, 0, group)
    top, low = (math.frexp(value)[1] - 1 for value in (sizes.max(), np.quantile(sizes, 0.25)))
    exponent = min(max(_EXPONENT, (top - low + 1).bit_length()), _MOST_EXPONENT)
    return FloatFormat(exponent, precision, top, group)


def _array(values: Tensor) -> np.ndarray:
    return values.detach().cpu().double().numpy()


def _encode(values: np.ndarray, form: FloatFormat) -> np.ndarray:
    """Round to the nearest code. A fraction that rounds up carries into the exponent."""
    sizes = np.abs(values)
    binade = np.frexp(np.maximum(sizes, 2.0**form.bottom))[1].astype(np.int64) - 1
    steps = np.rint(np.ldexp(sizes, form.precision - binade)).astype(np.int64)
    sign = 1 << (form.bits - 1)
    codes = np.minimum(((binade - form.bottom) << form.precision) + steps, sign - 1)
    return codes | np.where((values < 0) & (codes > 0), sign, 0)


def _decode(codes: np.ndarray, form: FloatFormat) -> np.ndarray:
    sign = 1 << (form.bits - 1)
    above = np.maximum(((codes & (sign - 1)) >> form.precision) - 1, 0)
    steps = (codes & (sign - 1)) - (above << form.precision)
    sizes = np.ldexp(steps.astype(np.float64), above + form.bottom - form.precision)
    return np.where(codes & sign, -sizes, sizes)


def quantise(weight: Tensor, form: FloatFormat) -> Tensor:
    return torch.from_numpy(_decode(_encode(_array(weight), form), form)).to(weight)


def pack(weight: Tensor, form: FloatFormat) -> tuple[Tensor, Tensor]:
    """Return the deflated bitmap of the positions that hold a weight, and those weights' codes."""
    values = _array(weight).reshape(len(weight) // form.group, form.group, -1)
    present = (values != 0).any(1, keepdims=True)
    codes = _encode(values[np.broadcast_to(present, values.shape)], form)
    bits = np.unpackbits(codes.astype(">u4").view(np.uint8)).reshape(-1, 32)[:, 32 - form.bits :]
    index = np.frombuffer(zlib.compress(np.packbits(present).tobytes(), 9), np.uint8)
    return torch.from_numpy(index.copy()), torch.from_numpy(np.packbits(bits))


def unpack(index: Tensor, packed: Tensor, shape: torch.Size, form: FloatFormat) -> Tensor:
    """Undo `pack`. It raises ValueError unless the parts fit each other and `shape`."""
    sound = 1 <= form.exponent <= _MOST_EXPONENT and 0 <= form.precision <= MOST_PRECISION
    if not (sound and -150 < form.top < 128 and form.group > 0 and shape[0] % form.group == 0):
        raise ValueError(f"no weights of shape {tuple(shape)} have the format {form}")
    positions = shape.numel() // form.group
    size = -(-positions // 8)
    try:
        bitmap = zlib.decompressobj().decompress(index.numpy().tobytes(), size + 1)
    except zlib.error as error:
        raise ValueError(f"an index must be a whole deflate stream ({error})") from error
    if len(bitmap) != size:
        raise ValueError(f"an index must have {size} bytes, got {len(bitmap)}")
    present = np.unpackbits(np.frombuffer(bitmap, np.uint8), count=positions).astype(bool)
    present = present.reshape(shape[0] // form.group, 1, -1).repeat(form.group, 1)
    count = int(present.sum())
    if packed.numel() != -(-count * form.bits // 8):
        raise ValueError(f"{packed.numel()} bytes do not hold {count} weights of {form.bits} bits")
    bits = np.unpackbits(packed.numpy(), count=count * form.bits).reshape(count, form.bits)
    codes = np.packbits(np.pad(bits, ((0, 0), (32 - form.bits, 0)))).view(">u4").astype(np.int64)
    values = np.zeros(present.shape, np.float32)
    values[present] = _decode(codes, form)
    return torch.from_numpy(values).reshape(shape)


def format_of(layer: nn.Module) -> FloatFormat | None:
    """Return the format that the layer's weights were rounded to, if they were.

    It is a plain tuple on the layer, so that copies keep it and pickles need nothing of fastsb's.
    """
    fields = getattr(layer, "weight_format", None)
    return None if fields is None else FloatFormat(*fields)


def set_format(layer: nn.Module, form: FloatFormat) -> None:
    vars(layer)["weight_format"] = tuple(form)
