"""Layers to drop into any PyTorch model."""

from fastsb.nn._blocks import AdaptiveDepth
from fastsb.nn._conv import AdaptiveDepthConv2d, MaskedResidualConv2d
from fastsb.nn._dense import AdaptiveDepthMLP, MaskedResidualLinear

__all__ = [
    "AdaptiveDepth",
    "AdaptiveDepthConv2d",
    "AdaptiveDepthMLP",
    "MaskedResidualConv2d",
    "MaskedResidualLinear",
]
