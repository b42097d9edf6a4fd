"""The choice of the Triton backend, and the check that guards each operation."""

import gc
import itertools

import pytest
import torch

import fastsb
import fastsb.functional as SF
from fastsb.functional._fused import Fused
from fastsb.kernels import _gpu, _self_test, cpu, kernels_for, reference
from fastsb.kernels._self_test import OPERATIONS
from tests.helpers import python, stack_inputs
from tests.triton_backend import HAS_GPU, needs_triton, precision


@pytest.mark.interpreted_tiles(rows=128)
@pytest.mark.parametrize(
    "operation",
    [pytest.param(name, marks=[pytest.mark.full] * name.endswith("16")) for name in OPERATIONS],
)
@pytest.mark.full
def test_each_operation_passes_its_check(device, operation):
    with precision(torch.backends.cudnn.conv, "tf32"):  # This is torch's default.
        assert _gpu._check(operation, device) == ""


def test_the_checks_launch_every_kernel(device, monkeypatch):
    from fastsb.kernels.triton import _launch
    from fastsb.kernels.triton._stack import _tiled

    launched = set()
    monkeypatch.setattr(_launch.Kernel, "_run", lambda kernel, *_: launched.add(kernel.name))
    monkeypatch.setattr(_tiled, "INTERPRETED", False)  # which avoids bfloat16
    for name, operation in itertools.product(("ieee", "tf32"), OPERATIONS):
        with precision(torch.backends.cuda.matmul, name):
            assert _self_test.mismatch(_gpu.kernels, operation, device)  # as nothing is computed
    assert launched == {kernel.name for kernel in _launch.KERNELS}


def test_each_precision_has_a_check_of_its_own(device, monkeypatch):
    checked = []
    monkeypatch.setattr(_gpu, "_failures", {})
    monkeypatch.setattr(_gpu, "_CHECKED_ON", (device.type,))
    monkeypatch.setattr(_gpu, "_check", lambda operation, _: checked.append(operation) or "wrong")
    inputs = [t.to(device) for t in stack_inputs(1, 1, 257, 3)]
    for name, dtype in [
        *[("ieee", torch.float32)] * 2,
        ("tf32", torch.float32),
        ("tf32", torch.float16),
        ("tf32", torch.bfloat16),
    ]:
        with (
            precision(torch.backends.cuda.matmul, name),
            pytest.raises(RuntimeError, match="wrong"),
        ):
            SF.masked_residual_stack(*(t.to(dtype) for t in inputs))
    assert checked == [*["tiled_stack"] * 2, "tiled_stack in float16", "tiled_stack in bfloat16"]


def test_every_fused_operation_has_a_kernel_and_a_check(device):
    operations = {op.name: op for op in gc.get_objects() if type(op) is Fused}
    without_backward = {"update", "mixture_interval"}
    assert operations.keys() == {n for n in OPERATIONS if "stack" not in n} - without_backward
    for (name, op), kernels in itertools.product(operations.items(), (cpu, _gpu.kernels)):
        assert hasattr(kernels, name)
        assert hasattr(kernels, f"{name}_backward") != op.is_loss


def wrong_gradient(args, grad):
    return (torch.zeros_like(args.logits),)


def no_compiler(*arguments):
    raise OSError("ptxas is missing")


@pytest.mark.parametrize(
    ("name", "broken", "cause"),
    [
        ("concrete_backward", wrong_gradient, "result 1, of norm"),
        ("concrete", no_compiler, "ptxas"),
    ],
)
def test_a_failed_check_warns_once_and_falls_back(device, monkeypatch, name, broken, cause):
    monkeypatch.setattr(_gpu.kernels, name, broken)
    monkeypatch.setattr(_gpu, "_failures", {})
    monkeypatch.setattr(_gpu, "_CHECKED_ON", (device.type,))
    state = torch.get_rng_state()
    with pytest.warns(RuntimeWarning, match=f"slow PyTorch reference.*concrete.*{cause}") as caught:
        verdicts = [
            _gpu.is_verified(op, device, False) for op in ("concrete", "concrete", "gumbel")
        ]
    assert (verdicts, len(caught)) == ([False, False, True], 1)
    assert torch.equal(torch.get_rng_state(), state)
    logits = torch.randn(5, device=device)
    with pytest.raises(RuntimeError, match=f"'triton' backend is not available.*{cause}"):
        SF.concrete_bernoulli(logits, 0.5)
    if HAS_GPU:
        with fastsb.backend("auto"):
            assert kernels_for(logits, operation="concrete") is reference
            assert SF.concrete_bernoulli(logits, 0.5).isfinite().all()


def test_a_tensor_changed_between_the_passes_never_reaches_a_kernel(device):
    inputs = [t.to(device).requires_grad_() for t in stack_inputs(1, 1, 4, 3)]
    out = SF.masked_residual_stack(*inputs)
    for changed in (inputs[2].data[:, :2], inputs[2].data.double()):
        inputs[2].data = changed
        with pytest.raises(RuntimeError, match="do not convert, resize or free"):
            out.sum().backward(retain_graph=True)


USE = """
import sys, torch, fastsb
assert "triton" not in sys.modules
{}
with fastsb.backend("triton"):
    print(fastsb.functional.concrete_bernoulli(torch.zeros(3), 1.0).shape)
"""


@needs_triton
@pytest.mark.parametrize(
    ("interpret", "before", "shown"),
    [
        ("1", "", "torch.Size([3])"),
        ("0", "", "set TRITON_INTERPRET=1"),
        ("1", "sys.modules['triton'] = None", "install fastsb[triton]"),
    ],
)
@pytest.mark.full
def test_cpu_tensors_need_the_interpreter(interpret, before, shown):
    result = python("-c", USE.format(before), check=False, TRITON_INTERPRET=interpret)
    assert shown in result.stdout + result.stderr


def test_an_old_gpu_takes_the_reference(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    monkeypatch.setattr(_gpu, "unavailable", _gpu.unavailable.__wrapped__)
    monkeypatch.setattr(_gpu, "_failures", {})
    with pytest.warns(RuntimeWarning, match="8.0 or more, got Tesla T4") as caught:
        assert not any(_gpu.is_verified(op, torch.device("cuda", 0), False) for op in OPERATIONS)
    assert len(caught) == 1
