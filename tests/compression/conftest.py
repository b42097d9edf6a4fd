import pytest

from fastsb.io import _measuring
from tests.compression.nets import KINDS, make


@pytest.fixture(params=KINDS)
def case(request):
    return make(request.param)


@pytest.fixture(autouse=True)
def _brief_timings(monkeypatch):
    monkeypatch.setattr(_measuring, "_MOST_ROUNDS", 1)
