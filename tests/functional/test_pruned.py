"""The prediction kernels, against torch's own operations."""

import pytest
import torch
import torch.nn.functional as F

import fastsb.functional as SF
from fastsb.functional import pooled_conv, sparse_linear


@pytest.mark.parametrize("pairs", [False, True])
@pytest.mark.parametrize(
    ("images", "weight", "padding"),
    [
        ((3, 1, 12, 12), (20, 1, 5, 5), (0, 0)),
        ((2, 7, 9, 6), (130, 7, 3, 2), (1, 2)),
        ((0, 2, 2, 2), (2, 2, 1, 1), (0, 0)),
        ((40, 3, 17, 17), (18, 3, 3, 3), (0, 0)),
    ],
    ids=str,
)
def test_the_fused_convolution(isa, pairs, images, weight, padding):
    def layers(x, weight, bias):
        h = F.conv2d(x, weight, bias, padding=padding)
        return F.max_pool2d(SF.winners(h, 2, dim=1) if pairs else h.relu(), 2)

    # Eighths add up exactly, so the winners are the same, ties included.
    given = [torch.randn(shape).mul(8).round() / 8 for shape in (images, weight, weight[:1])]
    given[0].flatten()[-1:] = torch.nan
    torch.set_num_threads(3)
    for bias in (given[2], None):
        ours, expected = pooled_conv(*given[:2], bias, padding, pairs), layers(*given[:2], bias)
        torch.testing.assert_close(ours, expected, rtol=0, atol=0, equal_nan=True)
    assert pooled_conv(given[0].requires_grad_(), *given[1:], padding, pairs) is None


@pytest.mark.parametrize(("rows", "features", "outputs"), [(48, 1, 1), (129, 17, 5), (300, 90, 33)])
@pytest.mark.parametrize("selected", [False, True])
def test_the_sparse_product(isa, rows, features, outputs, selected):
    index = torch.randperm(features)[: features // 2 + 1] if selected else None
    x = torch.randint(-9, 9, (features, rows)).float().T
    read = x[:, index] if selected else x
    weight = torch.randint(-9, 9, (outputs, read.shape[1])).float()
    weight *= torch.rand_like(weight) < 0.15
    torch.set_num_threads(3)
    for bias in (torch.arange(outputs).float(), None):
        assert torch.equal(sparse_linear(x, index, weight, bias), F.linear(read, weight, bias))


def test_the_sparse_product_declines_what_it_cannot_do():
    x, weight = torch.ones(64, 30), torch.eye(30)
    assert torch.equal(sparse_linear(x, None, weight, None), x)
    assert sparse_linear(x, None, weight + 1, None) is None
    assert sparse_linear(x, torch.arange(30) + 1, weight, None) is None
    assert sparse_linear(x[:, :29], None, weight, None) is None
    assert sparse_linear(x.double(), None, weight.double(), None) is None
    assert sparse_linear(x, None, weight.requires_grad_(), None) is None
