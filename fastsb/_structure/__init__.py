"""Looks into a user's model and changes its structure, for `training`, `io` and `compression`.

It records what a model computes, finds the channels that are coupled, removes them, puts plain
layers in place of fastsb's, and compares the outputs of two models.
"""

from fastsb._structure._attention import PrunedAttention, close_attention, open_attention
from fastsb._structure._chain import (
    NotAChainError,
    is_layer,
    layers_of,
    left_in_training,
    plausible_rows,
    traced,
)
from fastsb._structure._comparison import disagreement, outputs_of, row_gap
from fastsb._structure._coupling import Coupling, Units, couple
from fastsb._structure._flops import WithoutFastPaths, count_flops, flop_rows
from fastsb._structure._lowering import lower, lower_within, thresholds
from fastsb._structure._recording import Operation, Recording, Value, record
from fastsb._structure._removal import (
    Axis,
    Record,
    Removal,
    axes_of_side,
    removals_of,
    repeat_removals,
    size_attributes,
)
from fastsb._structure._replay import Replay
from fastsb._structure._shrinking import for_inference, pad_channels, shrink
from fastsb._structure._watchers import changing_hooks, without_watchers
from fastsb._structure._weights import affine_layers, count_weights, weights_of
