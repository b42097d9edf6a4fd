"""Interleaved timing on top of pytest-benchmark, and a record of each benchmark as it ends."""

import contextlib
import datetime
import functools
import importlib.metadata
import json
import math
import pkgutil
import platform
import re
import signal
import statistics
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import pytest
import torch

import fastsb
from bench.processes import CORES, Timed, Worker
from fastsb._files import write_atomically

Contenders = dict[str, Callable[[], Any]]

_SHORTEST_TURN = 0.01  # A quicker contender is called many times in a turn.
_MOST_ROUNDS = 15
_LONG_ROUND = 1.0  # A race whose rounds take more seconds may have only two.
_MOST_SECONDS_A_BENCHMARK = 150


def pytest_addoption(parser: pytest.Parser) -> None:
    # The path is made absolute, as some benchmarks change the working directory.
    parser.addoption("--records", type=lambda path: Path(path).resolve(), help="for the results")
    parser.addoption("--no-compile", action="store_true", help="leave torch.compile out")


@pytest.fixture
def threads(request: pytest.FixtureRequest) -> Iterator[int]:
    """One, unless the benchmark is marked with `bench.jobs.on_one_and_all_threads`."""
    before, count = torch.get_num_threads(), getattr(request, "param", 1)
    torch.set_num_threads(count)
    torch.manual_seed(0)
    yield count
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def _time_limit() -> Iterator[None]:
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail("The benchmark ran out of time."))
    signal.alarm(_MOST_SECONDS_A_BENCHMARK)
    yield
    signal.alarm(0)


@pytest.fixture
def compiled(request: pytest.FixtureRequest, threads: int) -> Callable[[Any], Any]:
    """`torch.compile` with torch's own samplers, as those that it writes for a CPU are slower."""
    options = {"fullgraph": True, "dynamic": False, "options": {"fallback_random": True}}
    torch.compiler.reset()  # Compiled code is specialised to the thread count.
    return functools.partial(torch.compile, disable=request.config.option.no_compile, **options)


@pytest.fixture(scope="session")
def clock(pytestconfig: pytest.Config) -> Callable[[], float]:
    """pytest-benchmark's timer. `--benchmark-timer=time.process_time` suits a busy machine."""
    return pkgutil.resolve_name(pytestconfig.option.benchmark_timer)


@pytest.fixture(scope="session")
def worker(clock: Callable[[], float]) -> Iterator[Callable[..., Worker]]:
    """worker(threads, name) is the same process for the same arguments."""
    with contextlib.ExitStack() as cleanup:

        @functools.cache
        def get(threads: int, name: str = "") -> Worker:
            return cleanup.enter_context(contextlib.closing(Worker(threads, clock)))

        yield get


@pytest.fixture
def race(
    request: pytest.FixtureRequest, benchmark: Any, threads: int, clock: Callable[[], float]
) -> Callable[..., dict[str, Any]]:
    """race(section, job, contenders) times functions in turns, and returns their last results.

    pytest-benchmark times the contender "fastsb", and the others run in its set-up, so that all see
    the same drift of the machine. Contenders named "X / a" and "X / b" are forms of the rival X, of
    which the report shows the fastest. A contender that returns a `Timed` is taken at its word.

    A race lasts about `--benchmark-max-time`, or `seconds`, and has at least
    `--benchmark-min-rounds`. Times are divided by `per`, the number of steps in a call.
    """
    options = request.config.option

    def run(
        section: str, job: str, contenders: Contenders, *, per: int = 1, seconds: float = 0.0
    ) -> dict[str, Any]:
        times: dict[str, list[float]] = {name: [] for name in contenders}
        calls, results = dict.fromkeys(contenders, 1), {}

        def take_turn(name: str) -> None:
            contender, start = contenders[name], clock()
            for _ in range(calls[name]):
                result = contender()
            timed = result if isinstance(result, Timed) else Timed(result, clock() - start)
            results[name] = timed.result
            times[name].append(timed.seconds / (1 if timed is result else calls[name]))
            if timed is not result:
                calls[name] = math.ceil(_SHORTEST_TURN / max(times[name][-1], 1e-6))

        def rivals_take_turns() -> None:
            for name in contenders:
                if name != "fastsb":
                    take_turn(name)

        # The first round, with its cold caches, sets the number of rounds. The median drops it.
        rivals_take_turns()
        take_turn("fastsb")
        round_seconds = sum(times[name][0] * calls[name] for name in contenders)
        affordable = int(max(seconds, float(options.benchmark_max_time)) / round_seconds)
        fewest = options.benchmark_min_rounds if round_seconds < _LONG_ROUND else 2
        rounds = max(min(affordable, _MOST_ROUNDS), fewest, 2)
        benchmark.pedantic(lambda: take_turn("fastsb"), setup=rivals_take_turns, rounds=rounds - 1)
        ms = {name: 1e3 * statistics.median_low(values) / per for name, values in times.items()}
        benchmark.extra_info.update(section=section, job=job, threads=threads, ms=ms)
        print(f"\n{job}:", ", ".join(f"{name} {value:.4g} ms" for name, value in ms.items()))
        return results

    return run


@functools.cache
def _machine() -> str:
    cpu = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    family = f" (family {cpu['cpu family']})" if "cpu family" in cpu else ""
    return (
        f"{cpu.get('model name', platform.machine())}{family}, {len(CORES)} cores, "
        f"{fastsb.backend_info()['instruction set'].split()[0]}, torch {torch.__version__}, "
        f"JAX {importlib.metadata.version('jax')}, Python {platform.python_version()}"
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Function,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Replace the benchmark's record, so that a crash or a later `-k` run keeps all the others.

    It counts as failed from its set-up until it has passed its checks.
    """
    report, folder = (yield), item.config.option.records
    if folder and report.when != "teardown":
        record = {"test": item.name, "machine": _machine(), "date": str(datetime.date.today())}
        indices = item.callspec.indices.values() if hasattr(item, "callspec") else ()
        record["order"] = [*item.location[:2], *indices]
        if report.when == "call" and report.passed:
            record |= item.funcargs["benchmark"].extra_info
        folder.mkdir(parents=True, exist_ok=True)
        name = re.sub(r"\W+", "-", item.nodeid)
        write_atomically(folder / f"{name}.json", json.dumps(record).encode())
    return report
