"""Any model whose layers run one after another, as the list of those layers."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fastsb._structure._comparison import disagreement
from fastsb._structure._isolation import Isolation, with_values, without_values
from fastsb._structure._unknown import MayChangeTensorError
from fastsb.nn import LayerChain, members_of, unwrapped


def _row_shapes(layer: nn.Module) -> list[tuple[int, ...]]:
    if features := getattr(layer, "in_features", None) or getattr(layer, "features", None):
        return [(features,)]
    if channels := getattr(layer, "in_channels", None) or getattr(layer, "channels", None):
        axes = 1 if isinstance(layer, nn.Conv1d) else 2
        return [(channels, *[side] * axes) for side in (8, 28, 32)]
    if features := getattr(layer, "num_features", None):
        return [(features,), (features, 8, 8)]
    return []


def _plausible_inputs(model: nn.Module) -> Iterator[Tensor]:
    """Yield random batches that suit the first layer with a known width.

    The model may still refuse them all.
    """
    like = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))
    generator = torch.Generator().manual_seed(0)
    if not like.is_meta:
        for shape in next(filter(None, map(_row_shapes, model.modules())), []):
            yield torch.randn(3, *shape, generator=generator, device="cpu").to(like)


class NotAChainError(TypeError):
    def __init__(self, model: nn.Module, cause: object) -> None:
        self.cause = f"its layers do not run one after another: {cause}"
        super().__init__(
            f"{type(model).__name__} must run torch's and fastsb's layers one after another, and "
            f"does not ({cause}); write it as an nn.Sequential"
        )


def is_layer(module: nn.Module) -> bool:
    """Return whether the module is one of torch's or fastsb's layers, and not just a container."""
    known = type(module).__module__.startswith(("torch.nn.", "fastsb."))
    return known and not isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)


class _Size(NamedTuple):
    """The result of `tensor.size(dim)` in a traced `forward`.

    Only its origin is known, and not its value.
    """

    tensor: fx.Node
    dim: object  # None stands for the whole shape.


def _size(node: fx.Node, sizes: dict[fx.Node, _Size]) -> _Size | None:
    if not node.args or not isinstance(source := node.args[0], fx.Node):
        return None
    if node.op == "call_method" and node.target == "size":
        return _Size(source, node.args[1] if node.args[1:] else node.kwargs.get("dim"))
    if node.target is getattr and node.args[1] == "shape":
        return _Size(source, None)
    if node.target is operator.getitem and source in sizes:
        tensor, dim = sizes[source]
        return _Size(tensor, node.args[1] if dim is None else (dim, node.args[1]))
    return None


def _reshape(shape: list[object], steps: list[fx.Node], layers: list[nn.Module]) -> nn.Module:
    """Return the module for a reshape to two axes.

    `layers[i]` turned `steps[i]` into `steps[i + 1]`.
    """
    rows, columns = shape if len(shape) == 2 else (None, None)
    is_pooled = layers and getattr(layers[-1], "output_size", None) in (1, (1, 1))
    if isinstance(rows, _Size) and rows.dim == 0:
        if all(map(_keeps_rows, layers[steps.index(rows.tensor) :])):
            return nn.Flatten()
    elif rows == -1 and isinstance(columns, int):
        # nn.Flatten() would be wrong, as a row of the input may hold more or fewer values than
        # `columns`.
        return nn.Sequential(nn.Flatten(0), nn.Unflatten(0, (-1, columns)))
    elif rows == -1 and columns == _Size(steps[-1], -1):
        return nn.Flatten(0, -2)
    elif rows == -1 and columns == _Size(steps[-1], 1) and is_pooled:
        return nn.Flatten()
    raise ValueError("it reshapes in a way that no layer does; flatten(1) is one that does")


def _keeps_rows(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Flatten):
        return layer.start_dim > 0
    if isinstance(layer, nn.Unflatten):
        return isinstance(layer.dim, int) and layer.dim > 0
    return all(map(_keeps_rows, layer)) if isinstance(layer, nn.Sequential) else True


def _dropout(p: float = 0.5, training: bool = True, inplace: bool = False) -> nn.Module:
    if training and p:
        raise ValueError("it calls dropout with training=True in eval(); pass self.training")
    return nn.Dropout(p)


def _max_pool(
    kernel_size: int | tuple[int, int],
    stride: int | tuple[int, int] | None = None,
    padding: int | tuple[int, int] = 0,
    dilation: int | tuple[int, int] = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> nn.Module:
    return nn.MaxPool2d(kernel_size, stride, padding, dilation, return_indices, ceil_mode)


# This maps the names of functions and tensor methods to makers of the equivalent modules.
_MODULES: dict[str, Callable[..., nn.Module]] = {
    "adaptive_avg_pool2d": nn.AdaptiveAvgPool2d,
    "avg_pool2d": nn.AvgPool2d,
    "contiguous": lambda: nn.Identity(),
    "dropout": _dropout,
    "elu": nn.ELU,
    "flatten": lambda start_dim=0, end_dim=-1: nn.Flatten(start_dim, end_dim),
    "gelu": nn.GELU,
    "leaky_relu": nn.LeakyReLU,
    "log_softmax": lambda dim, _stacklevel=3: nn.LogSoftmax(dim),
    "max_pool2d": _max_pool,
    "relu": nn.ReLU,
    "sigmoid": nn.Sigmoid,
    "silu": nn.SiLU,
    "softmax": lambda dim, _stacklevel=3: nn.Softmax(dim),
    "tanh": nn.Tanh,
}


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return is_layer(module)


def _as_module(
    node: fx.Node,
    root: nn.Module,
    sizes: dict[fx.Node, _Size],
    steps: list[fx.Node],
    layers: list[nn.Module],
) -> nn.Module:
    if node.op == "call_module" and len(node.args) == 1 and not node.kwargs:
        if (layer := root.get_submodule(str(node.target))).training:
            raise ValueError(f"it runs a {type(layer).__name__} in train() even in eval()")
        return layer
    name = str(getattr(node.target, "__name__", node.target))
    ours = node.op == "call_method" or node.target in (getattr(m, name, None) for m in (torch, F))
    if node.op == "call_module" or not ours or name not in (*_MODULES, "view", "reshape"):
        raise ValueError(f"it calls {name}")
    if name not in _MODULES:
        shape = cast(Sequence[fx.Node], node.args[1] if len(node.args) == 2 else node.args[1:])
        return _reshape([sizes.get(length, length) for length in shape], steps, layers)
    if len(node.all_input_nodes) > 1:
        hint = "; adaptive_avg_pool2d needs none" if "pool" in name else ""
        raise ValueError(f"it gives {name} a size that depends on the input{hint}")
    options = dict(node.kwargs)
    dtype = options.pop("dtype", None)
    if dtype is not None and {p.dtype for p in root.parameters()} != {dtype}:
        raise ValueError(f"it converts to {dtype} in {name}")
    return _MODULES[name](*node.args[1:], **options)


def _check_same(model: nn.Module, layers: list[nn.Module]) -> None:
    """Check that the layers compute what the model does.

    Tracing misses autocast, and branches such as `isinstance(x, Tensor)`.
    """
    inputs = [*_plausible_inputs(nn.Sequential(*layers))]
    if not inputs:
        return
    isolation = Isolation(with_values)
    model, chain = isolation.copy(model), isolation.copy(nn.Sequential(*layers))
    model.eval()
    for x in inputs:
        try:
            expected = model(x.clone())
        except (RuntimeError, ValueError, IndexError, TypeError, AssertionError):
            continue  # The model does not take this shape.
        got = chain.eval()(x)
        if got.dtype != expected.dtype or disagreement([got], [expected], 1e-4, every_row=True):
            raise ValueError("the layers that it appears to run give other outputs than it does")
        return


@torch.no_grad()
def traced(model: nn.Module) -> list[nn.Module]:
    """Return the layers that a user's `forward` runs in eval(), with its functions turned into
    modules.

    Only isolated copies of the model are run, and without their hooks.
    """
    layers: list[nn.Module] = []
    sizes: dict[fx.Node, _Size] = {}
    try:
        isolation = Isolation(without_values)
        root = isolation.copy(nn.Sequential(model))
        originals = {isolation.copy(module): module for module in model.modules()}
        root.eval()
        first, *nodes = _Tracer().trace(root).nodes
        steps = [first]
        for node in nodes:
            inputs = [source for source in node.all_input_nodes if source not in sizes]
            if size := _size(node, sizes):
                sizes[node] = size
            elif inputs != steps[-1:] or node.args[0] is not steps[-1]:
                raise ValueError(f"{node.name} does not follow from the step before alone")
            elif node.op != "output":
                layer = _as_module(node, root, sizes, steps, layers).eval()
                layers.append(originals.get(layer, layer))
                steps.append(node)
        _check_same(model, layers)
    except (Exception, MayChangeTensorError) as error:  # Given a proxy, it may fail in any way.
        raise NotAChainError(model, error) from error
    return layers


def left_in_training(model: nn.Module) -> set[nn.Module]:
    """Return the modules that a user's own `train` method is seen to keep out of eval()."""
    if all(type(m).train is nn.Module.train and "train" not in vars(m) for m in model.modules()):
        return set()
    isolation = Isolation(without_values)
    try:
        isolation.copy(model).eval()
    except (Exception, MayChangeTensorError):  # `traced` then refuses to rebuild the model.
        return set()
    return {module for module in model.modules() if isolation.copy(module).training}


