"""Large offsets, and the memory that prediction takes."""

import sys
import textwrap

import numpy as np
import pytest
import torch

import fastsb.functional as SF
from tests.helpers import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's memory handling")


def lazy_zeros(tmp_path, *shape):
    """A sparse file: only the pages that are touched take any memory."""
    return torch.from_numpy(np.memmap(tmp_path / "zeros", np.float32, "w+", shape=shape))


def test_offsets_past_two_to_the_31(tmp_path):
    layers, width = 2050, 1024
    weight, masks = lazy_zeros(tmp_path, layers, width, width), torch.zeros(1, layers, width)
    weight[-1, :5], masks[0, -1, :5] = torch.randn(5, width), 1
    assert weight[:-1].numel() > 2**31
    h = torch.randn(4, width, requires_grad=True)
    results = []
    for z, w in ((masks, weight), (masks[:, -1:], weight[-1:].clone())):
        out = SF.masked_residual_stack(h, z, w)
        predicted = SF.masked_residual_stack(h.detach(), z, w, norm=False)
        results.append((out, predicted, *torch.autograd.grad(out.square().sum(), h)))
    assert all(map(torch.equal, *results))
    assert not torch.equal(results[0][0][0], h)


@pytest.mark.parametrize(
    "call",
    [
        "fastsb.sample(model, x, 100, seed=0)",
        "fastsb.sample(torch.nn.Sequential(*model.children()), x, 2, seed=0)",
        "model.stack(h, num_samples=2)",
    ],
)
@pytest.mark.full
def test_prediction_needs_little_beyond_its_output(call):
    script = f"""
        import re, torch, fastsb
        def peak():
            return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        torch.set_grad_enabled(False)
        model = fastsb.models.MLP(8, start_depth=1)
        model(torch.randn(64, 8), 20)
        model.eval()
        x, h = torch.randn(150_000, 8), torch.randn(150_000, 100)
        before = peak()
        out = {call}
        print(peak() - before - out.nbytes)
    """
    assert int(python("-c", textwrap.dedent(script)).stdout) < 48 << 20
