"""Benchmark data. Files come from the folder FASTSB_DATA, else from a checksummed download."""

from fastsb.datasets._synthetic import periodic, periodic_function
from fastsb.datasets._uci import UCI_NAMES, Split, load_uci

__all__ = ["UCI_NAMES", "Split", "load_uci", "periodic", "periodic_function"]
