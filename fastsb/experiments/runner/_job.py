"""A job, and what a worker does with one: run it, and note its software and its machine."""

import functools
import hashlib
import json
import os
import platform
import re
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

import fastsb
from fastsb._files import write_atomically
from fastsb._types import Json, JsonObject
from fastsb.kernels import backend_info

_DIGITS = 6


def versions() -> dict[str, str]:
    by_package = {"fastsb": fastsb.__version__, "python": platform.python_version()}
    # The package's metadata may leave out the build, such as "+cu130".
    by_package["torch"] = str(torch.__version__)
    for name in ("numpy", "optuna"):
        with suppress(metadata.PackageNotFoundError):
            by_package[name] = metadata.version(name)
    return by_package


def _processor() -> str:
    """Return the processor's name, family and model.

    A virtual machine may hide the name, but not the other two.
    """
    with suppress(OSError, KeyError):
        text = Path("/proc/cpuinfo").read_text()
        fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", text, re.MULTILINE))
        return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
    return platform.processor() or platform.machine()


def hardware(device: str) -> JsonObject:
    kernels, on_gpu = backend_info(), torch.device(device).type == "cuda"
    return {
        "processor": _processor(),
        "cores": os.cpu_count(),
        "system": platform.system(),
        "device": kernels["gpu"] if on_gpu else device,
        "backend": kernels["backend"].split()[0],
        "instruction_set": kernels["instruction set"].split()[0],
    }


def _digest(value: Json) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def _as_stored(value: Json) -> Json:
    """Return `value` as it will be read back, so that a resumed job sees the same numbers as a
    fresh one.
    """
    text = json.dumps(value, allow_nan=False)
    return json.loads(text, parse_float=lambda number: float(f"{float(number):.{_DIGITS}g}"))


class JobState:
    """A job's device and working folder, which keeps the steps that are done."""

    def __init__(self, folder: Path, device: str) -> None:
        self.folder, self.device = folder, device
        self._saved_seconds = 0.0

    def clock(self) -> float:
        """Return the wall time, plus the time that the reused steps took when they ran."""
        return time.perf_counter() + self._saved_seconds

    def checkpoint(self, key: Json) -> Path | None:
        """Return the path for a long fit's checkpoint, or None if this worker cannot write the
        folder.
        """
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            if os.access(self.folder, os.W_OK):
                return self.folder / f"{_digest(key)}.checkpoint"
        return None

    def once(self, key: Json, step: Callable[[], Json]) -> Json:
        """Return the JSON value of `step()`, reusing that of an earlier attempt at this job if
        there is one.
        """
        path = self.folder / f"{_digest(key)}.json"
        with suppress(OSError, ValueError, TypeError):
            value, seconds = json.loads(path.read_bytes())
            self._saved_seconds += seconds
            return value
        start = self.clock()
        value = _as_stored(step())
        with suppress(OSError):  # A cluster's worker may not see the study's folder.
            write_atomically(path, json.dumps([value, self.clock() - start]).encode())
        return value


@dataclass(frozen=True)
class Job:
    """One unit of a study's work. `task(settings, seed, workspace)` returns a dict for JSON.

    `kind`, `settings` and `seed` identify the result, so the settings must hold everything that
    decides it. The other fields only label it. A job of a `follow_up` repeats its study with one
    change. A job with `defaults` uses fastsb's own training in place of the paper's, and decides no
    verdict.
    """

    kind: str
    task: Callable[[JsonObject, int, JobState], JsonObject]
    settings: JsonObject
    seed: int
    _: KW_ONLY
    label: str
    epochs: int | str
    trials: int = 1
    follow_up: str = ""
    defaults: bool = False

    @functools.cached_property
    def name(self) -> str:
        return f"{self.kind}-{_digest([self.settings, self.seed])}"


def failure(error: BaseException) -> JsonObject:
    message = f"{type(error).__name__}: {error}"
    return {"error": message, "traceback": "".join(traceback.format_exception(error))}


def execute(job: Job, work: Path, device: str) -> JsonObject:
    """Run a job on one thread, and return its result and provenance, or its error.

    It seeds torch's generator, so a process must run only one job at a time.
    """
    workspace = JobState(work / job.name, device)

    def run() -> JsonObject:
        start, result = workspace.clock(), job.task(job.settings, job.seed, workspace)
        return {
            "result": result,
            "seconds": workspace.clock() - start,
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "versions": versions(),
            "hardware": hardware(device),
        }

    with threadpool_limits(1):
        torch.set_num_threads(1)
        try:
            return workspace.once("the whole job", run)
        except Exception as error:
            return failure(error)
