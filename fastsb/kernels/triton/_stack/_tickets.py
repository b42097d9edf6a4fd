"""Stages that depend on each other, within one launch.

Programs draw tickets for tasks, in the order of the stages, and a task waits until the stages
before it are done. Whatever it waits for was drawn earlier by a program that is running, so any
order of programs, and any number at once, gets to the end.
"""

import triton
import triton.language as tl

COUNTERS = tl.constexpr(64)  # for each queue: the tickets drawn and, a cache line on, tasks done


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
    tl.debug_barrier()  # one thread releases the stores of all
    tl.atomic_add(counters + COUNTERS // 2, 1, sem="release")
