"""Stages and races for the driver's tests. Other processes import them, so they are light."""

import os
import subprocess
import sys
import time
from types import SimpleNamespace


def passing():
    yield "first", {"value": 1}
    yield "second", {"value": 2}


def raising():
    yield "first", {"value": 1}
    raise MemoryError("the card is full")


def dying():
    yield "first", {"value": 1}
    os._exit(7)


def hanging(path):
    """Hangs once it has seen its first finding on the disk."""
    worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    yield "first", {"worker": worker.pid}
    while not path.exists():
        time.sleep(0.01)
    yield "second", {"on disk": path.read_text()}
    time.sleep(600)


def race():
    return SimpleNamespace(contenders={"fastsb": abs}, inputs=[1, 2])


def wrong_race():
    raise AssertionError("batched differs")


def slow_race():
    time.sleep(600)


def measure(race):
    return {"us": dict.fromkeys(race.contenders, 1.0)}
