"""Users' inputs and targets in a NumPy archive."""

from pathlib import Path

import numpy as np

_REMEDY = "write it with numpy.savez(path, x=inputs, y=targets)"


def read_pair(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The arrays x and y of an .npz file. Nothing is unpickled."""
    with path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                if {"x", "y"} <= set(archive.files):
                    return np.asarray(archive["x"]), np.asarray(archive["y"])
                found = ", ".join(archive.files) or "none"
        except Exception as error:  # zip, zlib and NumPy's header parser each have their own
            raise ValueError(
                f"{path} must be an .npz file of numbers ({error}); {_REMEDY}"
            ) from error
    raise ValueError(f"{path} must hold the arrays x and y, and holds {found}; {_REMEDY}")
