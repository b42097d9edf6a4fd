"""Loads the compiled module. `unavailable` says why it is missing, and is empty when it is not."""

import importlib
import os
from typing import Any

import torch  # noqa: F401  (loaded first, so that the kernels share its OpenMP runtime)

from fastsb import _checks

native: Any = None
unavailable = ""

try:
    native = importlib.import_module("fastsb._C")
except ImportError as error:
    unavailable = (
        f"the C++ kernels did not load ({error}); install GCC or Clang and reinstall fastsb"
    )
else:
    if _isa := os.environ.get("FASTSB_ISA"):
        native.select_isa(_checks.choice("FASTSB_ISA on this CPU", _isa, native.supported_isas()))
