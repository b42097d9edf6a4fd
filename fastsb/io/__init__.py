"""Model files and ONNX export."""

from fastsb.io._architecture import without_weights
from fastsb.io._contents import Storable, deserialise, serialise_any
from fastsb.io._floats import MOST_PRECISION, choose_format, precision_for, quantise, set_format
from fastsb.io._hooks import check_unpatched
from fastsb.io._measuring import compare_onnx, latencies
from fastsb.io._model_file import can_rebuild, check_shapes, check_storable, serialise
from fastsb.io._old_data import HEAD_COUNTS, HEAD_WIDTHS
from fastsb.io._onnx import open_session, trace_to_onnx
from fastsb.io._onnx_int8 import QuantisationReport
from fastsb.io._report import LayerReport, Measurements, PortableReport, Report, describe_layers
from fastsb.io._saving import export_onnx, load, save

__all__ = ["QuantisationReport", "compare_onnx", "export_onnx", "load", "save"]
