"""Here the grids include Triton: on a GPU if there is one, and in its interpreter otherwise."""

import math

import pytest
import torch

import fastsb
from fastsb.kernels.cpu import _chain, _convolution
from tests.helpers import ISAS, on_isa
from tests.triton_backend import TRITON, on_triton


@pytest.fixture(params=[*ISAS, TRITON])
def fused(request, poisoned):
    with on_triton() if request.param == "triton" else on_isa(request.param):
        yield request.param


@pytest.fixture(params=["cpu", TRITON, "reference"])
def backend(request):
    with on_triton() if request.param == "triton" else fastsb.backend(request.param):
        yield request.param


@pytest.fixture
def fenced(monkeypatch):
    """Surround the SB-LWTA kernels' buffers with NaNs, which a stray read or write then shows."""
    fences, margin = [], 256

    def allocate(*shape):
        memory = torch.full((math.prod(shape) + 2 * margin,), torch.nan)
        fences.extend([memory[:margin], memory[-margin:]])
        return memory[margin:-margin].view(shape).detach()

    for launcher in (_chain, _convolution):
        monkeypatch.setattr(launcher, "empty", allocate)
        monkeypatch.setattr(launcher, "scratch", allocate)
    yield
    assert fences
    assert all(fence.isnan().all() for fence in fences)
