import pytest
import torch
from torch import distributions

import fastsb
from fastsb.models import MLP
from fastsb.training import CategoricalLikelihood, GaussianLikelihood


def test_the_gaussian_mixture_is_torchs():
    draws, y = torch.randn(7, 20, 1), torch.randn(20)
    ours = GaussianLikelihood(0.3).predictive(draws)
    components = distributions.Normal(draws[..., 0].T, 0.3)
    theirs = distributions.MixtureSameFamily(
        distributions.Categorical(torch.ones(20, 7)), components
    )
    torch.testing.assert_close(
        (ours.mean, ours.stddev, ours.log_prob(y), ours.log_prob(y[:, None]), ours.cdf(y)),
        (theirs.mean, theirs.stddev, theirs.log_prob(y), theirs.log_prob(y), theirs.cdf(y)),
    )
    for end, level in zip(ours.interval(0.8), (0.1, 0.9), strict=True):
        torch.testing.assert_close(theirs.cdf(end), torch.full((20,), level))
    with pytest.raises(ValueError, match="confidence_level"):
        ours.interval(90)


def test_calibration_separates_the_noise_from_the_spread_of_the_draws():
    draws, likelihood = torch.randn(3, 5000, 1), GaussianLikelihood()
    y = draws[torch.randint(3, (5000,)), torch.arange(5000), 0] + 0.2 * torch.randn(5000)
    likelihood.calibrate(draws, y)
    assert likelihood.log_scale.exp().item() == pytest.approx(0.2, rel=0.05)


@pytest.mark.parametrize("noise", [0.01, 0.3, 1.0, 30.0])
@pytest.mark.parametrize("samples", [1, 4, 60])
def test_calibration_ends_at_the_most_likely_scale_of_each_output(samples, noise):
    draws, likelihood = (
        torch.randn(samples, 300, 2).double(),
        GaussianLikelihood(outputs=2).double(),
    )
    y = draws[0] + noise * torch.tensor([1.0, 2.0]) * torch.randn(300, 2)
    likelihood.calibrate(draws, y)
    scales = (likelihood.log_scale.detach() + torch.tensor([-1e-3, 0, 1e-3])[:, None]).exp()
    log_probs = distributions.Normal(draws, scales[:, None, None]).log_prob(y)
    assert log_probs.logsumexp(1).sum(1).argmax(0).tolist() == [1, 1]


def test_classes_average_probabilities():
    draws = torch.tensor([[[0.99, 0.01]], [[0.5, 0.5]]]).log() + torch.tensor([[[3.0]], [[-1.0]]])
    likelihood = CategoricalLikelihood()
    torch.testing.assert_close(likelihood.predictive(draws).probs, torch.tensor([[0.745, 0.255]]))
    torch.testing.assert_close(likelihood(draws, torch.tensor([1])), -torch.tensor(0.005).log() / 2)


@pytest.mark.parametrize("classify", [False, True])
def test_minibatch_losses_add_up_to_the_full_loss(backend, classify):
    likelihood = CategoricalLikelihood() if classify else GaussianLikelihood(0.5)
    model, x = MLP(3, 2, width=8, norm=False), torch.randn(30, 3)
    y = torch.randint(2, (30,)) if classify else torch.randn(30, 2)

    def loss(rows):
        torch.manual_seed(1)
        return likelihood(model(x[rows], 4), y[rows]) + fastsb.kl_loss(model, 30)

    parts = torch.arange(30).split([7, 20, 3])
    torch.testing.assert_close(sum(loss(rows) * len(rows) for rows in parts) / 30, loss(...))
