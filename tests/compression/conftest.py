import pytest

from fastsb.compression import _scoring
from tests.compression.nets import KINDS, make


@pytest.fixture(params=KINDS)
def case(request):
    return make(request.param)


@pytest.fixture(autouse=True)
def _brief_timings(monkeypatch):
    monkeypatch.setattr(_scoring, "_MOST_ROUNDS", 1)
