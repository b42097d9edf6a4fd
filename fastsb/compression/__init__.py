"""Pruning, bit packing, model files and ONNX export."""

from fastsb.compression._compress import BudgetError
from fastsb.compression._plain import CompressedModel
from fastsb.compression._report import Report

__all__ = ["BudgetError", "CompressedModel", "Report"]
