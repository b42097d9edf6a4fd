"""Which arithmetic the stacks' products use, and how TF32 operands are rounded."""

import math
from contextlib import contextmanager

import pytest
import torch

import fastsb.functional as SF
from fastsb.models import MLP
from tests.gpu.counting import device_work
from tests.gpu.test_step_counts import new_run
from tests.helpers import rms, stack_inputs
from tests.triton_backend import precision

PRECISIONS = {"ieee", "tf32", "fp16", "bf16"}


@contextmanager
def in_tf32():
    with (
        precision(torch.backends.cuda.matmul, "tf32"),
        precision(torch.backends.cudnn.conv, "tf32"),
    ):
        yield


def nearest_tf32(value):
    """Round to 11 significant bits, with ties away from zero."""
    fraction, exponent = math.frexp(value)
    return math.copysign(math.ldexp(math.floor(abs(fraction) * 2**11 + 0.5), exponent - 11), value)


def times_one(values, device):
    """Return each value as a product sees it: a layer adds value * 1 to a state of zero."""
    h = torch.stack([values, torch.zeros_like(values)], 1).to(device)
    masks = torch.tensor([[[0.0, 1.0]]], device=device)
    weight = torch.tensor([[[0.0, 0.0], [1.0, 0.0]]], device=device)
    with in_tf32():
        out = SF.masked_residual_stack(h, masks, weight, norm=False, negative_slope=1.0)
    return out[0, :, 1].cpu()


def test_tf32_operands_are_rounded_to_the_nearest(device):
    edges = torch.tensor([0, 1 + 2**-11, 1 + 2**-11 - 2**-23, 1 + 3 * 2**-11, 2 - 2**-23])
    values = torch.cat([edges, -edges, torch.randn(100) * 10.0 ** torch.randint(-30, 30, (100,))])
    assert times_one(values, device).tolist() == [*map(nearest_tf32, values.tolist())]


def test_rounding_keeps_infinities_and_nans(device):
    # A GPU's own NaN has all its bits set, so that adding half a unit would carry it to zero.
    nans = torch.tensor([0x7FFFFFFF, 0x7FC00000, -1], dtype=torch.int32).view(torch.float32)
    out = times_one(torch.cat([torch.tensor([math.inf, -math.inf]), nans]), device)
    assert out[:2].tolist() == [math.inf, -math.inf]
    assert out[2:].isnan().all()


@pytest.mark.parametrize(
    ("h_shape", "kernel", "own_launches"),
    [
        pytest.param((64, 16), (), 6, id="small"),
        pytest.param((257, 16), (), 6, id="tiled", marks=pytest.mark.full),
        pytest.param((2, 16, 5, 5), (3, 3), 6, id="conv"),
        pytest.param((5, 16, 9, 7), (3, 3), 6, id="conv, several tiles", marks=pytest.mark.full),
        pytest.param((2, 16, 5, 5), (3, 3), 1, id="deep", marks=pytest.mark.full),
    ],
)
def test_tf32_biases_neither_the_output_nor_the_gradients(
    device, monkeypatch, h_shape, kernel, own_launches
):
    """All the terms are positive, so truncation would shrink every product by about 7e-4."""
    from fastsb.kernels.triton._stack import _tiled

    monkeypatch.setattr(_tiled, "_OWN_LAUNCHES", own_launches)
    layers = 2 if own_launches == 1 else 1
    inputs = torch.rand(h_shape), torch.ones(1, layers, 16), torch.rand(layers, 16, 16, *kernel)
    upstream = torch.rand(1, *h_shape)
    stack = SF.masked_residual_conv_stack if kernel else SF.masked_residual_stack

    def results(place, dtype):
        h, masks, weight = (t.to(place, dtype, copy=True).requires_grad_() for t in inputs)
        out = stack(h, masks, weight, norm=False)
        grads = torch.autograd.grad(out, [h, weight], upstream.to(out))
        return [t.detach().cpu() for t in (out, *grads)]

    with in_tf32():
        pairs = zip(results(device, torch.float32), results("cpu", torch.float64), strict=True)
    for got, exact in pairs:
        relative_error = got / exact - 1
        assert 2e-6 < rms(relative_error) < 2e-4  # The lower bound shows that TF32 was in use.
        assert abs(relative_error.mean()) < 7e-5


def precisions_used(run):
    with device_work() as work:
        run()
    return {word for name in work.launches for word in name.split()} & PRECISIONS


@pytest.mark.parametrize("rows", [128, 256, 300])
@pytest.mark.parametrize(("setting", "expected"), [("none", "ieee"), ("tf32", "tf32")])
def test_dense_stacks_follow_torchs_setting(stand_in, rows, setting, expected):
    inputs = [t.to(stand_in).requires_grad_() for t in stack_inputs(2, 8, rows, 20)]
    with precision(torch.backends.cuda.matmul, setting):
        used = precisions_used(lambda: SF.masked_residual_stack(*inputs).sum().backward())
    assert used == {expected}


@pytest.mark.parametrize("route", ["module", "fit"])
@pytest.mark.parametrize(
    ("rows", "dtype", "expected"),
    [
        (128, torch.bfloat16, "tf32"),
        (256, torch.float16, "tf32"),
        (300, torch.bfloat16, "bf16"),
        (300, torch.float16, "fp16"),
    ],
)
def test_autocast_takes_dense_stacks_to_the_tensor_cores(
    stand_in, monkeypatch, route, rows, dtype, expected
):
    # torch has no autocast for the stand-in device, so only fastsb's own code sees this.
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda kind="cuda": kind == "cuda")
    monkeypatch.setattr(torch, "get_autocast_dtype", lambda _: dtype)
    run = new_run(MLP(8, 3), stand_in, samples=5)
    x, y = torch.empty(rows, 8, device=stand_in), torch.empty(rows).long().to(stand_in)
    steps = {
        "module": lambda: run.model(x).sum().backward(),
        "fit": lambda: run.step_on(x, y, 1e-3),
    }
    assert precisions_used(steps[route]) == {expected}
