"""Prediction: hard masks, width 100, 10,000 rows, 100 samples, running statistics."""

import statistics
import time

import numpy as np
import torch
import torch.nn.functional as F

import fastsb.functional as SF
from bench import workloads

WIDTH, ROWS, SAMPLES = 100, 10_000, 100


def new_output():
    """NumPy asks for huge pages, as fastsb does; torch.empty would handicap the contenders."""
    return torch.from_numpy(np.empty((SAMPLES, ROWS, WIDTH), np.float32))


def fold(masks, weight, bias, gain, shift, mean, var):
    """Each layer's batch norm and mask as one scale and one offset, (S, 1, M) each."""
    scale = gain * torch.rsqrt(var + 1e-5)
    offset = shift - mean * scale
    z = masks.transpose(0, 1)[:, :, None]
    return list(zip(weight, bias, z * scale[:, None, None], z * offset[:, None, None], strict=True))


def run_layers(h, layers, out):
    """The first layer broadcasts over the samples, if the scales have that axis."""
    for k, (weight, bias, scale, offset) in enumerate(layers):
        y = F.leaky_relu_(F.linear(h, weight, bias))
        h = (h.addcmul_(y, scale) if k else torch.addcmul(h, y, scale)).add_(offset)
    out.copy_(h)


def in_chunks(run, chunk, h, layers, out):
    for start in range(0, ROWS, chunk):
        run(h[start : start + chunk], layers, out[..., start : start + chunk, :])


@torch.no_grad()
def test_predict(race, threads):
    h, packed = torch.randn(ROWS, WIDTH), workloads.parameters(len(workloads.KEEP), WIDTH)
    mean, var = torch.rand(2, len(workloads.KEEP), WIDTH) + 0.5
    stats = mean, var, torch.ones(mean.shape, dtype=torch.int64)
    keep = workloads.KEEP[:, None].expand(SAMPLES, -1, WIDTH)
    inputs = [[torch.bernoulli(keep)] for _ in range(7)]

    def ours(z):
        return SF.masked_residual_stack(h, z, *packed, running_stats=stats, training=False)

    def loop(chunk):
        def run(z):
            out, layers = new_output(), fold(z, *packed, mean, var)
            for s, depth in enumerate(workloads.depths(z)):
                own = [(w, b, scale[s], offset[s]) for w, b, scale, offset in layers[:depth]]
                in_chunks(run_layers, chunk, h, own, out[s])
            return out

        return run

    def batched(function, chunk):
        def run(z):
            out, layers = new_output(), fold(z, *packed, mean, var)
            in_chunks(function, chunk, h, layers[: max(workloads.depths(z))], out)
            return out

        return run

    def seconds(contender):
        """Also verifies it, and compiles it before the clock starts."""
        assert torch.allclose(contender(inputs[0][0]), expected, rtol=1e-4, atol=1e-3)
        start = time.perf_counter()
        contender(inputs[0][0])
        return time.perf_counter() - start

    # Each PyTorch contender runs at the best of several chunk sizes.
    expected = ours(inputs[0][0])
    compiled = torch.compile(run_layers, fullgraph=True, dynamic=False)
    contenders = {
        "loop": min((loop(n) for n in (500, 2000, ROWS)), key=seconds),
        "batched": min((batched(run_layers, n) for n in (10, 40, 200)), key=seconds),
        "compiled": min((batched(compiled, n) for n in (10, 40, 200)), key=seconds),
    }
    flops = statistics.mean(workloads.live_flops(z, ROWS) for (z,) in inputs)
    # Some virtual machines return idle memory to their host within seconds, and faulting 400 MB
    # back in takes longer than the prediction. Touching it first spares every contender that.
    race(
        "predict",
        {**contenders, "fastsb": ours},
        inputs,
        warm=lambda: new_output().zero_(),
        flops=flops,
    )
