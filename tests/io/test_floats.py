import pytest
import torch

from fastsb.io import choose_format, precision_for, quantise
from fastsb.io._floats import FloatFormat, pack, unpack


@pytest.mark.parametrize(
    ("form", "dtype"),
    [(FloatFormat(5, 10, 16, 1), torch.half), (FloatFormat(4, 3, 8, 1), torch.float8_e4m3fn)],
)
def test_rounding_is_ieee(form, dtype):
    values = (torch.randn(5000) * 10 ** torch.empty(5000).uniform_(-9, 2)).clamp(-400, 400)
    assert torch.equal(quantise(values, form), values.to(dtype).float())


@pytest.mark.parametrize("precision", [0, 1, 4, 12, 23])
@pytest.mark.parametrize("shape", [(6, 17), (2, 1), (4, 3, 5, 5)])
@pytest.mark.parametrize("density", [0, 0.3, 1])
def test_packing_loses_nothing_and_wastes_no_bits(precision, shape, density):
    gates = (torch.rand(shape[0] // 2, *shape[1:]) < density).repeat_interleave(2, 0)
    weight = (1 + torch.rand(shape)) * torch.randn(shape).sign() * gates
    form = choose_format(weight, precision, 2)
    rounded = quantise(weight, form)
    index, codes = pack(rounded, form)
    assert torch.equal(unpack(index, codes, weight.shape, form), rounded)
    assert len(codes) == -(-int(gates.sum()) * (4 + precision) // 8)
    assert ((rounded - weight).abs() <= 2.0**-precision * weight.abs()).all()


def test_the_precision_is_the_least_whose_round_off_is_below_the_variance():
    assert [precision_for(v) for v in (2, 0.5, 0.3, 0.01, 2**-8, 0)] == [0, 1, 1, 6, 8, 23]


def test_the_exponent_widens_for_a_range_that_does_not_fit():
    assert choose_format(torch.tensor([1.9, 0.016, 0.016]), 4, 1).exponent == 3
    wide = torch.tensor([100.0, 1e-4, 1e-4])
    form = choose_format(wide, 4, 1)
    assert form.exponent == 5
    assert torch.allclose(quantise(wide, form), wide, rtol=2**-5, atol=0)
