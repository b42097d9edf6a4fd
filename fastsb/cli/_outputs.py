"""The check that each command makes before it starts on a file."""

import os
from pathlib import Path


def check_output(output: Path, *inputs: Path | None, flag: str = "-o") -> None:
    if output.exists() and not output.is_file():
        kind = "folder" if output.is_dir() else "device or pipe"
        raise ValueError(f"{flag} must name a file, got the {kind} {output}")
    if output.exists() and any(path and output.samefile(path) for path in inputs):
        raise ValueError(f"{flag} must not be one of the inputs, got {output}; choose another name")
    folder = next(parent for parent in output.resolve().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ValueError(f"{flag} must be in a folder that can be written to, got {folder}")
