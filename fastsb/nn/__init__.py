"""Layers to drop into any PyTorch model."""

from fastsb.nn._dense import AdaptiveDepthMLP, MaskedResidualLinear

__all__ = ["AdaptiveDepthMLP", "MaskedResidualLinear"]
