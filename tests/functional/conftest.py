"""Here the grids include Triton: on a GPU if there is one, and in its interpreter otherwise."""

import pytest

import fastsb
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
