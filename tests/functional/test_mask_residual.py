import pytest
import torch

from fastsb.functional import mask_residual
from tests.helpers import assert_matches_reference

SHAPES = [((5, 17), 1), ((3, 129, 7), 1), ((33, 2), 0), ((2, 3, 1), 2), ((0, 4), 1), ((900, 70), 1)]


@pytest.mark.parametrize(("shape", "axis"), SHAPES)
@pytest.mark.parametrize("cutoff", [None, 0.3])
def test_values_and_gradients(fused, shape, axis, cutoff):
    inputs = torch.randn(shape), torch.rand(shape[axis]), torch.randn(shape)
    assert_matches_reference(lambda *t: mask_residual(*t, axis, cutoff), inputs)


def test_channels_last_stays_so(fused):
    y, h = (torch.randn(2, 5, 3, 4).to(memory_format=torch.channels_last) for _ in range(2))
    assert mask_residual(y, torch.rand(5), h, 1, 0.3).stride() == h.stride()
    assert_matches_reference(lambda *t: mask_residual(*t, 1, 0.3), (y, torch.rand(5), h))


def test_a_dropped_feature_hides_even_a_nan(backend):
    y, h = torch.tensor([[torch.nan, 2]]), torch.ones(1, 2)
    assert mask_residual(y, torch.tensor([1e-5, 0.5]), h, 1, 1e-4).tolist() == [[1, 2]]
