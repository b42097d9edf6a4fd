"""Neural networks that infer their own size, on fused kernels."""

from fastsb import datasets, functional, models, nn, training
from fastsb.kernels._selection import backend
from fastsb.nn._draws import sample
from fastsb.nn._sticks import kl_loss
from fastsb.nn._summary import summary

__version__ = "0.1.0"
__all__ = [
    "backend",
    "datasets",
    "functional",
    "kl_loss",
    "models",
    "nn",
    "sample",
    "summary",
    "training",
]
