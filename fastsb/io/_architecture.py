"""A tree of modules as JSON, and back. Only the classes named here are ever built from a file."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import fastsb.models
import fastsb.nn
import fastsb.training
from fastsb import _compat
from fastsb._container import as_json
from fastsb._structure import is_layer, traced
from fastsb._types import Json, JsonObject, Option, Options
from fastsb.io import _old_data
from fastsb.nn import unwrapped

UNUSED = "unused."  # This prefix marks a tensor that the rebuilt model has no place for.

_CONV = "in_channels out_channels kernel_size stride padding dilation"
_BATCH_NORM = "num_features eps momentum affine track_running_stats"


def _declared(name: str) -> dict[type, str]:
    """Return the classes of fastsb's that say how they are stored, by an attribute of this name."""
    packages = fastsb.nn, fastsb.models, fastsb.training
    exported = (value for package in packages for value in vars(package).values())
    return {
        kind: getattr(kind, name)
        for kind in exported
        if isinstance(kind, type) and hasattr(kind, name)
    }


# These classes are rebuilt by their constructors, which take the listed attributes as arguments.
_LAYERS: dict[type, str] = {
    nn.Linear: "in_features out_features bias",
    nn.Conv1d: f"{_CONV} groups bias padding_mode",
    nn.Conv2d: f"{_CONV} groups bias padding_mode",
    nn.Embedding: "num_embeddings embedding_dim padding_idx max_norm norm_type",
    nn.BatchNorm1d: _BATCH_NORM,
    nn.BatchNorm2d: _BATCH_NORM,
    nn.LayerNorm: "normalized_shape eps elementwise_affine bias",
    nn.GroupNorm: "num_groups num_channels eps affine",
    nn.LocalResponseNorm: "size alpha beta k",
    nn.MaxPool1d: "kernel_size stride padding dilation return_indices ceil_mode",
    nn.AvgPool1d: "kernel_size stride padding ceil_mode count_include_pad",
    nn.AdaptiveAvgPool1d: "output_size",
    nn.MaxPool2d: "kernel_size stride padding dilation return_indices ceil_mode",
    nn.AvgPool2d: "kernel_size stride padding ceil_mode count_include_pad divisor_override",
    nn.AdaptiveAvgPool2d: "output_size",
    nn.AdaptiveMaxPool2d: "output_size return_indices",
    nn.Flatten: "start_dim end_dim",
    nn.Unflatten: "dim unflattened_size",
    nn.Dropout: "p",
    nn.Dropout2d: "p",
    nn.LeakyReLU: "negative_slope",
    nn.ELU: "alpha",
    nn.GELU: "approximate",
    nn.Softmax: "dim",
    nn.LogSoftmax: "dim",
    **dict.fromkeys((nn.Identity, nn.ReLU, nn.SiLU, nn.Tanh, nn.Sigmoid), ""),
    **_declared("_stored_arguments"),
}
# These classes consist only of their children and the listed attributes.
_CONTAINERS: dict[type, str] = {
    **dict.fromkeys((nn.Sequential, nn.ModuleList, nn.ModuleDict), ""),
    **_declared("_stored_attributes"),
}
_CLASSES = {kind.__name__: kind for kind in (*_LAYERS, *_CONTAINERS)}
_STICKS = {kind.__name__: kind for kind in (fastsb.nn.Sticks, fastsb.nn.SoftplusSticks)}
# These attributes are None unless the file holds them.
_EMPTY: dict[type, str] = {fastsb.models.MLP: "input_norm"}


class UnknownLayerError(TypeError):
    """The model holds a layer of torch's or fastsb's that a file cannot rebuild."""


def _argument(module: nn.Module, name: str) -> Json:
    value = getattr(module if hasattr(module, name) else module.sticks, name)
    return value is not None if name == "bias" else value


def arguments_of(module: nn.Module) -> JsonObject:
    kind = type(module)
    return {n: _argument(module, n) for n in {**_LAYERS, **_CONTAINERS}.get(kind, "").split()}


