"""Where data files live, and checksummed downloads."""

import os
from pathlib import Path


def user_file(*candidates: str) -> Path | None:
    """Return the first of these paths that exists within FASTSB_DATA."""
    if not (folder := os.environ.get("FASTSB_DATA")):
        return None
    paths = (Path(folder).expanduser() / name for name in candidates)
    return next((path for path in paths if path.exists()), None)


def download(url: str, name: str, checksum: str) -> bytes:
    """Return the file's contents, from the cache if they are there.

    `checksum` has the form "algorithm:hex".
    """
    import pooch

    path = Path(os.environ.get("FASTSB_CACHE") or pooch.os_cache("fastsb")).expanduser() / name
    try:
        return Path(pooch.retrieve(url, checksum, fname=path.name, path=path.parent)).read_bytes()
    except (OSError, ValueError) as error:
        raise OSError(
            f"could not download {url} with the checksum {checksum} ({error}); try again, or set "
            f"FASTSB_DATA to a folder that holds it as {name}"
        ) from error
