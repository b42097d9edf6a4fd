"""The choice of backend, instruction set and threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastsb
import fastsb.functional as SF
from fastsb.kernels import cpu, kernels_for, reference
from tests.helpers import python, stack_inputs


def test_backend_blocks_nest_and_unwind():
    x = torch.ones(1)
    with fastsb.backend("reference"):
        with pytest.raises(KeyError), fastsb.backend("cpu"):
            raise KeyError(kernels_for(x))
        assert kernels_for(x) is reference
        with fastsb.backend("cpu"):
            assert kernels_for(x) is cpu
    assert kernels_for(x) is cpu


def test_only_plain_float32_cpu_memory_reaches_the_kernels():
    class Subclass(torch.Tensor):
        pass

    x = torch.ones(3)
    assert kernels_for(x.double()) is reference
    assert kernels_for(x, x.as_subclass(Subclass)) is reference
    assert SF.concrete_bernoulli(x.to("meta"), 0.1).device.type == "meta"


def test_the_default_dtype_and_device_do_not_matter():
    inputs = stack_inputs()
    expected = SF.masked_residual_stack(*inputs)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            assert torch.equal(SF.masked_residual_stack(*inputs), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_calls_from_several_python_threads():
    cases = [[t.requires_grad_() for t in stack_inputs(batch=90 + i, width=60)] for i in range(8)]

    def run(inputs):
        return torch.autograd.grad(SF.masked_residual_stack(*inputs).square().sum(), inputs)

    with ThreadPoolExecutor(4) as pool:
        for inputs, got in zip(cases * 5, pool.map(run, cases * 5), strict=True):
            assert all(map(torch.equal, got, run(inputs)))


@pytest.mark.parametrize(
    ("variable", "value", "shown"),
    [
        ("FASTSB_ISA", "baseline", "baseline (chosen by FASTSB_ISA"),
        ("FASTSB_BACKEND", "reference", "reference (chosen by FASTSB_BACKEND"),
        ("FASTSB_ISA", "avx9", "FASTSB_ISA on this CPU must be one of"),
        ("FASTSB_BACKEND", "gpu", "fastsb: FASTSB_BACKEND must be one of"),
    ],
)
@pytest.mark.long_grid
def test_environment_variables(variable, value, shown):
    result = python("-m", "fastsb", "info", check=False, **{variable: value})
    assert shown in result.stdout + result.stderr
    assert result.returncode == ("must be" in shown)
