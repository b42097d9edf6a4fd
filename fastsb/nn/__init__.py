"""Layers to drop into any PyTorch model."""

from fastsb import _pickles
from fastsb._graph import is_builtin, is_unmodified, keeps_method
from fastsb.nn._adaptive import AdaptiveStack, PackedStack
from fastsb.nn._annealing import Annealing
from fastsb.nn._batch_normalised import BatchNormalised
from fastsb.nn._block_calls import call_block
from fastsb.nn._blocks import AdaptiveDepth, adopting_residuals
from fastsb.nn._chain import GatedChain
from fastsb.nn._conv import (
    AdaptiveDepthConv1d,
    AdaptiveDepthConv2d,
    MaskedResidualConv1d,
    MaskedResidualConv2d,
)
from fastsb.nn._dense import AdaptiveDepthMLP, MaskedResidualLinear
from fastsb.nn._depth_scheduler import DepthScheduler
from fastsb.nn._draws import (
    SampledRows,
    collect,
    inference,
    member_seed,
    needs_num_samples,
    rows_per_chunk,
    sample,
    sample_outputs,
    samples_by_network,
    sampling,
)
from fastsb.nn._ensemble import Ensemble, members_of, share_sticks
from fastsb.nn._expected_outputs import Describable, expected_outputs
from fastsb.nn._gated import POSTERIOR_LR, START_LOG_STD, GatedLayer, set_gates
from fastsb.nn._generators import (
    current_generator,
    drawing_from,
    drawing_winners,
    uses_expectations,
)
from fastsb.nn._inputs import (
    Inputs,
    OutputRows,
    Shared,
    as_marked_arguments,
    call,
    check_inputs,
    check_rows,
    copy_inputs,
    count_rows,
    has_rows,
    has_shared,
    map_rows,
    repeat_rows,
    row_lists,
    row_tensors,
    shared_tensors,
    split_rows,
    take_rows,
)
from fastsb.nn._lwta import LWTAConv2d, LWTALinear
from fastsb.nn._modes import evaluating, start_training
from fastsb.nn._outputs import main_output, row_outputs
from fastsb.nn._plain import (
    KeptBlocks,
    PlainLayers,
    Residual,
    ResponseNorm,
    Scale,
    Select,
    Spread,
    Standardise,
    Winners,
    run_in_turn,
)
from fastsb.nn._prefix_search import (
    PrefixSearch,
    SearchRule,
    StackSearch,
    searchable_sticks,
    standard_error,
)
from fastsb.nn._prunable import (
    UNPRUNED,
    LayerChain,
    Prunable,
    scaled_layers,
    set_affine,
    with_tensors,
)
from fastsb.nn._randomness import may_draw_from_torch, runs_user_code
from fastsb.nn._reach import may_reach
from fastsb.nn._residual import ResidualLayers
from fastsb.nn._sampler import SAMPLES_PER_CALL, Draws, Sampler, run_samples, takes_num_samples
from fastsb.nn._split_forward import trace_call
from fastsb.nn._stick_breaking import MIN_KEEP_RATE, SoftplusSticks, Sticks
from fastsb.nn._summary import GatedSummary, StackSummary, Summary, summary, warn_of_dead_layers
from fastsb.nn._unit_gates import UnitGates
from fastsb.nn._user_models import copy_of, float_copy, unwrapped
from fastsb.nn._variational import (
    AnnealedModule,
    Enumerable,
    Fusable,
    HasSlowWeights,
    ScheduledModule,
    VariationalModule,
    adopt_stored_layouts,
    find_variational,
    kl_loss,
    total_kl,
)

__all__ = [
    "AdaptiveDepth",
    "AdaptiveDepthConv1d",
    "AdaptiveDepthConv2d",
    "AdaptiveDepthMLP",
    "DepthScheduler",
    "Ensemble",
    "GatedSummary",
    "LWTAConv2d",
    "LWTALinear",
    "MaskedResidualConv1d",
    "MaskedResidualConv2d",
    "MaskedResidualLinear",
    "SoftplusSticks",
    "StackSummary",
    "Sticks",
    "Summary",
    "set_gates",
]

_pickles.use_public_paths(__name__)
