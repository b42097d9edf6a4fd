import math

import numpy as np
import pytest
import torch
from scipy import stats

from fastsb._metrics import class_scores, score_regression


def test_class_scores_by_hand():
    probs = torch.tensor([[0.9, 0.1], [0.1, 0.9], [0.45, 0.55], [1.0, 0.0]])
    scores = class_scores(probs.log(), torch.tensor([0, 0, 1, 0]))
    assert scores.error == 0.25
    assert scores.log_likelihood == pytest.approx(math.log(0.9 * 0.1 * 0.55) / 4)
    assert scores.ece == pytest.approx((2 * 0.4 + 0.45 + 0) / 4)


@pytest.mark.parametrize("rows", [1, 7, 256])
def test_a_scipy_gaussian_scores_its_closed_form_crps(rows):
    y, scale = np.linspace(-2, 3, rows), np.linspace(1, 2, rows)
    z = y / scale
    exact = scale * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5)
    scores = score_regression(stats.norm(np.zeros(rows), scale), y)
    assert scores["crps"] == pytest.approx(exact.mean(), rel=1e-3)
