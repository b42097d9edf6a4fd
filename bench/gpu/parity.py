"""Runs the tests of the Triton kernels, divided among tasks that each have a pytest session."""

import os
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

from bench.gpu.settings import Settings
from bench.gpu.supervisor import Channel, Task

PREFIX = "tests / "
# A crash or a broken CUDA context loses the rest of a share, so the shares are small.
_SHARES = 48
_ROOT = Path(__file__).parents[2]
_REHEARSED = "test_kl_by_hand or test_no_weights or test_who_wins or test_no_samples"


class _Share:
    """A pytest plugin that keeps one share of the tests, and reports after each test."""

    def __init__(self, index: int, shares: int, channel: Channel) -> None:
        self._index, self._shares, self._channel = index, shares, channel
        self._passed, self._skipped, self._failed = 0, Counter[str](), dict[str, str]()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        session.items[:] = session.items[self._index :: self._shares]
        self._channel.report(selected=len(session.items))

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._channel.report(last_test=nodeid)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._channel.report(
                error=f"{report.nodeid} could not be collected", traceback=report.longreprtext
            )

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._failed[report.nodeid] = report.longreprtext[-3000:]
        elif report.skipped:
            self._skipped[report.longreprtext.rpartition("Skipped: ")[2].rstrip("\"')")] += 1
        elif report.when == "call":
            self._passed += 1
        else:
            return
        self._channel.report(passed=self._passed, skipped=self._skipped, failed=self._failed)


def run_share(arguments: list[str], index: int, shares: int, channel: Channel) -> None:
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # The tests ask for deterministic algorithms.
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    code = pytest.main([*options, *arguments], plugins=[_Share(index, shares, channel)])
    if code not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        channel.report(error=f"pytest ended with {pytest.ExitCode(code).name}")


def tasks(settings: Settings) -> list[Task]:
    arguments = ["-m", "triton", str(_ROOT / "tests/functional"), str(_ROOT / "tests/gpu")]
    shares = _SHARES
    if settings.is_rehearsal:
        arguments, shares = [*arguments, "-k", _REHEARSED], 2
    return [
        Task(
            f"{PREFIX}share {index + 1}", partial(run_share, arguments, index, shares), seconds=300
        )
        for index in range(shares)
    ]
