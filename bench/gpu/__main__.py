"""Tests the kernels on this GPU, times them, and writes the results: python -m bench.gpu PAGE.md"""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import torch

from bench.gpu import report, timing
from fastsb._files import write_atomically
from fastsb.kernels import _gpu

_RESULTS = Path("build/gpu.json")


def _compile(share: int, workers: int) -> None:
    from fastsb.kernels.triton._launch import KERNELS

    for kernel in KERNELS[share::workers]:
        kernel.compile()[1, 1, 1]  # indexing builds the launcher too


def _test(workers: int) -> dict[str, int]:
    """Exits if a test fails: nothing is timed on kernels that are wrong."""
    path = _RESULTS.with_name("gpu-tests.xml")
    command = [sys.executable, "-m", "pytest", "-q", "-m", "triton", f"-n{workers}"]
    command += [f"--junitxml={path}", "--benchmark-disable", "tests/functional", "tests/gpu"]
    if subprocess.call(command, env={**os.environ, "OMP_NUM_THREADS": "1"}):
        sys.exit("gpu-check: tests failed, so nothing was timed or written")
    suite = ElementTree.parse(path).getroot()[0].attrib
    return {"passed": int(suite["tests"]) - int(suite["skipped"]), "skipped": int(suite["skipped"])}


def main(page: Path) -> None:
    if not torch.cuda.is_available():
        sys.exit("gpu-check needs a GPU and a CUDA build of torch; `make test` needs neither")
    if problem := _gpu.problem(torch.device("cuda", 0)):
        sys.exit(f"gpu-check: {problem}")
    if _gpu.kernels.INTERPRETED:
        sys.exit("gpu-check compiles the kernels; unset TRITON_INTERPRET")
    start, cores = time.monotonic(), len(os.sched_getaffinity(0))
    # Each process holds a CUDA context and its tensors.
    workers = max(1, min(cores, 12, torch.cuda.mem_get_info()[0] // 2**31))
    _RESULTS.parent.mkdir(exist_ok=True)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_compile, range(workers), [workers] * workers))
    run = {"tests": _test(workers), "races": timing.run_all(), "machine": report.machine(cores)}
    run["seconds"] = time.monotonic() - start
    write_atomically(_RESULTS, json.dumps(run, indent=1).encode())
    report.write(run, page)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
