"""Here the grids include Triton: on a GPU if there is one, and in its interpreter otherwise."""

import pytest

import fastsb
from tests.helpers import ISAS, on_isa
from tests.triton_backend import HAS_GPU, TRITON, on_triton


@pytest.fixture(autouse=True)
def _affordable(request, monkeypatch):
    marks = {mark.name: mark for mark in request.node.iter_markers()}
    if "triton" not in marks or HAS_GPU:
        return
    if "too_long_to_interpret" in marks:
        pytest.skip("thousands of programs; `make gpu-check` runs it")
    if "interpreted_tiles" in marks:
        from tests.interpreter import enlarge_tiles

        enlarge_tiles(monkeypatch, **marks["interpreted_tiles"].kwargs)


@pytest.fixture(params=[*ISAS, TRITON])
def fused(request, poisoned):
    with on_triton() if request.param == "triton" else on_isa(request.param):
        yield request.param


@pytest.fixture(params=["cpu", TRITON, "reference"])
def backend(request):
    with on_triton() if request.param == "triton" else fastsb.backend(request.param):
        yield request.param
