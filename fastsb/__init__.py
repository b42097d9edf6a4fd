"""Neural networks that infer their own size, on fused kernels."""

import importlib
from typing import TYPE_CHECKING

from fastsb import _pickles

if TYPE_CHECKING:
    from fastsb import (
        compression,
        datasets,
        estimators,
        functional,
        io,
        models,
        nn,
        tabular,
        training,
    )
    from fastsb.compression import compress, convert
    from fastsb.estimators import SBClassifier, SBRegressor
    from fastsb.estimators.plots import plot_depth, plot_reliability
    from fastsb.io import export_onnx, load, save
    from fastsb.kernels import backend, backend_info
    from fastsb.nn import DepthScheduler, Shared, kl_loss, sample, summary
    from fastsb.training import parameter_groups

__version__ = "0.3.0"

# Each name is imported at its first use, so that `fastsb --help` need not wait for torch.
_PACKAGES = "compression datasets estimators functional io models nn tabular training"
_HOMES = {
    **dict.fromkeys(("SBClassifier", "SBRegressor"), "estimators"),
    **dict.fromkeys(("backend", "backend_info"), "kernels"),
    **dict.fromkeys(("export_onnx", "load", "save"), "io"),
    **dict.fromkeys(("DepthScheduler", "Shared", "kl_loss", "sample", "summary"), "nn"),
    **dict.fromkeys(("compress", "convert"), "compression"),
    "parameter_groups": "training",
    **dict.fromkeys(("plot_depth", "plot_reliability"), "estimators.plots"),
}
__all__ = [*_HOMES, *_PACKAGES.split()]

_pickles.find_released_paths()


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
