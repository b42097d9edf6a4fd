"""Any model whose layers run one after another, as the list of those layers."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from fastsb.models import MLP, ConvNet
from fastsb.models._fixed import FixedStack
from fastsb.models._lwta import Chain
from fastsb.models._mixtures import FiniteMixture
from fastsb.nn._user_models import evaluating, unwrapped


class NotAChainError(TypeError):
    def __init__(self, model: nn.Module, cause: object) -> None:
        super().__init__(
            f"{type(model).__name__} must run torch's and fastsb's layers one after another, and "
            f"does not ({cause}); write it as an nn.Sequential"
        )


def is_layer(module: nn.Module) -> bool:
    """Whether the module is torch's or fastsb's own, and not a mere list of others."""
    known = type(module).__module__.startswith(("torch.nn.", "fastsb."))
    return known and not isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)


def _rows(*shape: Any) -> nn.Module:
    """x.view(rows, -1) or x.view(-1, features), where a size read from x has become None."""
    shape = tuple(shape[0]) if len(shape) == 1 else shape
    if len(shape) != 2 or shape[0] not in (None, -1):
        raise ValueError(f"a reshape to {shape}")
    return nn.Flatten()


def _max_pool(
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> nn.Module:
    return nn.MaxPool2d(kernel_size, stride, padding, dilation, return_indices, ceil_mode)


# Functions and tensor methods, by name, and what makes the module that does the same.
_MODULES: dict[str, Callable[..., nn.Module]] = {
    "adaptive_avg_pool2d": nn.AdaptiveAvgPool2d,
    "avg_pool2d": nn.AvgPool2d,
    "contiguous": lambda: nn.Identity(),
    "dropout": lambda p=0.5, training=True, inplace=False: nn.Dropout(p),
    "elu": nn.ELU,
    "flatten": lambda start_dim=0, end_dim=-1: nn.Flatten(start_dim, end_dim),
    "gelu": nn.GELU,
    "leaky_relu": nn.LeakyReLU,
    "log_softmax": lambda dim, **_: nn.LogSoftmax(dim),
    "max_pool2d": _max_pool,
    "relu": nn.ReLU,
    "reshape": _rows,
    "sigmoid": nn.Sigmoid,
    "silu": nn.SiLU,
    "softmax": lambda dim, **_: nn.Softmax(dim),
    "tanh": nn.Tanh,
    "view": _rows,
}


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return is_layer(module)


def _as_module(node: fx.Node, root: nn.Module) -> nn.Module:
    arguments, options = fx.node.map_arg((node.args[1:], node.kwargs), lambda _: None)
    if node.op == "call_module" and len(node.args) == 1 and not node.kwargs:
        return root.get_submodule(str(node.target))
    name = str(getattr(node.target, "__name__", node.target))
    ours = node.op == "call_method" or node.target in (getattr(m, name, None) for m in (torch, F))
    if node.op == "call_module" or not ours or name not in _MODULES:
        raise ValueError(f"it calls {name}")
    return _MODULES[name](*arguments, **options)


def traced(model: nn.Module) -> list[nn.Module]:
    """The layers that a user's `forward` runs in eval(), with its functions turned into modules."""
    root, layers, sizes = nn.Sequential(model), [], set()
    try:
        with evaluating(model):
            current, *nodes = _Tracer().trace(root).nodes
        for node in nodes:
            indexed = node.target is operator.getitem and node.args[0] in sizes
            if indexed or node.target == "size" or node.args[1:] == ("shape",):
                sizes.add(node)
            elif set(node.all_input_nodes) - sizes != {current} or node.args[0] is not current:
                raise ValueError(f"{node.name} does not follow from the step before alone")
            elif node.op != "output":
                layers.append(_as_module(node, root))
                current = node
    except Exception as error:  # a forward that is given a proxy may fail in any way
        raise NotAChainError(model, error) from error
    return layers


def _parts(model: nn.Module) -> list[Any] | None:
    forward = type(model).forward
    if isinstance(model, FiniteMixture) or isinstance(getattr(model, "stack", None), FixedStack):
        raise TypeError(
            "compress takes adaptive and SB-LWTA networks, got one of the zoo's baselines; "
            "store its state_dict instead"
        )
    if forward is nn.Sequential.forward and isinstance(model, nn.Sequential):
        return list(model)
    if forward is Chain.forward and isinstance(model, Chain):
        return list(model.layers)
    if forward in (MLP.forward, ConvNet.forward) and isinstance(model, MLP | ConvNet):
        return model._as_layers()
    return None if is_layer(model) else traced(model)


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The model's own modules, not copies. Raises NotAChainError."""
    model = unwrapped(model)
    parts = _parts(model)
    if parts is None:
        return [model]
    return [layer for part in parts if part is not None for layer in layers_of(part)]
