"""The official file formats of the image sets. Images come out as uint8 (N, C, H, W), and labels as
int64 from 0 to 9."""

import gzip
import io
import math
import tarfile
import zlib
from collections.abc import Sequence

import numpy as np

# This is twice the largest set. Without a limit, a gzip file could unpack to any size.
MOST_BYTES = 1 << 29
_GZIP = b"\x1f\x8b"
_CIFAR_RECORD = 1 + 3 * 32 * 32


class FormatError(ValueError):
    """A file has the wrong format. The message completes the sentence "FILE must be ..."."""


def decompressed(data: bytes) -> bytes:
    """Unpack gzip data, and return other data unchanged.

    The contents decide, since browsers unpack a download without renaming it.
    """
    if data.startswith(_GZIP):
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MOST_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise FormatError(f"a whole gzip file ({error})") from error
    if len(data) > MOST_BYTES:
        raise FormatError(f"at most {MOST_BYTES:,} bytes when unpacked, got more")
    return data


def _classes(labels: np.ndarray, first: int = 0) -> np.ndarray:
    if (wrong := ~np.isin(labels, np.arange(first, first + 10))).any():
        raise FormatError(f"labelled from {first} to {first + 9}, got {labels[wrong][0]}")
    return labels.astype(np.int64) % 10


def _idx(data: bytes, item: tuple[int, ...]) -> np.ndarray:
    """Parse an IDX file.

    It holds two zeros, an 8 for unsigned bytes, the number of axes, their big-endian lengths and
    the values.
    """
    magic, start = bytes([0, 0, 8, len(item) + 1]), 8 + 4 * len(item)
    if len(data) < start or not data.startswith(magic):
        raise FormatError(f"an idx file that starts with {magic.hex()}, got {data[:4].hex()!r}")
    shape = tuple(np.frombuffer(data[4:start], ">u4").tolist())
    if shape[1:] != item:
        raise FormatError(f"an idx file of {item} images, got {shape[1:]}")
    if len(data) != start + math.prod(shape):
        raise FormatError(f"{start + math.prod(shape):,} bytes long, got {len(data):,}")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def idx_images(data: bytes) -> np.ndarray:
    return _idx(data, (28, 28))[:, None].copy()


def idx_labels(data: bytes) -> np.ndarray:
    return _classes(_idx(data, ()))


def cifar_batch(data: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Parse a CIFAR batch, in which each record is a label followed by the red, green and blue
    planes.
    """
    if not data or len(data) % _CIFAR_RECORD:
        raise FormatError(f"whole records of {_CIFAR_RECORD} bytes, got {len(data):,} bytes")
    records = np.frombuffer(data, np.uint8).reshape(-1, _CIFAR_RECORD)
    return records[:, 1:].reshape(-1, 3, 32, 32).copy(), _classes(records[:, 0])


def untar(data: bytes, names: Sequence[str]) -> list[bytes]:
    """Return the archive's members with these base names, without writing to disk."""
    try:
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
            members = {m.name.rpartition("/")[2]: m for m in archive if m.isfile() and not m.sparse}
            files = [archive.extractfile(members[name]) for name in names]
            return [file.read() for file in files if file]
    except KeyError as error:
        raise FormatError(f"an archive that holds {error}, which it lacks") from error
    except (tarfile.TarError, EOFError) as error:
        raise FormatError(f"a whole tar archive ({error})") from error


def svhn(data: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Parse a MATLAB file with X (32, 32, 3, N) and y (N, 1), in which the digit 0 is
    labelled 10.
    """
    from joblib import Parallel, delayed
    from scipy.io import loadmat

    # The parser runs in another process, since a wrong type code in the file crashes SciPy's
    # reader.
    try:
        (arrays,) = Parallel(2)([delayed(loadmat)(io.BytesIO(data), variable_names=["X", "y"])])
        x, y = arrays["X"], arrays["y"].ravel()
    except Exception as error:  # zlib and each part of the reader raise their own errors.
        raise FormatError(f"a MATLAB file with the arrays X and y ({error!r})") from error
    if x.dtype != np.uint8 or x.shape != (32, 32, 3, len(y)):
        raise FormatError(
            f"uint8 images (32, 32, 3, N) with N labels, got {x.dtype} {x.shape} and {len(y)}"
        )
    return x.transpose(3, 2, 0, 1).copy(), _classes(y, first=1)
