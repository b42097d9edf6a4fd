"""Small jobs that workers can import. Each notes its steps in a log, one line a step."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch

from fastsb.experiments.runner import Job, Store, local_pool


def steps(settings, seed, space):
    def step(i):
        with open(settings["log"], "a") as log:
            print(seed, i, os.getpid(), file=log)
        while i == 1 and Path(f"{settings['log']}.hold{seed}").exists():
            time.sleep(0.02)
        torch.manual_seed(seed)
        time.sleep(0.01)  # long enough for another thread's job to move the generator
        return torch.rand(()).item() + i

    if settings["fault"] == "raise" and not Path(f"{settings['log']}.mended").exists():
        raise ValueError("bad <b>luck</b>")
    if settings["fault"] == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if settings["fault"] == "nan":
        return {"total": float("nan")}
    return {"total": sum(space.once(i, lambda i=i: step(i)) for i in range(2))}


def make(log, faults):
    return [
        Job("test", steps, {"log": str(log), "fault": fault}, seed, label="steps", epochs=1)
        for seed, fault in enumerate(faults)
    ]


def expected(seed):
    return 1 + 2 * torch.rand((), generator=torch.Generator().manual_seed(seed)).item()


def run(folder, jobs, pool):
    store = Store(folder)
    store.run(jobs, pool, "cpu", lambda _: None)
    return store


def main():
    folder = Path(sys.argv[1])
    run(folder, make(folder / "log", [None] * 3), local_pool(1))


def never_ends(*_):
    threading.Event().wait()
