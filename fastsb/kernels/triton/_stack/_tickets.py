"""Stages that depend on each other, within one launch.

Programs draw tickets for tasks, in the order of the stages, and a task waits until the stages
before it are done. Whatever it waits for was drawn earlier by a program that is running, so any
order of programs, and any number at once, gets to the end.
"""

import triton
import triton.language as tl

# Each queue counts the tickets that are drawn and, a cache line further on, the tasks that are
# done.
COUNTERS = tl.constexpr(64)


@triton.jit
def draw_ticket(counters: tl.tensor) -> tl.tensor:
    return tl.atomic_add(counters, 1, sem="relaxed")


@triton.jit
def wait(counters: tl.tensor, tasks: tl.tensor) -> None:
    done = tl.atomic_add(counters + COUNTERS // 2, 0, sem="acquire")
    while done < tasks:
        done = tl.atomic_add(counters + COUNTERS // 2, 0, sem="acquire")


@triton.jit
def announce(counters: tl.tensor) -> None:
    tl.debug_barrier()  # One thread releases the stores of all, so they must be complete.
    tl.atomic_add(counters + COUNTERS // 2, 1, sem="release")
