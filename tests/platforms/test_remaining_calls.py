"""Calls that the other kernel tests do not make, and that a new processor could get wrong.

`make test-arm` needs every entry point to be called, and every kernel to run on two threads too.
"""

import pytest
import torch
import torch.nn.functional as F

import fastsb
from fastsb.functional import mask_residual
from fastsb.kernels import cpu
from fastsb.kernels.cpu import _memory
from fastsb.training._optimizer import LayerwiseOptimizer
from tests.functional.networks import Ensemble
from tests.helpers import assert_matches_reference


@pytest.fixture(params=[1, 2], ids="{}-threads".format)
def threads(request):
    torch.set_num_threads(request.param)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (7, 19, 5), (33, 261, 259), (259, 263, 35)], ids=str)
@pytest.mark.parametrize("transposed", ["neither", "x", "weight"])
def test_the_plain_product(isa, threads, sizes, transposed):
    # Small integers add up exactly, in any order.
    rows, inputs, outputs = sizes
    x, weight, bias = (
        torch.randint(-9, 9, shape).float()
        for shape in ((rows, inputs), (outputs, inputs), (outputs,))
    )
    x = x.T.contiguous().T if transposed == "x" else x
    weight = weight.T.contiguous().T if transposed == "weight" else weight
    assert torch.equal(cpu.linear(x, weight, bias).double(), x.double() @ weight.double().T + bias)


def test_a_large_masked_residual(isa, threads):
    inputs = torch.randn(2, 257, 131), torch.rand(257), torch.randn(2, 257, 131)
    assert_matches_reference(lambda *tensors: mask_residual(*tensors, 1, 0.3), inputs, trials=2)


@pytest.mark.parametrize("kind", ["adamw", "sgd"])
def test_a_large_update(isa, threads, kind):
    def updated_weight():
        torch.manual_seed(0)
        layer = torch.nn.Linear(263, 259)
        optimizer = LayerwiseOptimizer(layer, kind, weight_decay=0.1, momentum=0.9)
        for _ in range(2):
            for parameter in layer.parameters():
                parameter.grad = torch.randn_like(parameter)
            optimizer.step(0.01, torch.zeros(()))
        return layer.weight

    with fastsb.backend("reference"):
        expected = updated_weight()
    torch.testing.assert_close(updated_weight(), expected, atol=3e-7, rtol=1e-6)


@torch.no_grad()
def test_a_long_prediction(isa, threads):
    case = Ensemble(rows=1001, width=33, fixed=True)
    masks = case.random_masks()
    got, exact = case.predict(masks, torch.float32), case.predict(masks, torch.float64)
    assert (got - exact).abs().max() < 2e-6 * exact.abs().max()


def test_subnormal_numbers_are_not_flushed_to_zero(isa):
    x = torch.randint(-9, 9, (7, 19)) * 2.0**-149
    weight = torch.randint(-9, 9, (21, 19)).float()
    expected = F.linear(x.double(), weight.double())
    assert expected.any()
    assert torch.equal(cpu.linear(x, weight, None).double(), expected)


def test_a_buffer_large_enough_for_huge_pages_holds_its_values():
    assert _memory.empty(_memory._HUGE_FROM + 1).fill_(1).all()


def test_the_report_names_the_instruction_set(isa):
    assert fastsb.backend_info()["instruction set"].startswith(isa)
