"""Model files and ONNX export."""

from fastsb.io._architecture import UnknownLayerError, without_weights
from fastsb.io._contents import Storable, deserialise, serialise_any
from fastsb.io._hooks import check_unpatched
from fastsb.io._model_file import check_shapes, serialise
from fastsb.io._onnx import compare_onnx, open_session, trace_to_onnx
from fastsb.io._saving import export_onnx, load, save

__all__ = ["compare_onnx", "export_onnx", "load", "save"]
