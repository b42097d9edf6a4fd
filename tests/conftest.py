import os

import pytest
import torch

import fastsb
from fastsb.kernels.cpu import _memory
from tests import triton_backend  # noqa: F401  (It must choose the interpreter before Triton loads.)
from tests.helpers import ISAS, on_isa
from tests.property_based import HealthCheck, is_hypothesis_test, settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import onnxruntime themselves

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # The marks must be there before -m selects by them.
def pytest_collection_modifyitems(items):
    """Mark the cases that only `make test-full` runs.

    Of a long grid, the quick tests keep the first case. Every grid of a kernel is long in Triton's
    interpreter. A kernel's property-based tests are quick only on the widest instruction set.
    """
    started_grids = set()
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if "full" in marks:
            continue
        tests_a_kernel = item.path.parent.name == "functional"
        is_interpreted = tests_a_kernel and "triton" in marks
        if is_interpreted or "long_grid" in marks:
            grid = item.function, is_interpreted
            if grid in started_grids or (is_interpreted and "slow_to_interpret" in marks):
                item.add_marker("full")
            started_grids.add(grid)
        if tests_a_kernel and is_hypothesis_test(item.function):
            parameters = item.callspec.params if hasattr(item, "callspec") else {}
            if is_interpreted or parameters.get("fused", parameters.get("isa")) in ISAS[1:]:
                item.add_marker("full")
    items.sort(key=lambda item: not item.get_closest_marker("long"))


@pytest.fixture(autouse=True)
def _seeded():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def _affordable(request, monkeypatch):
    marks = {mark.name: mark for mark in request.node.iter_markers()}
    if "triton" not in marks or torch.cuda.is_available():
        return
    if "too_long_to_interpret" in marks:
        pytest.skip("thousands of programs; `make gpu-check` runs it")
    if "interpreted_tiles" in marks:
        from tests.interpreter import enlarge_tiles

        enlarge_tiles(monkeypatch, **marks["interpreted_tiles"].kwargs)


@pytest.fixture
def poisoned(monkeypatch):
    """Fills every new buffer, scratch included, with NaN: a cell never written then shows."""
    monkeypatch.setattr(_memory, "_KEPT_SCRATCH", 0)
    monkeypatch.setattr(_memory._thread, "scratch", _memory.empty(0))
    torch.use_deterministic_algorithms(True)
    assert _memory.scratch(3).isnan().all()
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=ISAS)
def isa(request, poisoned):
    with on_isa(request.param):
        yield request.param


@pytest.fixture(params=["cpu", "reference"])
def backend(request):
    with fastsb.backend(request.param):
        yield request.param
