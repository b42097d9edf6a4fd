"""`convert` and `compress`, and the models and the reports that they return."""

from fastsb import _pickles
from fastsb._structure import PrunedAttention
from fastsb.compression._candidates import Candidates
from fastsb.compression._compress import compress
from fastsb.compression._convert import convert
from fastsb.compression._gated_model import ConversionReport, GatedModel
from fastsb.compression._judging import Judge
from fastsb.compression._pruning import Goal, prune
from fastsb.compression._reporting import BudgetError
from fastsb.compression._tuning import Tuning, fine_tuned
from fastsb.io import LayerReport, Measurements, Report
from fastsb.models import CompressedModel
from fastsb.nn import (
    KeptBlocks,
    PlainLayers,
    Residual,
    ResponseNorm,
    Scale,
    Select,
    Spread,
    Standardise,
    Winners,
)

__all__ = [
    "BudgetError",
    "CompressedModel",
    "ConversionReport",
    "GatedModel",
    "KeptBlocks",
    "LayerReport",
    "Measurements",
    "PlainLayers",
    "PrunedAttention",
    "Report",
    "Residual",
    "ResponseNorm",
    "Scale",
    "Select",
    "Spread",
    "Standardise",
    "Winners",
]

_pickles.use_public_paths(__name__)
