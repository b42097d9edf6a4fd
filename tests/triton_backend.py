"""Runs tests that are written for CPU tensors on the Triton kernels, with or without a GPU."""

import importlib.util
import os
from contextlib import ExitStack, contextmanager

import pytest
import torch

import fastsb
from fastsb.kernels import _gpu

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="no Triton")
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="no GPU")
TRITON = pytest.param("triton", marks=[needs_triton, pytest.mark.triton])


class _ThroughTheGPU:
    """The backend, with arguments copied to the GPU and back. Tests then see the same data and
    draws as in the interpreter, and any write to an input."""

    def __init__(self, kernels):
        self._kernels = kernels

    def __getattr__(self, name):
        def moved(value, device, copies):
            if type(value) in (tuple, list):
                return type(value)(moved(item, device, copies) for item in value)
            if isinstance(value, torch.Tensor):
                copies.append((value, value.detach().to(device)))
                return copies[-1][1]
            return value

        def call(*arguments):
            copies = []
            result = getattr(self._kernels, name)(*moved(arguments, DEVICE, copies))
            for original, copy in copies:
                if not torch.equal(original.nan_to_num(), copy.cpu().nan_to_num()):
                    original.data.copy_(copy)
            return moved(result, "cpu", [])

        return call


@contextmanager
def precision(owner, name):
    """monkeypatch cannot undo these settings, which are no ordinary attributes."""
    before, owner.fp32_precision = owner.fp32_precision, name
    try:
        yield
    finally:
        owner.fp32_precision = before


@contextmanager
def on_triton(cpu_tensors=True):
    """With `cpu_tensors=False` the test puts its own tensors on DEVICE."""
    assert not _gpu.unavailable(DEVICE)
    with pytest.MonkeyPatch.context() as patch, fastsb.backend("triton"), ExitStack() as stack:
        stack.enter_context(precision(torch.backends.cudnn.conv, "ieee"))
        if not HAS_GPU:
            from tests import interpreter

            interpreter.make_strict(patch)
        elif cpu_tensors:
            patch.setattr(_gpu, "kernels", _ThroughTheGPU(_gpu.kernels))
            patch.setattr(_gpu, "is_verified", lambda *_: True)
        yield "triton"
