"""The classes of the papers' baselines. Build them with `create`, or a network's `method`."""

from fastsb import _pickles
from fastsb.models.baselines._fixed import FixedStack, MaskPosterior, StackConfig
from fastsb.models.baselines._masks import (
    BAL,
    ConcreteDropout,
    IBPDropout,
    MCDropout,
    StochasticDepth,
)
from fastsb.models.baselines._mixtures import DUN, FiniteMixture
from fastsb.models.baselines._scaled import ScaledLayer
from fastsb.models.baselines._scales import SCALES, Bottleneck, Horseshoe, NormalJeffreys, Scales

__all__ = [
    "BAL",
    "DUN",
    "Bottleneck",
    "ConcreteDropout",
    "FixedStack",
    "Horseshoe",
    "IBPDropout",
    "MCDropout",
    "MaskPosterior",
    "NormalJeffreys",
    "ScaledLayer",
    "StochasticDepth",
]

_pickles.use_public_paths(__name__)
