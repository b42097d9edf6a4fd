"""The studies by name, and a run of them from jobs to report."""

import pkgutil
from collections.abc import Sequence
from pathlib import Path

import joblib
import torch
from tqdm import tqdm

from fastsb import _checks
from fastsb.experiments import runner
from fastsb.experiments.runner import Job, Pool, Store
from fastsb.experiments.studies import GPU_STUDIES, PRESETS, STUDIES


def plan(names: Sequence[str], preset: str) -> dict[str, list[Job]]:
    _checks.choice("preset", preset, PRESETS)
    available = GPU_STUDIES if preset == "gpu" else (*STUDIES,)
    for name in names:
        _checks.choice("study", name, (*STUDIES, "all"))
        _checks.choice(f"a study of the {preset} preset", name, (*available, "all"))
    return {
        name: pkgutil.resolve_name(f"fastsb.experiments.studies.{STUDIES[name]}")(preset)
        for name in available
        if name in names or "all" in names
    }


def _check_device(device: str, here: bool) -> None:
    """Check the device's name, and also that it exists if the jobs run `here`.

    A cluster's GPUs cannot be seen from this process.
    """
    try:
        parsed = torch.device(device)
    except RuntimeError:
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise ValueError(f"--device must be cpu, cuda or cuda:N, got {device!r}")
    if here and parsed.type == "cuda" and (parsed.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"--device {device} needs that GPU, and torch sees {torch.cuda.device_count()}; "
            "install a CUDA build of torch, or use --device cpu"
        )


def choose_pool(
    *,
    device: str,
    workers: int | None = None,
    dask: str | None = None,
    ray: str | None = None,
    time_limit: float | None = None,
) -> Pool:
    """Return the cluster at the given address, or else local processes, by default one for each
    core.
    """
    # Given an empty address, Dask and Ray would each start a cluster of their own.
    if "" in (dask, ray):
        raise ValueError("a cluster's address must not be empty; leave the flag out to run here")
    _check_device(device, here=(here := dask is None and ray is None))
    if time_limit is not None and not here:
        raise ValueError("--time-limit is for local processes, not for a cluster; leave it out")
    if dask is not None:
        return runner.dask_pool(dask)
    if ray is not None:
        return runner.ray_pool(ray)
    if workers is None:
        workers = joblib.cpu_count(only_physical_cores=True) if device == "cpu" else 1
    seconds = None if time_limit is None else _checks.positive("--time-limit", time_limit)
    return runner.local_pool(_checks.integer("--workers", workers), time_limit=seconds)


def run(jobs: list[Job], store: Store, pool: Pool, device: str) -> None:
    """Run the jobs that have no result. The summary is written even after an interruption."""
    pending, total = store.pending(jobs), len({job.name for job in jobs})
    # A folder that cannot be written fails here, and not after the first job.
    store.write_summary()
    with tqdm(total=total, initial=total - len(pending), unit="job", disable=None) as bar:
        try:
            store.run(pending, pool, device, lambda _: bar.update())
        finally:
            store.write_summary()


def report(preset: str, store: Store, names: Sequence[str]) -> Path:
    """Write the report of the studies `names`, and of any other that has results in the store."""
    from fastsb.experiments.report import write_report

    plans = {
        name: jobs
        for name, jobs in plan(["all"], preset).items()
        if name in names or any(job.name in store.records for job in jobs)
    }
    return write_report(preset, plans, store)
