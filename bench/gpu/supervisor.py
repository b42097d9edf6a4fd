"""Runs tasks side by side, each in a process group of its own, so that any of them can be killed.

A task that times something asks to be alone. All other tasks, with the compilers that they have
started, are then paused until it has finished.
"""

import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple

Finding = dict[str, object]

# The fork server never uses the GPU, so each of its children can open it.
PROCESSES = multiprocessing.get_context("forkserver")
_EXIT_SECONDS = 5.0


class Channel:
    """A task's connection to the supervisor."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def report(self, **finding: object) -> None:
        """Add JSON values to the task's finding. The key "error" marks it as failed."""
        self._connection.send(finding)

    def wait_until_alone(self) -> None:
        """Return once all other tasks are paused. They stay so until this task ends."""
        self._connection.send("waiting")
        self._connection.recv()


class Task(NamedTuple):
    """A piece of work for one process.

    Attributes:
        work: A function that can be pickled, and is called with the task's `Channel`.
        seconds: How long it may run beside others. Time for which it is paused does not count.
        seconds_alone: How long it may then run alone.
    """

    name: str
    work: Callable[[Channel], None]
    seconds: float
    seconds_alone: float = 0.0


class Interrupted(BaseException):
    """The deadline has passed, or the run was told to stop."""


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Raise `Interrupted` in the block after `seconds`, or on a signal to stop."""

    def interrupt(number: int, _frame: object) -> None:
        raise Interrupted("the deadline" if number == signal.SIGALRM else "a signal")

    numbers = signal.SIGALRM, signal.SIGTERM, signal.SIGINT, signal.SIGHUP
    handlers = {number: signal.signal(number, interrupt) for number in numbers}
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 0.001))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _die_with_supervisor() -> None:
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)


def _run_in_child(task: Task, connection: Connection, log: Path) -> None:
    os.setpgrp()
    multiprocessing.set_start_method(None, force=True)  # The task gets the platform's default.
    threading.Thread(target=_die_with_supervisor, daemon=True).start()
    with log.open("ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    try:
        task.work(Channel(connection))
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
        connection.send({"error": message, "traceback": traceback.format_exc()})
    connection.send("finished")


class _Worker:
    """The supervisor's view of a running task."""

    def __init__(self, task: Task, log: Path) -> None:
        self.task, self.seconds_left, self.is_waiting = task, task.seconds, False
        self.connection, child_end = PROCESSES.Pipe()
        self.process = PROCESSES.Process(target=_run_in_child, args=(task, child_end, log))
        self.process.start()
        child_end.close()

    def send_signal(self, number: int) -> None:
        # A process that has only just started is not yet the leader of a group.
        for send in (os.kill, os.killpg):
            with suppress(ProcessLookupError):
                send(self.process.pid, number)

    def receive(self) -> list[Finding | str]:
        try:
            return [self.connection.recv()]
        except (EOFError, OSError):
            self.process.join(1)
            error = f"its process died, with exit code {self.process.exitcode}"
            return [{"error": error}, "finished"]


def _kill(workers: Sequence[_Worker]) -> None:
    """The wait lets the driver take back their share of the GPU before anything else is timed."""
    for worker in workers:
        worker.send_signal(signal.SIGKILL)
    end = time.monotonic() + _EXIT_SECONDS
    for worker in workers:
        worker.process.join(max(end - time.monotonic(), 0))
        worker.connection.close()


def _listen(workers: Sequence[_Worker]) -> Iterator[tuple[_Worker, Finding | str]]:
    """Wait until one of the running workers has sent a message or used up its time."""
    start = time.monotonic()
    ready = wait([w.connection for w in workers], max(min(w.seconds_left for w in workers), 0))
    elapsed = time.monotonic() - start
    for worker in workers:
        worker.seconds_left -= elapsed
        if worker.connection in ready:
            yield from ((worker, message) for message in worker.receive())
        elif worker.seconds_left <= 0:
            yield worker, {"error": "it was stopped at its time limit"}
            yield worker, "finished"


def run_tasks(
    tasks: Sequence[Task], record: Callable[[str, Finding], None], *, slots: int, log: Path
) -> None:
    """Run up to `slots` tasks at once. Earlier tasks start first, and are alone first.

    Args:
        record: It is called with a task's name and each finding, as soon as that is reported.
            A task's last finding is {"finished": True}.
        log: The file to which the tasks' output is appended.
    """
    queue, workers, alone = list(tasks), list[_Worker](), None
    try:
        while queue or workers:
            while queue and len(workers) < slots and alone is None:
                workers.append(_Worker(queue.pop(0), log))
            if alone is None and (alone := next((w for w in workers if w.is_waiting), None)):
                for worker in workers:
                    if worker is not alone:
                        worker.send_signal(signal.SIGSTOP)
                alone.seconds_left = alone.task.seconds_alone
                with suppress(OSError):  # If it has died meanwhile, listening will show that.
                    alone.connection.send("alone")
            for worker, message in _listen([alone] if alone else list(workers)):
                if message == "waiting":
                    worker.is_waiting = True
                elif message == "finished":
                    if worker is alone:
                        alone = None
                        for paused in workers:
                            paused.send_signal(signal.SIGCONT)
                    _kill([worker])
                    workers.remove(worker)
                    record(worker.task.name, {"finished": True})
                else:
                    record(worker.task.name, message)
    finally:
        _kill(workers)
