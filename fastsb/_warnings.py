"""Warnings that point at the user's own line, however deep in fastsb they arise."""

import inspect
import warnings

# contextlib is listed because it wraps functions in decorators.
_LIBRARIES = "fastsb", "torch", "contextlib"


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
