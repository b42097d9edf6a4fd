import pytest

from fastsb.experiments.runner._job import execute
from tests.helpers import ROOT


@pytest.fixture(autouse=True)
def _workers_find_the_tests(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@pytest.fixture(scope="session")
def here():
    """A pool without processes."""
    return lambda jobs, work, device: ((job, execute(job, work, device)) for job in jobs)
