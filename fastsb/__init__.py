"""Neural networks that infer their own size, on fused kernels."""

from typing import TYPE_CHECKING, Any

from fastsb import compression, datasets, estimators, functional, models, nn, training
from fastsb.compression._compress import compress
from fastsb.estimators._deployment import export_onnx, load, save
from fastsb.kernels._selection import backend
from fastsb.nn._draws import sample
from fastsb.nn._sticks import kl_loss
from fastsb.nn._summary import summary

if TYPE_CHECKING:
    from fastsb.estimators import SBClassifier, SBRegressor

__version__ = "0.1.0"
__all__ = [
    "SBClassifier",
    "SBRegressor",
    "backend",
    "compress",
    "compression",
    "datasets",
    "estimators",
    "export_onnx",
    "functional",
    "kl_loss",
    "load",
    "models",
    "nn",
    "sample",
    "save",
    "summary",
    "training",
]


def __getattr__(name: str) -> Any:
    if name not in ("SBClassifier", "SBRegressor"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(estimators, name)
