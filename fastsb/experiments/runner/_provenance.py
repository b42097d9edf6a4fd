"""The software and the machine that a result came from."""

import os
import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import fastsb
from fastsb.kernels import backend_info


def versions() -> dict[str, str]:
    found = {"fastsb": fastsb.__version__, "python": platform.python_version()}
    found["torch"] = str(torch.__version__)  # its metadata may leave out the build, as "+cu130"
    for name in ("numpy", "optuna"):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _processor() -> str:
    """A virtual machine may hide the product's name, which its family and model still give away."""
    with suppress(OSError, KeyError):
        text = Path("/proc/cpuinfo").read_text()
        fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", text, re.MULTILINE))
        return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
    return platform.processor() or platform.machine()


def hardware(device: str) -> dict[str, Any]:
    kernels, on_gpu = backend_info(), torch.device(device).type == "cuda"
    return {
        "processor": _processor(),
        "cores": os.cpu_count(),
        "system": platform.system(),
        "device": kernels["gpu"] if on_gpu else device,
        "backend": kernels["backend"].split()[0],
        "instruction_set": kernels["instruction set"].split()[0],
    }
