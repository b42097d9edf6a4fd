"""Atomic file writes."""

import os
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_OPEN_FILES = Path("/proc/self/fd")


def _unnamed(folder: Path) -> BinaryIO | None:
    """A file that vanishes with its process unless it is given a name, where the system has any."""
    with suppress(OSError):
        if hasattr(os, "O_TMPFILE") and _OPEN_FILES.is_dir():
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


def write_atomically(path: str | os.PathLike[str], data: bytes | Iterable[bytes]) -> None:
    """After a crash at any moment, `path` holds either its old contents or all of `data`."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    unnamed = _unnamed(target.parent)
    try:
        with unnamed or draft.open("xb") as file:
            file.writelines([data] if isinstance(data, bytes) else data)
            file.flush()
            os.fsync(descriptor := file.fileno())
            if unnamed:  # only given a dir_fd, which goes unused, does Python follow the link
                os.link(_OPEN_FILES / str(descriptor), draft, src_dir_fd=descriptor)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
