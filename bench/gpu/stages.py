"""The stages of the GPU check, the most valuable first. None needs another to have run."""

import datetime
import multiprocessing
import os
import platform
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

import torch

from bench.gpu.driver import SECONDS, Findings, Stage
from bench.gpu.races import RACES
from bench.gpu.timing import run_races
from fastsb.kernels import _gpu, _self_test

_TEST_SECONDS = SECONDS - 40  # the rest is for starting, and for pytest to write what it has


def machine() -> dict[str, str]:
    return {
        "date": datetime.date.today().isoformat(),
        "hardware": f"{torch.cuda.get_device_name()}, {len(os.sched_getaffinity(0))} host cores",
        "software": f"torch {torch.__version__}, Triton {version('triton')}, "
        f"Python {platform.python_version()}",
    }


def _workers() -> int:
    """Each holds a CUDA context and its tensors."""
    room = torch.cuda.mem_get_info()[0] // 2**31 if torch.cuda.is_available() else 1
    return max(1, min(len(os.sched_getaffinity(0)), 12, room))


def _check(device: torch.device, operation: str, precision: str) -> str:
    torch.set_num_threads(1)
    torch.backends.cuda.matmul.fp32_precision = precision
    torch.backends.cudnn.conv.fp32_precision = precision
    return _gpu.unavailable(device) or _gpu._check(operation, device)


def first_use(
    device: str = "cuda:0", operations: tuple[str, ...] = _self_test.OPERATIONS
) -> Findings:
    """It also compiles every kernel into Triton's cache, which the other stages then read."""
    cases = {name: (name, "ieee") for name in operations}
    cases |= {f"{name} in TF32": (name, "tf32") for name in operations if name.endswith("stack")}
    with ProcessPoolExecutor(_workers(), multiprocessing.get_context("spawn")) as pool:
        checks = {n: pool.submit(_check, torch.device(device), *case) for n, case in cases.items()}
        for name, check in checks.items():
            yield name, {"error": problem} if (problem := check.result()) else {}


def run_tests(*arguments: str, seconds: float = _TEST_SECONDS) -> Findings:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "tests.xml")
        command = [sys.executable, "-m", "pytest", "-q", "-m", "triton", f"-n{_workers()}"]
        command += [f"--junitxml={report}", "--benchmark-disable", *arguments]
        with subprocess.Popen(command, env={**os.environ, "OMP_NUM_THREADS": "1"}) as pytest:
            try:
                pytest.wait(seconds)
            except subprocess.TimeoutExpired:
                pytest.send_signal(signal.SIGINT)
        cases = [case for case in ElementTree.parse(report).iter("testcase") if case.get("name")]
    failures = {
        f"{case.get('classname')}.{case.get('name')}": (problem.text or "")[-2000:]
        for case in cases
        for problem in case
        if problem.tag in ("failure", "error")
    }
    skipped = sum(case.find("skipped") is not None for case in cases)
    found = {"passed": len(cases) - len(failures) - skipped, "skipped": skipped, "failed": failures}
    if pytest.returncode:
        cause = "failed" if pytest.returncode == 1 else "did not run to the end"
        found["error"] = f"the tests {cause}"
    yield "tests", found


def _races(*names: str) -> Stage:
    return partial(run_races, {name: RACES[name] for name in names})


_STACK_TESTS = [f"tests/functional/test_{n}.py" for n in ("stack_parity", "stack", "conv_stack")]
STAGES: dict[str, Stage] = {
    "first-use": first_use,
    "headline": _races("uci step", *(name for name in RACES if name.startswith("stack"))),
    "conv-and-lwta": _races("conv", "SB-LWTA step"),
    "parity-stack": partial(run_tests, *_STACK_TESTS),
    "parity-others": partial(
        run_tests, "tests/functional", *(f"--ignore={f}" for f in _STACK_TESTS)
    ),
    "training": partial(run_tests, "tests/gpu"),
    "widths": _races("tiny", "wide"),
}
