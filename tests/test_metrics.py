import math

import pytest
import torch

from fastsb._metrics import class_scores


def test_class_scores_by_hand():
    probs = torch.tensor([[0.9, 0.1], [0.1, 0.9], [0.45, 0.55], [1.0, 0.0]])
    scores = class_scores(probs.log(), torch.tensor([0, 0, 1, 0]))
    assert scores.error == 0.25
    assert scores.log_likelihood == pytest.approx(math.log(0.9 * 0.1 * 0.55) / 4)
    assert scores.ece == pytest.approx((2 * 0.4 + 0.45 + 0) / 4)
