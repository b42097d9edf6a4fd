import pytest
import torch
from torch.func import functional_call

from fastsb.models import MLP
from tests.helpers import ISAS, assert_matches_reference, on_isa

OPTIONS = [
    {},
    {"mask_input": True, "max_keep_rate": 0.5},
    {"activation": "gelu", "layer_norm": True, "norm": False},
    {"activation": "silu", "bias": False, "cutoff": None},
]


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("rows", "width"), [(0, 3), (1, 37), (8, 16), (5, 2), (70, 21)])
def test_values_and_gradients_in_eval(isa, options, rows, width, poisoned):
    net = MLP(19, 11, width=width, max_depth=4, **options)
    net(torch.randn(20, 19), num_samples=2)
    names, parameters = zip(*net.eval().named_parameters(), strict=True)

    def call(x, *tensors):
        buffers = {n: b.to(x.dtype) for n, b in net.named_buffers() if b.is_floating_point()}
        return functional_call(net, dict(zip(names, tensors, strict=True)) | buffers, x * 1)

    moved = [parameter + 0.1 * torch.randn_like(parameter) for parameter in parameters]
    with on_isa(isa):
        assert_matches_reference(call, [torch.randn(rows, 19), *moved], trials=3)
