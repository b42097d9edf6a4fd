import numpy as np
import pytest
import torch
from scipy.special import ndtr

from fastsb.functional import mixture_interval
from tests.helpers import EPS, assert_matches_reference


def mixtures(components, columns, spread, scale_shape):
    means = spread * torch.randn(components, columns)
    return means, torch.randn(scale_shape).exp(), torch.randn(components).softmax(0)


@pytest.mark.parametrize(("components", "columns"), [(1, 5), (7, 0), (3, 1), (6, 131)])
@pytest.mark.parametrize("shared", [0, 1, 2])
def test_values_and_gradients(fused, components, columns, shared):
    shape = (*[1] * shared, *(components, columns)[shared:])
    inputs = mixtures(components, columns, 0.5, shape)
    assert_matches_reference(lambda *t: mixture_interval(*t, 0.05), inputs)


@pytest.mark.parametrize("spread", [1e-3, 3, 1e5])
@pytest.mark.parametrize("tail", [0.5, 0.025, 1e-6, 1e-16])
def test_each_end_has_the_stated_tail_beyond_it(backend, spread, tail):
    means, scales, weights = mixtures(5, 40, spread, (5, 40))
    ends = mixture_interval(means, scales, weights, tail).double().numpy()
    means, scales, weights = (t.double().numpy() for t in (means, scales, weights))
    for sign, end in zip((1, -1), ends, strict=True):
        rounding = 4 * EPS * np.abs(end)
        less, more = (
            weights @ ndtr((sign * (end - means) + d) / scales) for d in (-rounding, rounding)
        )
        assert (less <= tail * (1 + 1e-4)).all()
        assert (more >= tail * (1 - 1e-4)).all()


def test_gradients_are_those_of_the_ends():
    inputs = [t.double().requires_grad_() for t in mixtures(3, 4, 1.0, (3, 4))]
    torch.autograd.gradcheck(lambda *t: mixture_interval(*t, inputs[2].detach(), 0.1), inputs[:2])


def test_a_nan_spoils_only_its_own_mixture(backend):
    means, scales, weights = mixtures(3, 3, 1.0, (3, 3))
    means[1, 0] = scales[2, 1] = torch.nan
    assert mixture_interval(means, scales, weights, 0.1).isnan().tolist() == [[1, 1, 0]] * 2


def test_components_without_noise_are_points(backend):
    means, weights = torch.tensor([[-2.0], [1.0], [5.0]]), torch.tensor([0.1, 0.6, 0.3])
    ends = mixture_interval(means, torch.zeros(1, 1), weights, 0.2)
    torch.testing.assert_close(ends, torch.tensor([[1.0], [5.0]]))
