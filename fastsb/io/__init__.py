"""Model files and ONNX export."""

from fastsb.io._architecture import without_weights
from fastsb.io._hooks import check_unpatched
from fastsb.io._model_file import check_shapes, deserialise, serialise
from fastsb.io._onnx import compare_onnx, open_session, trace_to_onnx
from fastsb.io._saving import Storable, export_onnx, load, save

__all__ = ["compare_onnx", "export_onnx", "load", "save"]
