"""Loads the compiled module. `unavailable` says why it is missing, and is empty when it is not."""

import importlib
import os
import sys

from fastsb import _checks
from fastsb._types import Untyped
from fastsb.kernels.cpu._compiler_advice import compiler_advice
from fastsb.kernels.cpu._threads import openmp_address

native: Untyped = None
unavailable = ""

try:
    native = importlib.import_module("fastsb._C")
except ImportError as error:
    unavailable = f"the C++ kernels did not load ({error}); {compiler_advice(sys.platform)}"
else:
    native.borrow_workers(openmp_address)
    if _isa := os.environ.get("FASTSB_ISA"):
        native.select_isa(_checks.choice("FASTSB_ISA on this CPU", _isa, native.supported_isas()))