def _parts(model: nn.Module) -> list[nn.Module] | None:
    forward = vars(model).get("forward", type(model).forward)
    networks = members_of(model)
    parts = model, networks[0], getattr(networks[0], "stack", None)
    if not all(getattr(part, "_has_plain_form", True) for part in parts):
        raise TypeError(
            "compress takes adaptive and SB-LWTA networks, got one of the zoo's baselines; "
            "store its state_dict instead"
        )
    if len(networks) > 1:
        raise TypeError("compress takes one network, got an Ensemble; compress each of its members")
    if forward is nn.Sequential.forward and isinstance(model, nn.Sequential):
        return list(model)
    if isinstance(model, LayerChain) and getattr(forward, "__module__", "").startswith("fastsb."):
        return model._as_layers()
    return None if is_layer(model) else traced(model)


def layers_of(model: nn.Module) -> list[nn.Module]:
    """Return the model's own modules in the order in which they run, or raise NotAChainError."""
    model = unwrapped(model)
    parts = _parts(model)
    if parts is None:
        return [model]
    return [layer for part in parts if part is not None for layer in layers_of(part)]


def plausible_rows(model: nn.Module, count: int) -> Tensor | None:
    """Return random inputs on the CPU, if the model knows their shape."""
    model = members_of(model)[0]
    shape = getattr(model, "row_shape", None)
    with suppress(NotAChainError, IndexError):
        width = getattr(layers_of(model)[0], "in_features", None)
        shape = shape or (None if width is None else (width,))
    generator = torch.Generator().manual_seed(0)
    return None if shape is None else torch.randn(count, *shape, generator=generator, device="cpu")
