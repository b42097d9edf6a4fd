"""The convolutional stack, forward and backward, with 3 x 3 filters and on signals."""

import math
import statistics
import time

import pytest
import torch

import fastsb.functional as SF
from bench import workloads
from bench.workloads import relative_error
from fastsb.experiments import _eager

LAYOUTS = torch.contiguous_format, torch.channels_last
IMAGES, SIGNALS = (64, 64, 14, 14), (32, 100, 1, 64)  # PyTorch has more layouts for one-line images
WORKLOADS = {
    "conv": (IMAGES, (3, 3), lambda width: workloads.masks("standard", width)),
    "conv, nothing to save": (IMAGES, (3, 3), lambda width: torch.ones(1, 3, width)),
    "uci, 1-D convolutions": (SIGNALS, (1, 3), lambda width: workloads.masks("standard", width)),
}


@pytest.mark.parametrize("workload", WORKLOADS)
def test_conv(race, threads, workload):
    shape, kernel, masks = WORKLOADS[workload]
    inputs = [[masks(shape[1]).requires_grad_()] for _ in range(11)]
    samples, depth, width = inputs[0][0].shape
    images = torch.randn(shape, requires_grad=True)
    packed = [p.requires_grad_() for p in workloads.parameters(depth, width, *kernel)]
    grad = torch.randn(samples, *images.shape)

    def ours(z):
        if kernel[0] == 1:
            signals, filters = images.squeeze(2), packed[0].squeeze(3)
            out = SF.masked_residual_conv1d_stack(signals, z, filters, *packed[1:]).unsqueeze(3)
        else:
            out = SF.masked_residual_conv_stack(images, z, *packed)
        return out, torch.autograd.grad(out, [images, z, *packed], grad)

    def theirs(stack, layout):
        """Inputs, filters and gradients arrive in the layout that the contender works in."""
        h = images.detach().contiguous(memory_format=layout).requires_grad_()
        layers = _eager.unpack(*packed)
        for layer in layers:
            layer[0].data = layer[0].data.contiguous(memory_format=layout)
        upstream = [grad.transpose(0, 1).flatten(1, 2)] if stack else grad
        upstream = [g.contiguous(memory_format=layout) for g in upstream]

        def run(z):
            depths = workloads.depths(z)
            used = layers[: max(depths)]
            out = [stack(h, z, used)] if stack else _eager.conv_loop(h, z, used, depths)
            grads = torch.autograd.grad(out, [h, z, *(p for one in used for p in one)], upstream)
            return out[0].split(width, 1) if stack else out, grads

        return run

    def verify(contender, z):
        (out, (dh, dz, *dparams)), (expected, (eh, ez, *eparams)) = ours(z), contender(z)
        assert relative_error(out, torch.stack(expected)) < 1e-5
        pairs = [(dh, eh), (dz, ez * (z != 0))]
        pairs += [(dparams[i][: len(eparams) // 4], torch.stack(eparams[i::4])) for i in range(4)]
        assert max(relative_error(*pair) for pair in pairs) < 1e-2  # see test_stack.py

    def seconds(contender):
        contender(inputs[0][0])
        start = time.perf_counter()
        for _ in range(2):
            contender(inputs[0][0])
        return time.perf_counter() - start

    # Each PyTorch contender runs in the layout that suits it best.
    compiled = torch.compile(_eager.conv_batched, fullgraph=True, dynamic=False)
    stacks = {"loop": None, "batched": _eager.conv_batched, "compiled": compiled}
    contenders = {
        name: min((theirs(stack, layout) for layout in LAYOUTS), key=seconds)
        for name, stack in stacks.items()
    }
    for z in {max(workloads.depths(z)): z for (z,) in inputs}.values():
        for contender in contenders.values():
            verify(contender, z)

    contenders["fastsb"] = ours
    peak = {
        name: statistics.mean(workloads.peak_bytes(contender, z) for (z,) in inputs[:3])
        for name, contender in contenders.items()
    }
    taps = math.prod(kernel) * images[:, 0].numel()
    flops = statistics.mean(3 * workloads.live_flops(z, taps) for (z,) in inputs)
    race(workload, contenders, inputs, flops=flops, peak_bytes=peak)
