"""The tasks that every run starts with: describing the machine, and checking each operation."""

import os
import platform
from functools import partial

import torch

from bench.gpu.settings import Settings
from bench.gpu.supervisor import Channel, Task
from fastsb.kernels import _gpu, _self_test, cpu

PREFIX = "first use / "
_BYTES_FOR_A_TASK = 4 * 2**30


def _device(settings: Settings) -> torch.device:
    return torch.device("cpu") if settings.is_rehearsal else torch.device("cuda", 0)


def describe_machine(settings: Settings, channel: Channel) -> None:
    """Report the hardware, the software and how many tasks fit at once, or why none can run."""
    if not settings.is_rehearsal and not torch.cuda.is_available():
        raise RuntimeError("it needs a GPU and a CUDA build of torch; without one, pass --rehearse")
    if problem := _gpu.unavailable(_device(settings)):
        raise RuntimeError(problem)
    import triton

    slots = cores = len(os.sched_getaffinity(0))
    processor = "A rehearsal in Triton's interpreter, whose times mean nothing"
    if not settings.is_rehearsal:
        processor = torch.cuda.get_device_name()
        slots = max(1, min(cores, 16, torch.cuda.mem_get_info()[0] // _BYTES_FOR_A_TASK))
    channel.report(
        slots=slots,
        description=f"{processor}, {cores} host cores, torch {torch.__version__}, Triton "
        f"{triton.__version__}, Python {platform.python_version()}, "
        f"{'without' if cpu.unavailable else 'with'} the C++ kernels",
    )


def _check(device: torch.device, operation: str, precision: str, channel: Channel) -> None:
    torch.backends.cuda.matmul.fp32_precision = precision
    torch.backends.cudnn.conv.fp32_precision = precision
    if problem := _gpu.unavailable(device) or _gpu._check(operation, device):
        channel.report(error=problem)


def tasks(settings: Settings) -> list[Task]:
    """These also compile every kernel into Triton's cache, from which the later tasks read."""
    operations = ("winners", "beta_kl") if settings.is_rehearsal else _self_test.OPERATIONS
    cases = {f"{name} in TF32": (name, "tf32") for name in operations if name.endswith("stack")}
    cases |= {name: (name, "ieee") for name in operations}
    return [
        Task(PREFIX + name, partial(_check, _device(settings), *case), seconds=90)
        for name, case in cases.items()
    ]
