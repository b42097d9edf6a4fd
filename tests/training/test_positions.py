"""The built-in likelihoods on outputs for each token or pixel."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import fastsb
from fastsb.training import (
    BernoulliLikelihood,
    CategoricalLikelihood,
    GaussianLikelihood,
    HeteroscedasticLikelihood,
    fit,
    predict,
)

X = torch.randn(120, 5, 4, generator=torch.Generator().manual_seed(0))
IS_IGNORED = X[..., 3] > 0.5
CLASSES = X[..., :3].argmax(2).masked_fill(IS_IGNORED, -100)


def test_a_rows_loss_is_the_sum_over_the_positions_that_count():
    logits = torch.randn(2, 120, 5, 3)
    total = F.cross_entropy(logits.flatten(0, 2), CLASSES.repeat(2, 1).flatten(), reduction="sum")
    torch.testing.assert_close(CategoricalLikelihood()(logits, CLASSES), total / 240)
    pixels = CategoricalLikelihood()(logits.mT[..., None], CLASSES[..., None])
    torch.testing.assert_close(pixels, total / 240)
    y = (X[..., 0] > 0).float()
    losses = F.binary_cross_entropy_with_logits(logits[0, ..., 0], y, reduction="none")
    got = BernoulliLikelihood()(logits[:1, ..., :1], y.masked_fill(IS_IGNORED, -100))
    torch.testing.assert_close(got, losses[~IS_IGNORED].sum() / 120)


@pytest.mark.parametrize(
    ("make", "outputs", "y"),
    [
        (CategoricalLikelihood, 3, CLASSES),
        (BernoulliLikelihood, 1, (X[..., :1] > 0).float().masked_fill(IS_IGNORED[..., None], -100)),
        (GaussianLikelihood, 2, X[..., :2] + 0.1 * X[..., 2:]),
        (lambda: GaussianLikelihood(outputs=2), 2, X[..., :2] + 0.1 * X[..., 2:]),
        (HeteroscedasticLikelihood, 2, X[..., :1] + 0.1 * X[..., 3:]),
    ],
)
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.long_grid
def test_a_default_fit_learns_and_predicts_each_token(make, outputs, y, ragged):
    stack = fastsb.nn.AdaptiveDepthMLP(12, 4)
    model, likelihood = nn.Sequential(nn.Linear(4, 12), stack, nn.Linear(12, outputs)), make()
    before = predict(model, likelihood, X, num_samples=2).log_prob(y)
    batches = [(X[i : i + 20, : 5 - i % 3], y[i : i + 20, : 5 - i % 3]) for i in range(0, 120, 20)]
    data = [DataLoader(batches, batch_size=None)] if ragged else [X, y]
    options = {"epochs": 15} if ragged else {"epochs": 90}
    fit(model, likelihood, *data, validation=(X, y), num_samples=1, seed=0, **options)
    after = predict(model, likelihood, X, num_samples=2).log_prob(y)
    assert after.shape == y.shape
    assert after.mean() > before.mean() + 0.2
    assert not after[y == -100].any()


def test_the_axis_of_the_classes_is_found_once_and_stored(tmp_path):
    model, likelihood = nn.Conv1d(4, 3, 1), CategoricalLikelihood()
    fit(model, likelihood, X.mT, CLASSES, epochs=60, lr=0.1, seed=0)
    fastsb.save(likelihood, tmp_path / "likelihood")
    guesses = predict(model, fastsb.load(tmp_path / "likelihood"), X.mT).probs.argmax(2)
    assert (guesses == CLASSES)[~IS_IGNORED].float().mean() > 0.9


def test_labels_of_another_length_are_refused():
    with pytest.raises(ValueError, match=r"y must have shape.*\(120, 5\)"):
        fit(nn.Linear(4, 3), CategoricalLikelihood(), X, CLASSES[:, 1:], epochs=1)
