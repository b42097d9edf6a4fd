"""The comparison with the float64 reference, and child processes."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import fastsb
from fastsb.kernels.cpu import native

ROOT = Path(__file__).parent.parent
ISAS = native.supported_isas() if native else []
EPS = torch.finfo(torch.float32).eps

needs_data = pytest.mark.skipif(
    not os.environ.get("FASTSB_DATA"), reason="set FASTSB_DATA to a folder with the data sets"
)


@contextmanager
def on_isa(name):
    before = native.active_isa()
    native.select_isa(name)
    with fastsb.backend("cpu"):
        yield
    native.select_isa(before)


def evaluate(function, inputs, dtype=torch.float32):
    """The outputs of function(*inputs) and the gradients of the first, for a fixed seed."""
    leaves = [t if t is None else t.detach().to(dtype).requires_grad_() for t in inputs]
    torch.manual_seed(1)
    outputs = function(*leaves)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    upstream = torch.randn(outputs[0].shape, generator=torch.Generator().manual_seed(2)).to(dtype)
    wanted = [t for t in leaves if t is not None]
    grads = torch.autograd.grad(outputs[0], wanted, upstream, materialize_grads=True)
    return [t.detach() for t in (*outputs, *grads)]


def rms(values):
    return float(values.double().square().mean().sqrt()) if values.numel() else 0.0


def assert_matches_reference(function, inputs, trials=6):
    """Each output and gradient is within 4 times float32 PyTorch's own error of the float64 result.

    With few values one float32 run can be lucky, so its error is the largest of several, on inputs
    moved by a rounding error. It counts as at least one rounding of the result.
    """
    ours = evaluate(function, inputs)
    generator, yardsticks = torch.Generator().manual_seed(3), []
    with fastsb.backend("reference"):
        exact = evaluate(function, inputs, torch.float64)
        yardsticks.append(evaluate(function, inputs))
        for _ in range(trials - 1):
            moved = [t if t is None else _jitter(t, generator) for t in inputs]
            truth = evaluate(function, moved, torch.float64)
            pairs = zip(evaluate(function, moved), truth, exact, strict=True)
            yardsticks.append([got - true + base for got, true, base in pairs])
    for i, (got, expected) in enumerate(zip(ours, exact, strict=True)):
        assert got.shape == expected.shape
        if not got.is_floating_point():
            # A count may turn on whether a mask rounds to one, which depends on the dtype.
            assert torch.equal(got, expected) or torch.equal(got, yardsticks[0][i]), f"result {i}"
            continue
        allowed = 4 * max(EPS * rms(expected), *(rms(run[i] - expected) for run in yardsticks))
        assert rms(got - expected) <= allowed, f"result {i}"


def _jitter(values, generator):
    return values * (1 + EPS * torch.randint(-2, 3, values.shape, generator=generator))


def python(*arguments, cwd=ROOT, check=True, **environment):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def stack_inputs(samples=3, layers=3, batch=19, width=21, shared=True, per_row=False, density=0.5):
    """h, masks, weight, bias, gain, shift."""
    shape = (samples, layers, batch, width) if per_row else (samples, layers, width)
    live = torch.rand(samples, layers, *[1] * per_row, width) < density
    masks = (torch.rand(shape) + 0.1) * live * (torch.rand(shape) < (0.8 if per_row else 2))
    h = torch.randn((batch, width) if shared else (samples, batch, width))
    weight = torch.randn(layers, width, width) / max(width, 1) ** 0.5
    bias, gain, shift = (0.3 * torch.randn(layers, width) for _ in range(3))
    return [h, masks, weight, bias, gain + 0.7, shift]


def fresh_stats(*shape, dtype=torch.float32):
    zeros = torch.zeros(shape, dtype=dtype)
    return zeros, zeros + 1, zeros.long()
