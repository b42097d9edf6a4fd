"""Checks an estimator's parameters."""

import math
import numbers
import time
from typing import TYPE_CHECKING

import numpy as np
import torch
from sklearn.utils import check_random_state

from fastsb import _checks
from fastsb.estimators._argument_types import RandomState
from fastsb.estimators._cross_fitting import FitOptions

if TYPE_CHECKING:
    from fastsb.estimators import SBClassifier, SBRegressor

    Estimator = SBClassifier | SBRegressor


def _seed(state: RandomState) -> int:
    if state is None or isinstance(state, np.random.Generator):
        return int(np.random.default_rng(state).integers(2**31))
    return int(check_random_state(state).randint(2**31 - 1))


def _device(wanted: torch.device | str) -> str:
    try:
        device = torch.device(wanted)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {wanted!r}") from error
    gpus = 0 if device.type == "cpu" else torch.cuda.device_count()
    if device.type != "cpu" and not (device.type == "cuda" and (device.index or 0) < gpus):
        raise ValueError(
            f"device must be 'cpu' or one of the {gpus} CUDA devices that torch sees, got "
            f"{wanted!r}; leave it out"
        )
    return str(device)


def checked_options(estimator: "Estimator") -> FitOptions:
    """Return the estimator's checked parameters. The time limit starts with this call."""
    verbose = (
        bool(estimator.verbose)
        if isinstance(estimator.verbose, numbers.Integral)
        else estimator.verbose
    )
    limit = (
        math.inf
        if estimator.time_limit is None
        else _checks.positive("time_limit", estimator.time_limit)
    )
    return FitOptions(
        width=None
        if estimator.width is None
        else _checks.integer("width", estimator.width, 1, 4096),
        max_depth=_checks.integer("max_depth", estimator.max_depth, 1, 1000),
        steps=None if estimator.steps is None else _checks.integer("steps", estimator.steps),
        verbose=_checks.boolean("verbose", verbose),
        seed=_seed(estimator.random_state),
        deadline=time.monotonic() + limit,
        device=_device(estimator.device),
    )
