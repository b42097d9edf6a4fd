"""Interleaved timing on top of pytest-benchmark, and the provenance of a run."""

import gc
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pytest
import torch

from fastsb.kernels._selection import backend_info

Contender = Callable[[Any], object]


@pytest.fixture(params=sorted({1, len(os.sched_getaffinity(0))}), ids="{}-threads".format)
def threads(request: pytest.FixtureRequest) -> Iterator[int]:
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    torch.manual_seed(0)
    torch.compiler.reset()  # compiled code is specialised to the thread count
    with torch._dynamo.config.patch(recompile_limit=64, fail_on_recompile_limit_hit=True):
        yield request.param
    torch.set_num_threads(before)


@pytest.fixture
def race(benchmark: Any) -> Callable[..., None]:
    """race(name, contenders, rounds): in each round, each contender takes that round's inputs.

    pytest-benchmark times the contender "fastsb"; the others run in its set-up, so all see the same
    drift of the machine. The median time per input of each goes into extra_info. `warm` runs,
    untimed, before every contender's turn.
    """

    def run(
        name: str,
        contenders: dict[str, Contender],
        rounds: Sequence[Sequence[Any]],
        warm: Callable[[], object] = lambda: None,
        **info: Any,
    ) -> None:
        def take(contender: Contender, inputs: Sequence[Any]) -> None:
            for value in inputs:
                contender(value)

        rivals = {key: contender for key, contender in contenders.items() if key != "fastsb"}
        seconds: dict[str, list[float]] = {key: [] for key in rivals}
        remaining = iter(rounds)

        def setup() -> tuple[tuple[Any, ...], dict[str, Any]]:
            inputs = next(remaining)
            for key, contender in rivals.items():
                warm()
                start = time.perf_counter()
                take(contender, inputs)
                seconds[key].append(time.perf_counter() - start)
            warm()
            return (contenders["fastsb"], inputs), {}

        gc.collect()
        benchmark.pedantic(take, setup=setup, rounds=len(rounds))
        seconds["fastsb"] = benchmark.stats.stats.data
        milliseconds = {k: 1e3 * statistics.median(v) / len(rounds[0]) for k, v in seconds.items()}
        benchmark.extra_info.update(
            workload=name, threads=torch.get_num_threads(), ms=milliseconds, **info
        )
        print(f"\n{name}:", ", ".join(f"{k} {v:.3f} ms" for k, v in milliseconds.items()))

    return run


def pytest_benchmark_update_machine_info(machine_info: dict[str, Any]) -> None:
    machine_info.update(torch=torch.__version__, fastsb=backend_info())
