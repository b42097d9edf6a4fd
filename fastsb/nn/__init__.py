"""Layers to drop into any PyTorch model."""

from fastsb.nn._blocks import AdaptiveDepth
from fastsb.nn._conv import AdaptiveDepthConv2d, MaskedResidualConv2d
from fastsb.nn._dense import AdaptiveDepthMLP, MaskedResidualLinear
from fastsb.nn._gated import set_gates
from fastsb.nn._lwta import LWTAConv2d, LWTALinear

__all__ = [
    "AdaptiveDepth",
    "AdaptiveDepthConv2d",
    "AdaptiveDepthMLP",
    "LWTAConv2d",
    "LWTALinear",
    "MaskedResidualConv2d",
    "MaskedResidualLinear",
    "set_gates",
]
