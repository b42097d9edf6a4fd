"""Scores of predicted class probabilities."""

from typing import NamedTuple

import torch
from torch import Tensor

_BINS = 15


class ClassScores(NamedTuple):
    error: float
    log_likelihood: float  # for each row
    ece: float


def class_scores(log_probs: Tensor, y: Tensor) -> ClassScores:
    """For checked log probabilities (rows, classes) and labels (rows,).

    The expected calibration error is the gap between accuracy and confidence within each of 15
    equal bins of confidence, averaged over the rows.
    """
    best, guess = log_probs.double().max(1)
    confidence, correct = best.exp(), (guess == y).double()
    bins = ((confidence * _BINS).ceil().long() - 1).clamp(0, _BINS - 1)
    gaps = torch.bincount(bins, correct - confidence, _BINS)
    return ClassScores(
        error=float((1 - correct).mean()),
        log_likelihood=float(log_probs.double().gather(1, y[:, None]).mean()),
        ece=float(gaps.abs().sum()) / len(y),
    )
