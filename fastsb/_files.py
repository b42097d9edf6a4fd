"""Atomic file writes."""

import os
import secrets
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_OPEN_FILES = Path("/proc/self/fd")


def _unnamed(folder: Path) -> BinaryIO | None:
    """Open a nameless file, which vanishes if the process dies.

    Return None if the system has no such files.
    """
    with suppress(OSError):
        if hasattr(os, "O_TMPFILE") and _OPEN_FILES.is_dir():
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


def check_replaceable(path: str | os.PathLike[str]) -> None:
    """Refuse a path that is not a regular file.

    A rename would destroy a pipe or a device, and reading one could wait for ever.
    """
    if (target := Path(path)).exists() and not target.is_file():
        kind = "a folder" if target.is_dir() else "a pipe, a socket or a device"
        error = IsADirectoryError if target.is_dir() else ValueError
        raise error(f"{path} must be an ordinary file or a new name, got {kind}; pass another")


def _inherit_access(descriptor: int, target: Path) -> None:
    """Give the new file the owner, the group and the mode of the one that it replaces."""
    if os.name != "posix" or not target.exists():
        return
    old = target.stat()
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError):  # Only root may give a file to another owner.
            os.fchown(descriptor, owner, group)
    mode = stat.S_IMODE(old.st_mode)
    if os.fstat(descriptor).st_gid != old.st_gid:
        # A different group gets no more rights than everybody had.
        mode &= ~stat.S_IRWXG | mode << 3
    with suppress(PermissionError):  # FAT and some network mounts have no modes.
        os.fchmod(descriptor, mode)


def write_atomically(path: str | os.PathLike[str], data: bytes | Iterable[bytes]) -> None:
    """Write the file so that after a crash it holds either its old contents or all of `data`."""
    check_replaceable(path)
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".fastsb-{secrets.token_hex(8)}.tmp")
    unnamed = _unnamed(target.parent)
    try:
        with unnamed or draft.open("xb") as file:
            _inherit_access(descriptor := file.fileno(), target)
            file.writelines([data] if isinstance(data, bytes) else data)
            file.flush()
            os.fsync(descriptor)
            # Python follows the link only if it is given a dir_fd, which is otherwise unused.
            if unnamed:
                os.link(_OPEN_FILES / str(descriptor), draft, src_dir_fd=descriptor)
        draft.replace(target)
    except OSError as error:
        if error.errno is None:
            raise
        # The message must name the user's path, and not the temporary file.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        with suppress(OSError):
            draft.unlink()
