"""The kernel's dropout factors are torch's own."""

import pytest
import torch
import torch.nn.functional as F

from fastsb.kernels import cpu, reference
from fastsb.kernels.cpu import _dropout


@pytest.mark.parametrize("earlier_words", [0, 1, 623, 624])
@pytest.mark.parametrize("draw", [cpu.dropout_factors, reference.dropout_factors])
def test_the_factors_and_the_generator_are_as_after_torchs_dropout(isa, draw, earlier_words):
    calls, layers = [3, 700, 1], [(0.9, 7), (1 - 1e-9, 1), (0.25, 2)]
    torch.manual_seed(3)
    torch.rand(earlier_words)
    generator = torch.Generator().set_state(torch.get_rng_state())
    by_call = [[F.dropout(torch.ones(rows * n), 1 - rate) for rate, n in layers] for rows in calls]
    expected = [torch.cat(parts) for parts in zip(*by_call, strict=True)]
    torch.testing.assert_close(draw(calls, layers, generator), expected, rtol=0, atol=0)
    assert torch.equal(generator.get_state(), torch.get_rng_state())


def test_the_kernel_serves_wherever_torch_compares_uniform_doubles():
    generators = [torch.Generator().manual_seed(0) for _ in range(2)]
    kept = torch.empty(100).bernoulli_(0.5, generator=generators[0]).bool()
    uniforms = torch.rand(100, dtype=torch.float64, generator=generators[1])
    assert _dropout._draws_as_torch_does() == torch.equal(kept, uniforms < 0.5)
