"""`convert`, pruning and rounding, and the model and the report that `fastsb.compress` returns."""

from fastsb import _pickles
from fastsb.compression._chain import NotAChainError, is_layer, layers_of, left_in_training, traced
from fastsb.compression._conversion import ConversionReport, GatedModel, convert
from fastsb.compression._floats import FloatFormat, pack, quantise, unpack
from fastsb.compression._flops import count_flops, flop_rows
from fastsb.compression._lowering import UNPRUNED, lower, lower_within
from fastsb.compression._plain import (
    CompressedModel,
    KeptBlocks,
    PlainLayers,
    Residual,
    ResponseNorm,
    Scale,
    Select,
    Spread,
    Standardise,
    Winners,
    format_of,
    set_format,
)
from fastsb.compression._pruners import ChainPruner, ConvertedPruner, Pruner
from fastsb.compression._pruning import (
    PruningOptions,
    PruningResult,
    count_weights,
    prune_and_round,
)
from fastsb.compression._removal import removals_of, repeat_removals
from fastsb.compression._reporting import (
    BudgetError,
    LayerReport,
    Measurements,
    PortableReport,
    Report,
    describe_layers,
)
from fastsb.compression._scoring import Forward, LabelledRows, disagreement, latencies, repeat_rows
from fastsb.compression._shrinking import for_inference, pad_channels, shrink
from fastsb.compression._tuning import fine_tuned
from fastsb.compression._watchers import changing_hooks, without_watchers

__all__ = [
    "BudgetError",
    "CompressedModel",
    "ConversionReport",
    "GatedModel",
    "KeptBlocks",
    "LayerReport",
    "Measurements",
    "PlainLayers",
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
