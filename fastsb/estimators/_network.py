"""An estimator's ensemble: `fastsb.models`' residual network, with an axis of members."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastsb.estimators._embedding import FeatureEmbedding, Hyperparameters
from fastsb.estimators._encoding import FeatureLayout
from fastsb.models import MemberLinear, MemberStack, ResidualNetwork
from fastsb.nn import Sticks

MEMBERS = 6


class EnsembleSize(NamedTuple):
    """Training needs `layers == max_depth`, and pruning then drops those that went unused."""

    outputs: int
    width: int
    max_depth: int
    layers: int


def build_ensemble(
    layout: FeatureLayout,
    hyperparameters: Hyperparameters,
    size: EnsembleSize,
    *,
    start_depth: int = 0,
    generator: torch.Generator | None = None,
) -> ResidualNetwork:
    """It maps encoded rows to (S, B, members, outputs)."""
    sticks = Sticks(
        size.width,
        size.max_depth,
        prior=(1.1, 2.0),
        temperature=0.1,
        start=(30.0, 1.0),
        start_depth=start_depth,
        dtype=torch.float32,
    )
    ensemble = ResidualNetwork(
        input=FeatureEmbedding(
            layout, hyperparameters, members=MEMBERS, width=size.width, generator=generator
        ),
        stack=MemberStack(sticks, members=MEMBERS, layers=size.layers, generator=generator),
        head=MemberLinear(size.width, size.outputs, members=MEMBERS, generator=generator),
    )
    if not ensemble.input.in_features:
        # Without inputs only the bias learns: batch norm would magnify a constant state's drift.
        ensemble.head.weight.requires_grad_(False).zero_()
    return ensemble


def stored_draws(ensemble: ResidualNetwork, x: Tensor) -> Tensor:
    """(members, S, B, outputs) of a pruned ensemble. The first of the S has the expected masks."""
    return ensemble(x).movedim(2, 0)
