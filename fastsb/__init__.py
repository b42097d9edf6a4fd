"""Neural networks that infer their own size, on fused kernels."""

from fastsb import compression, datasets, functional, models, nn, training
from fastsb.compression._compress import compress
from fastsb.compression._model_file import load, save
from fastsb.compression._onnx import export_onnx
from fastsb.kernels._selection import backend
from fastsb.nn._draws import sample
from fastsb.nn._sticks import kl_loss
from fastsb.nn._summary import summary

__version__ = "0.1.0"
__all__ = [
    "backend",
    "compress",
    "compression",
    "datasets",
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
