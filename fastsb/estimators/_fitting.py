"""The course of an estimator's `fit`, from a table to a calibrated predictor."""

import math
import numbers
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.utils import check_random_state

from fastsb import _checks
from fastsb.estimators._cross_fitting import CrossFitter, FitOptions
from fastsb.estimators._dependence import split_in_time
from fastsb.estimators._folds import Rows, effective_rows
from fastsb.estimators._predictor import Predictor
from fastsb.tabular import Column

Scores = dict[str, float]
_EARLY_SHARE = 0.45  # of the time


class Fitted(NamedTuple):
    predictor: Predictor
    scores: Scores
    rows: float  # the number of equally weighted rows that the calibration is worth


def _seed(state: Any) -> int:
    if state is None or isinstance(state, np.random.Generator):
        return int(np.random.default_rng(state).integers(2**31))
    return int(check_random_state(state).randint(2**31 - 1))


def _device(wanted: Any) -> str:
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


def checked_options(own: Any) -> FitOptions:
    """Of an estimator. The time limit starts now."""
    verbose = bool(own.verbose) if isinstance(own.verbose, numbers.Integral) else own.verbose
    limit = math.inf if own.time_limit is None else _checks.positive("time_limit", own.time_limit)
    return FitOptions(
        width=None if own.width is None else _checks.integer("width", own.width, 1, 4096),
        max_depth=_checks.integer("max_depth", own.max_depth, 1, 1000),
        steps=None if own.steps is None else _checks.integer("steps", own.steps),
        verbose=_checks.boolean("verbose", verbose),
        seed=_seed(own.random_state),
        deadline=time.monotonic() + limit,
        device=_device(own.device),
    )


def fit_rows(
    rows: Rows,
    columns: Sequence[Column],
    options: FitOptions,
    *,
    outputs: int,
    train: Callable[[CrossFitter], tuple[Predictor, Scores]],
    calibrate: Callable[[Any, Rows], Scores],
) -> Fitted:
    """With an order, a fit to the earlier rows is calibrated on the later ones, and the fit to all
    of them takes over its correction and its scores."""

    def cross_fit(rows: Rows, options: FitOptions) -> Fitted:
        fitter = CrossFitter(rows, columns=columns, outputs=outputs, options=options)
        return Fitted(*train(fitter), fitter.out_of_fold.effective_rows)

    if rows.order is None:
        return cross_fit(rows, options)
    early, late = split_in_time(rows, columns)
    first = cross_fit(early, options.with_share_of_time(_EARLY_SHARE)).predictor
    scores = calibrate(first, late)
    (predictor := cross_fit(rows, options).predictor).adopt_calibration(first, late.x)
    if rows.groups is not None:  # the later rows may be of known groups, which are easier
        predictor.inflation = max(predictor.inflation, 1.0)
    return Fitted(predictor, scores, effective_rows(late.weights, late.groups))
