"""Counts what code asks of a GPU, on a machine that need not have one."""

from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fastsb
from fastsb._graph import _customisation
from fastsb.kernels import _gpu

STAND_IN = torch.device("meta")
_NO_WORK = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view")
# Their gradients look for zeros on the host, but torch skips that under a dispatch mode.
_WAITS_IN_BACKWARD = ("prod", "cumprod")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")


@dataclass
class Work:
    """The names of the kernels and operators, by what they cost.

    Attributes:
        launches: Work that the host queues. One of torch's operators counts as one launch.
        uploads: Copies from the host to the device.
        waits: The host stops until the device is idle, to read a value or for a blocking upload.
    """

    launches: list[str] = field(default_factory=list)
    uploads: list[str] = field(default_factory=list)
    waits: list[str] = field(default_factory=list)


def _on_device(value):
    return isinstance(value, torch.Tensor) and not value.is_cpu


class _Operators(TorchDispatchMode):
    """Sorts torch's operators into `work`. The host reads ones from the stand-in device."""

    def __init__(self, work):
        super().__init__()
        self._work = work

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs, work = operator.overloadpacket.__name__, kwargs or {}, self._work
        if name in ("_to_copy", "copy_"):
            source = args[1] if name == "copy_" else args[0]
            target = args[0].device if name == "copy_" else kwargs.get("device") or source.device
            if source.is_cpu != (target.type == "cpu"):
                return self._transfer(operator, source, args, kwargs)
        if any(map(_on_device, tree_leaves(args))):
            if torch.Tag.data_dependent_output in operator.tags:  # such as item() and equal()
                work.waits.append(name)
                return 1.0 if args[0].is_floating_point() else 1
            if name in _WAITS_IN_BACKWARD and args[0].requires_grad:
                work.waits.append(name)
            indices = [t for t in args[1] if t is not None] if name in _INDEXING else []
            if any(index.is_cpu and index.dim() for index in indices):
                work.uploads.append(name)
                work.waits.append(name)
        # An operator whose result's shape depends on values, such as nonzero(), raises here.
        result = operator(*args, **kwargs)
        if any(map(_on_device, tree_leaves((args, result)))) and not operator.is_view:
            work.launches += [name] * (name not in _NO_WORK)
        return result

    def _transfer(self, operator, source, args, kwargs):
        name = operator.overloadpacket.__name__
        if not (kwargs.get("non_blocking") or any(args[2:])):
            self._work.waits.append(name)
        if source.is_cpu:
            self._work.uploads.append(name)
            return operator(*args, **kwargs)
        ones = torch.ones(source.shape, dtype=source.dtype)
        return operator(args[0], ones) if name == "copy_" else operator(ones, **kwargs)


@contextmanager
def device_work():
    """Yield the `Work` that the block gives to the device of `stand_in_gpu`."""
    from fastsb.kernels.triton._launch import Kernel

    work = Work()

    def noting_uploads(create):
        """torch copies Python's numbers to a device without passing its dispatcher."""

        def noted(*args, **kwargs):
            result = create(*args, **kwargs)
            if _on_device(result) and not isinstance(args[-1], torch.Tensor):
                work.uploads.append(create.__name__)
                work.waits.append(create.__name__)
            return result

        return noted

    with pytest.MonkeyPatch.context() as patch, _Operators(work):
        patch.setattr(Kernel, "_run", lambda kernel, *_: work.launches.append(kernel.name))
        for owner, name in (torch, "tensor"), (torch, "as_tensor"), (torch.Tensor, "new_tensor"):
            patch.setattr(owner, name, noting_uploads(getattr(owner, name)))
        yield work


class _Generator(torch.Generator):
    """A generator that also claims to be on the stand-in device."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = torch.device(device)

    device = property(lambda generator: generator._device)


@contextmanager
def stand_in_gpu():
    """Make tensors on torch's meta device, which have no values, take the routes of CUDA tensors.

    They are apart from the host's tensors as a GPU's are, so every copy and every read shows.
    """
    from fastsb.kernels import triton
    from fastsb.kernels.triton._launch import Kernel
    from fastsb.kernels.triton._stack import _tiled
    from fastsb.training import _fusing, _seeding

    randn, create_generators = torch.randn, _seeding.Generators.__init__

    def with_device_generator(generators, root, device, seed):
        create_generators(generators, root, torch.device("cpu"), seed)
        generators.for_layers = _Generator(device)

    with pytest.MonkeyPatch.context() as patch, fastsb.backend("auto"):
        patch.setattr(torch.Tensor, "is_cuda", property(lambda t: t.device == STAND_IN))
        patch.setattr(torch.Tensor, "is_meta", property(lambda _: False))
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        patch.setattr(torch, "randn", lambda *a, pin_memory=False, **k: randn(*a, **k))
        patch.setattr(_seeding.Generators, "__init__", with_device_generator)
        # A trace would otherwise decline the functions that are replaced here.
        patch.setattr(_customisation, "check_surroundings", lambda snapshot: None)
        patch.setattr(_fusing, "_check_against_modules", lambda *_: None)  # It compares values.
        patch.setattr(_gpu, "kernels", triton)
        patch.setattr(_gpu, "is_verified", lambda *_: True)
        patch.setattr(_tiled, "INTERPRETED", False)  # which avoids bfloat16
        patch.setattr(Kernel, "_lower", lambda kernel, values, *_: [*values])
        yield STAND_IN
