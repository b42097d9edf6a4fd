"""Tasks for the supervisor's tests. Other processes import them, so they are light."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path


def state_of(pid):
    """Return Linux's letter for the process: T if it is paused, and Z if it has ended."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


def reaches_state(pid, state):
    """A signal takes a moment to arrive."""
    for _ in range(2000):
        if state_of(pid) == state:
            return True
        time.sleep(0.01)
    return False


def passing(channel):
    channel.wait_until_alone()
    channel.report(seconds=1.0)


def raising(channel):
    raise MemoryError("the card is full")


def dying_alone(channel):
    channel.wait_until_alone()
    os._exit(7)


def hanging_alone(channel):
    channel.wait_until_alone()
    time.sleep(600)


def compiling(pid_file, channel):
    """Start a compiler, and wait for ever, deaf to polite signals."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    compiler = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    channel.report(pids=[os.getpid(), compiler.pid])
    pid_file.with_suffix(".draft").write_text(f"{os.getpid()} {compiler.pid}")
    pid_file.with_suffix(".draft").rename(pid_file)
    time.sleep(600)


def watching(pid_file, channel):
    """Report whether the processes of `compiling` are paused while this task is alone."""
    while not pid_file.exists():
        time.sleep(0.01)
    channel.wait_until_alone()
    channel.report(paused=[reaches_state(pid, "T") for pid in pid_file.read_text().split()])
