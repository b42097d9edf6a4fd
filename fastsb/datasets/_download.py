"""Where data files live, and checksummed downloads."""

import hashlib
import os
from pathlib import Path

from fastsb._files import write_atomically


def user_file(*candidates: str) -> Path | None:
    """The first of these paths that exists within FASTSB_DATA."""
    if not (folder := os.environ.get("FASTSB_DATA")):
        return None
    paths = (Path(folder).expanduser() / name for name in candidates)
    return next((path for path in paths if path.exists()), None)


def cache_folder() -> Path:
    if folder := os.environ.get("FASTSB_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastsb"


def download(url: str, name: str, checksum: str, most_bytes: int) -> bytes:
    """The file's contents, from the cache if it holds them. `checksum` is "algorithm:hex"."""
    from http.client import HTTPException
    from urllib.request import urlopen

    algorithm = checksum.split(":")[0]

    def digest(data: bytes) -> str:
        return f"{algorithm}:{hashlib.new(algorithm, data, usedforsecurity=False).hexdigest()}"

    path = cache_folder() / name
    if path.is_file() and digest(data := path.read_bytes()) == checksum:
        return data
    remedy = f"try again, or set FASTSB_DATA to a folder that holds it as {name}"
    try:
        with urlopen(url, timeout=60) as response:
            data = response.read(most_bytes + 1)
    except (OSError, HTTPException) as error:
        raise OSError(f"could not download {url} ({error}); {remedy}") from error
    if digest(data) != checksum:
        raise OSError(f"{url} must have the checksum {checksum}, got {digest(data)}; {remedy}")
    write_atomically(path, data)
    return data
