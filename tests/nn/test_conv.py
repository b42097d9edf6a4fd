import pytest
import torch
import torch.nn.functional as F

import fastsb
from fastsb.models import ConvNet
from fastsb.nn import AdaptiveDepthConv2d, MaskedResidualConv2d
from fastsb.training import CategoricalLikelihood, fit, predict


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("kernel_size", [1, 3, (5, 5)])
def test_the_stack_keeps_the_shape_and_the_layout(backend, layout, kernel_size):
    stack = AdaptiveDepthConv2d(6, 3, kernel_size=kernel_size)
    x = torch.randn(4, 6, 5, 7).contiguous(memory_format=layout)
    assert torch.equal(stack.eval()(x), x)
    assert stack.train()(x).stride() == x.stride()
    draws = stack(x, num_samples=3)
    assert draws.shape == stack(draws, sample_dim=0).shape == (3, 4, 6, 5, 7)
    assert not torch.equal(draws[0], draws[1])


def test_the_layer_is_torchs_layers(backend):
    layer, norm = MaskedResidualConv2d(5), torch.nn.BatchNorm2d(5, affine=False, momentum=None)
    x, mask = torch.randn(4, 5, 6, 6), torch.tensor([1, 0, 0.5, 1, 0])
    for training in (True, False):
        y = norm.train(training)(F.leaky_relu(F.conv2d(x, layer.weight, layer.bias, padding=1)))
        expected = x + y * (layer.gain * mask)[:, None, None]
        torch.testing.assert_close(layer.train(training)(x, mask), expected)
    assert layer.running_count.tolist() == [1, 0, 1, 1, 0]


def test_the_authors_form_masks_whole_channels():
    stack = AdaptiveDepthConv2d(16, 2, mask_input=True, start=(5, 5)).eval()
    draws = stack(torch.ones(2, 16, 3, 3), num_samples=4)
    assert torch.equal(draws, draws[:, :1, :, :1, :1].expand_as(draws))
    assert draws.unique().tolist() == [0, 1]


def test_the_image_network_tells_stripes_apart():
    y = torch.arange(160) % 2
    lines = torch.randn(160, 1, 8, 1).expand(-1, -1, -1, 8)
    x = torch.where(y[:, None, None, None] == 1, lines, lines.mT) + 0.3 * torch.randn(lines.shape)
    model, likelihood = ConvNet(1, 2, width=8, max_depth=4), CategoricalLikelihood()
    fit(model, likelihood, x[:120], y[:120], epochs=15, batch_size=20)
    assert (predict(model, likelihood, x[120:]).probs.argmax(1) == y[120:]).float().mean() > 0.9
    whole = fastsb.sample(model, x, 3, seed=0)
    torch.testing.assert_close(fastsb.sample(model, x, 3, seed=0, chunk_size=7), whole)
    assert fastsb.summary(model).stacks[0].parameters == 4 * (8 * 8 * 9 + 3 * 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: AdaptiveDepthConv2d(4, kernel_size=2), "kernel_size must be odd"),
        (lambda: MaskedResidualConv2d(4, (1, 3)), "kernel_size must be an integer"),
        (lambda: AdaptiveDepthConv2d(0), "channels must be at least 1"),
        (lambda: AdaptiveDepthConv2d(4)(torch.ones(2, 5, 5, 4)), r"\(\.\.\., 4, H, W\)"),
        (lambda: AdaptiveDepthConv2d(4)(torch.ones(2, 4, 5, 5), sample_dim=1), "sample_dim"),
        (lambda: ConvNet()(torch.ones(2, 28, 28)), "channels come before the pixels"),
        (lambda: ConvNet()(torch.ones(2, 1, 28, 28, dtype=torch.uint8)), "floating-point"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
