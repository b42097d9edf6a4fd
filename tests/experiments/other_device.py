"""A stand-in for a GPU, which catches tensors that are left on the wrong device.

Tensors that are sent to OTHER stay on the CPU, with a mark on their memory. They report that
device and pass the mark on. Like a GPU's, they refuse NumPy and tensors from the host.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

OTHER = torch.device("cpu", 1)
_ACROSS_DEVICES = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "__setitem__"}


def is_there(tensor):
    return getattr(tensor.untyped_storage(), "is_there", False)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _destination(name, args, kwargs):
    """Whether a call that names a device asks for the other one; None if it names none."""
    named = [kwargs.get("device"), *(args[1:2] if name == "to" else ()), name == "cpu" and "cpu"]
    for each in named:
        if isinstance(each, Tensor):
            return is_there(each)
        if isinstance(each, str | torch.device):
            return torch.device(each) == OTHER
    return None


class OtherDevice(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        tensors = _tensors([args, kwargs])
        there = any(map(is_there, tensors))
        if name == "__get__" and there and func.__self__.__name__ in ("device", "is_cpu"):
            return OTHER if func.__self__.__name__ == "device" else False
        if name in ("numpy", "__array__") and there and not kwargs.get("force"):
            raise TypeError("NumPy cannot read a tensor on the other device")
        if name in _ACROSS_DEVICES:
            return func(*args, **kwargs)
        if (wanted := _destination(name, args, kwargs)) is not None:
            out = func(*args, **kwargs)
            out = out.clone() if tensors and is_there(tensors[0]) != wanted else out
            out.untyped_storage().is_there = wanted
            return out
        on_host = [t for t in tensors if t.dim() and not is_there(t)]
        if there and on_host and not (name == "__getitem__" and is_there(args[0])):
            raise RuntimeError(f"{name} got tensors on both devices")
        out = func(*args, **kwargs)
        for tensor in _tensors(out) if there else ():
            tensor.untyped_storage().is_there = True
        return out
