"""The channels that must be removed together, from Torch-Pruning's dependency graph."""

import collections
import copy
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from fastsb.compression._conversion._groups import Group
from fastsb.compression._removal import (
    AFFINE,
    PER_CHANNEL,
    Axis,
    axis_size,
    conv_groups,
    is_depthwise,
)
from fastsb.nn import Inputs, call, row_outputs, row_tensors

_INPUTS = "."  # stands for the path of the `_entry`


def _entry(model: nn.Module, x: Inputs) -> nn.Module:
    """A layer to put before the model, from which the library learns the inputs' width. It needs
    that where they are concatenated with other channels."""
    if not (isinstance(x, Tensor) and x.is_floating_point() and 1 < x.dim() < 6):
        return nn.Identity()
    if x.dim() == 3 and not any(isinstance(m, nn.Conv1d) for m in model.modules()):
        return nn.LayerNorm(x.shape[-1], device="cpu")
    kind = {4: nn.BatchNorm2d, 5: nn.BatchNorm3d}.get(x.dim(), nn.BatchNorm1d)
    return kind(x.shape[1], device="cpu")


def _dependency_graph(model: nn.Module, entry: nn.Module, example: Inputs) -> Any:
    try:
        import torch_pruning
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"convert needs Torch-Pruning to find the channels that are coupled ({error}); "
            "pip install torch-pruning, or pass width=False to gate only residual blocks"
        ) from error

    try:
        with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            return torch_pruning.DependencyGraph().build_dependency(
                nn.ModuleList([entry, model]).requires_grad_(),
                example,
                forward_fn=lambda _, x: call(model, entry(x)),
                output_transform=lambda y: [
                    t for t in row_tensors(row_outputs(y)) if t.requires_grad
                ],
                verbose=False,
            )
    except Exception as error:  # the library has none of its own
        raise ValueError(
            f"the channels of the {type(model).__name__} cannot be traced ({error!r}); pass "
            "width=False, or convert a part of it"
        ) from error


def _obstacle(module: Any, paths: dict[Any, str]) -> str | None:
    """Of a node of the graph: a layer, a bare parameter, or an operation."""
    if isinstance(module, nn.Parameter):
        return "they meet a parameter that belongs to no layer"
    if paths.get(module) == _INPUTS:
        return "they are tied to the model's inputs"
    if module not in paths or isinstance(module, (*AFFINE, *PER_CHANNEL)):
        return None
    mixes = isinstance(module, nn.LayerNorm | nn.GroupNorm | nn.RMSNorm)
    cause = "normalises over them" if mixes else "cannot lose channels"
    return f"the {type(module).__name__} at {paths[module]} {cause}"


def _makes_channels(layer: nn.Module) -> bool:
    return isinstance(layer, AFFINE) and not is_depthwise(layer)


class _Coupling:
    """A graph with a vertex for each channel of each axis. Its components are the units."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._count = model, 0
        self.vertices: dict[Axis, np.ndarray] = {}
        self._edges = [np.empty((2, 0), np.int64)]

    def of(self, axis: Axis) -> np.ndarray:
        if axis not in self.vertices:
            layer = self._model.get_submodule(axis.path)
            size = axis_size(layer, axis.side)
            own = self.vertices[axis] = np.arange(self._count, self._count + size)
            self._count += size
            self.join(own, np.tile(own[: size // conv_groups(layer)], conv_groups(layer)))
        return self.vertices[axis]

    def join(self, first: np.ndarray, second: np.ndarray) -> None:
        self._edges.append(np.stack([first, second]))

    def groups(self) -> Iterator[Group]:
        """Units that reach the same axes form one."""
        edges = np.concatenate(self._edges, 1).astype(np.int32)  # older SciPy takes no other
        graph = sparse.coo_array((np.ones(edges.shape[1]), edges), (self._count, self._count))
        labels = sparse.csgraph.connected_components(graph, directed=False)[1]
        reached, alike = collections.defaultdict(list), collections.defaultdict(list)
        for axis, vertices in self.vertices.items():
            for unit in np.unique(labels[vertices]):
                reached[unit].append(axis)
        for unit, axes in reached.items():
            alike[tuple(axes)].append(unit)
        for key, units in alike.items():
            number = np.full(self._count, -1)
            number[units] = range(len(units))
            own = {axis: torch.from_numpy(number[labels[self.vertices[axis]]]) for axis in key}
            layers = {a.path: self._model.get_submodule(a.path) for a in key if a.side == "out"}
            makers = (path for path, layer in layers.items() if _makes_channels(layer))
            # The rest of a concatenation's channels come from elsewhere.
            if (maker := next(makers, None)) is not None and any(a.side == "in" for a in key):
                yield Group(maker, "channels", len(units), own)


def _members(graph: Any, layer: Any, paths: dict[Any, str]) -> Iterator[tuple[Axis, Any, Any]]:
    """Each axis that the layer's outputs reach, with its channels and theirs."""
    outputs = [*range(axis_size(layer, "out"))]
    remove = graph.get_pruner_of_module(layer).prune_out_channels
    for item in graph.get_pruning_group(layer, remove, outputs):
        module = item.dep.target.module
        if obstacle := _obstacle(module, paths):
            raise LookupError(obstacle)
        if module in paths and not (isinstance(module, nn.PReLU) and module.num_parameters == 1):
            reads = _makes_channels(module) and not graph.is_out_channel_pruning_fn(
                item.dep.handler
            )
            axis = Axis(paths[module], "in" if reads else "out")
            if max(item.idxs, default=0) >= axis_size(module, axis.side):
                raise LookupError(f"their way to {axis.path} could not be followed")
            yield axis, item.idxs, item.root_idxs


def find_channels(
    model: nn.Module, example: Inputs, ran: Collection[str], taken: Collection[Axis]
) -> tuple[list[Group], dict[str, str]]:
    """The groups, and by label the reasons against others. `taken` axes belong to heads."""
    model = copy.deepcopy(model)  # the library changes its modes and flags
    entry = _entry(model, example)
    graph, coupling = _dependency_graph(model, entry, example), _Coupling(model)
    paths, left = {module: path for path, module in model.named_modules()}, {}
    for layer, path in paths.items():
        own = Axis(path, "out")
        if not _makes_channels(layer) or own in taken:
            continue
        try:
            if path not in ran:
                raise LookupError("it is not called on the example")
            if layer not in graph.module2node:
                raise LookupError("no gradient reaches it from the outputs")
            members = [*_members(graph, layer, paths | {entry: _INPUTS})]
            if not any(axis.side == "in" for axis, *_ in members):
                raise LookupError("they are outputs, which no other layer reads")
            if any(axis in taken for axis, *_ in members):
                raise LookupError("they are tied to attention heads")
        except (LookupError, TypeError, RuntimeError) as error:
            left[Group(path, "channels", 0).label] = str(error)
            continue
        for axis, channels, outputs in members:
            coupling.join(coupling.of(own)[outputs], coupling.of(axis)[channels])
    return [*coupling.groups()] if coupling.vertices else [], left