class Description:
    """A model as a tree of nodes. A class of the user's own is the nn.Sequential that it runs.

    Attributes:
        node: The node of the whole model.
        tensors: Its state, under the names that the rebuilt model's state_dict has.
        prefixes: For each module in it, the start of those names.
    """

    def __init__(self, model: nn.Module) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.prefixes: dict[nn.Module, str] = {}
        self.node = json.loads(as_json(self._describe(model, "")))

    def _add_state(self, module: nn.Module, prefix: str) -> None:
        self.tensors.update(module.state_dict(prefix=prefix))
        for name, part in module.named_modules():
            self.prefixes.setdefault(part, prefix + f"{name}." * bool(name))

    def _describe(self, module: nn.Module, prefix: str) -> JsonObject:
        module = unwrapped(module)
        kind = type(module)
        if kind not in _LAYERS and kind not in _CONTAINERS:
            if is_layer(module):
                raise UnknownLayerError(
                    f"a file cannot rebuild the {kind.__name__} at {prefix[:-1] or 'the top'}"
                )
            return self._describe(nn.Sequential(*traced(module)), prefix)
        node: JsonObject = {"type": kind.__name__}
        if arguments := arguments_of(module):
            node["args"] = arguments
        if isinstance(module, fastsb.nn.AdaptiveStack):
            if (sticks := type(module.sticks)) not in _STICKS.values():
                raise UnknownLayerError(
                    f"a file cannot rebuild the {sticks.__name__} at {prefix}sticks"
                )
            node |= {} if sticks is fastsb.nn.Sticks else {"sticks": sticks.__name__}
        children = _compat.children(module)
        if kind is fastsb.nn.AdaptiveDepth:
            self._add_state(children.pop("sticks"), f"{prefix}sticks.")
        elif kind in _LAYERS:
            self._add_state(module, prefix)
            return node
        node["children"] = {
            n: self._describe(child, f"{prefix}{n}.") for n, child in children.items()
        }
        return node

    def stored_name(self, model: nn.Module, name: str) -> str:
        """Return the file's name for an entry of the model's state_dict.

        An entry that `forward` does not use gets the prefix `UNUSED`.
        """
        path, _, last = name.rpartition(".")
        try:
            stored = self.prefixes[model.get_submodule(path)] + last
        except (AttributeError, KeyError):
            stored = ""
        return stored if stored in self.tensors else UNUSED + _compat.without_compile_wrappers(name)


def _build(node: JsonObject) -> nn.Module:
    if node["type"] not in _CLASSES:
        raise ValueError(f"it holds a {node['type']}, which this fastsb does not know")
    kind = _CLASSES[node["type"]]
    given = _old_data.omitted_arguments(kind) | node.get("args", {})
    names = {**_LAYERS, **_CONTAINERS}[kind].split()
    arguments: Options = {
        n: tuple(given[n]) if isinstance(given[n], list) else given[n] for n in names
    }
    arguments |= {"sticks": _STICKS[node["sticks"]]} if "sticks" in node else {}
    children = {name: _build(child) for name, child in node.get("children", {}).items()}
    if kind is fastsb.nn.AdaptiveDepth:
        blocks = iter(children["blocks"].children())
        return kind(lambda: next(blocks), **arguments)
    if kind in _LAYERS:
        return kind(**arguments)
    module: nn.Module = object.__new__(kind)
    nn.Module.__init__(module)
    vars(module).update(arguments)
    for name, child in children.items():
        module.add_module(name, child)
    if kind in _EMPTY and _EMPTY[kind] not in children:
        setattr(module, _EMPTY[kind], None)
    if isinstance(module, fastsb.nn.Ensemble):
        for member in module.members:
            fastsb.nn.share_sticks(member, module.members[0])
    return module


class _SkipInitialisation(TorchFunctionMode):
    """Skips random initialisation.

    On the meta device there is nothing to fill, and `normal_` would import torch's compiler.
    """

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Option = (), kwargs: Option = None
    ) -> object:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in ("normal_", "uniform_"):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


@contextmanager
def without_weights() -> Iterator[None]:
    """Build on the meta device, so that no size in a file is allocated before it is checked."""
    with torch.device("meta"), _SkipInitialisation():
        yield


def build(node: JsonObject) -> nn.Module:
    with without_weights():
        return _build(node)
