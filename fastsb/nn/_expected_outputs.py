"""A plain call in eval() of a dense stack, or of a network around one, as one call of a kernel.

Describing the modules to the kernel takes far longer than a small call, so the description is kept
beside the module, where pickling and copying do not see it. The kernel reads the tensors in place.
Each call first compares everything else that the description was made from.
"""

import ctypes
import operator
import weakref
from collections.abc import Iterable, Sequence
from numbers import Number
from typing import cast
from unittest.mock import ANY

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastsb import _compat
from fastsb._graph import is_builtin
from fastsb._types import AutogradContext
from fastsb.functional import has_network_kernel, network_outputs
from fastsb.kernels import cpu, kernels_for
from fastsb.kernels import network as ops
from fastsb.nn._generators import uses_expectations
from fastsb.nn._stick_breaking import keep_rates

_TORCH_FUNCTIONS = F.linear, F.leaky_relu, F.batch_norm
_SETTING_TYPES = Number, str, tuple, type(None), Tensor, np.generic, np.ndarray
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


class Describable(nn.Module):
    """A module whose plain call in eval() may be a dense network with one stack."""

    def _expected_network(self) -> ops.Network | None:
        """Describe the module as such a network, or return None if it is none.

        The module and its parts are builtin, and in eval().
        """
        raise NotImplementedError

    def _expected_masks(self) -> Tensor:
        """Return the stack's masks (1, K, M) in such a call."""
        raise NotImplementedError


def _settings(module: nn.Module) -> dict[str, object]:
    """Copy the module's attributes, to compare them later.

    Any object of the user's, such as a trainer that refers back to the module, is replaced by a
    value that equals everything.
    """
    return {
        name: value if name in _MODULE_ATTRIBUTES or isinstance(value, _SETTING_TYPES) else ANY
        for name, value in vars(module).items()
    }


class _State:
    """Tells whether a module, its descendants, their classes and some tensors are as they were.

    It holds no reference to the module itself, which would keep that alive. Comparing whole lists
    and dicts takes no step in Python for each entry.
    """

    def __init__(self, module: nn.Module, tensors: Iterable[Tensor]) -> None:
        modules = [*module.modules()]
        self._root, self._descendants = (type(module), _settings(module)), modules[1:]
        self._types = [*map(type, self._descendants)]
        classes = {base for part in modules for base in type(part).__mro__} - {*nn.Module.__mro__}
        registries = [_compat.registries(part) for part in modules]
        self._namespaces = [*map(vars, (*self._descendants, *classes))]
        self._namespaces += [registry for three in registries for registry in three]
        self._copies = [*map(dict, self._namespaces)]
        self._hooks = [hooks for part in modules for hooks in _compat.hook_registries(part)]
        self._call_methods = _compat.module_call_methods(nn.Module)
        holders = [registry for three in registries for registry in three[:2]]
        watched = set(tensors)
        places = [(held, name) for held in holders for name in held if held[name] in watched]
        self._holders, self._names = zip(*places, strict=True)
        self._tensors: list[Tensor] = [held[name] for held, name in places]
        self._addresses = [*map(Tensor.data_ptr, self._tensors)]
        self._have_same_layouts = _compat.layout_check(self._tensors)

    def is_current(self, module: nn.Module) -> bool:
        try:
            if self._root != (type(module), vars(module)) or self._copies != self._namespaces:
                return False
        except (RuntimeError, TypeError, ValueError):  # Two different arrays were compared.
            return False
        tensors = self._tensors
        return (
            not any(self._hooks)
            and all(map(operator.is_, map(operator.getitem, self._holders, self._names), tensors))
            and self._have_same_layouts(*tensors)
            and self._addresses == [*map(Tensor.data_ptr, tensors)]
            and self._types == [*map(type, self._descendants)]
            and self._call_methods == _compat.module_call_methods(nn.Module)
        )


class _Bound:
    """A network that is ready to be called, for as long as its `state` is current."""

    @torch.no_grad()  # Activation checkpointing counts the tensors that each call saves.
    def __init__(self, module: Describable, network: ops.Network) -> None:
        self.network, self.inputs = network, network.inputs
        self.tensors = [*dict.fromkeys(ops.tensors_in(network))]
        self.state = _State(module, self.tensors)
        self._masks = module._expected_masks().clone(memory_format=torch.contiguous_format)
        self.predictor = cpu.PlainPredictor(network, self._masks)
        distributions = ops.masks_of(network.operations)
        self.has_backward = all(isinstance(masks, ops.StickMasks) for masks in distributions)
        self.learns = any(tensor.requires_grad for tensor in self.tensors)
        buffers = {*module.buffers()}
        self.are_buffers = [tensor in buffers for tensor in self.tensors]
        # A write through `.data` changes no version, so the masks' parameters count by their bytes.
        self._rates = [
            (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
            for tensor in ops.tensors_in(distributions)
        ]
        self._known_rates = [*map(bytes, self._rates)]

    def update_masks(self, module: Describable) -> None:
        if (rates := [*map(bytes, self._rates)]) != self._known_rates:
            with torch.no_grad():
                self._masks.copy_(module._expected_masks())
            self._known_rates = rates


def _with_tensors(description: object, replacements: dict[Tensor, Tensor]) -> object:
    if isinstance(description, Tensor):
        return replacements[description]
    if not isinstance(description, tuple | list):
        return description
    parts = [_with_tensors(part, replacements) for part in description]
    return getattr(description, "_make", type(description))(parts)


class _ExpectedOutputs(torch.autograd.Function):
    """The autograd Function of a fused call in eval().

    Few such calls are ever differentiated, so the backward pass runs the network again.
    """

    @staticmethod
    def forward(ctx: AutogradContext, bound: _Bound, x: Tensor, *tensors: Tensor) -> Tensor:
        ctx.bound = bound
        # A later training step may update the statistics before this call's backward pass.
        pairs = zip(tensors, bound.are_buffers, strict=True)
        ctx.save_for_backward(x, *[t.clone() if is_buffer else t for t, is_buffer in pairs])
        return bound.predictor(x)

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs, is_differentiated = ctx.needs_input_grad[1:], torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            # Aliases keep the tensors' own hooks from seeing these inner gradients.
            x, *tensors = inputs = [
                t.view_as(t) if is_differentiated else t.detach().requires_grad_(is_needed)
                for t, is_needed in zip(ctx.saved_tensors, needs, strict=True)
            ]
            replacements = dict(zip(ctx.bound.tensors, tensors, strict=True))
            network = cast(ops.Network, _with_tensors(ctx.bound.network, replacements))
            outputs = network_outputs(network, x, _masks_of_sticks(network.operations))[0, 0]
        wanted = [tensor for tensor, is_needed in zip(inputs, needs, strict=True) if is_needed]
        options = {"create_graph": is_differentiated, "allow_unused": True}
        grads = iter(torch.autograd.grad(outputs, wanted, grad, **options))
        return None, *(next(grads) if is_needed else None for is_needed in needs)


def _masks_of_sticks(operations: Sequence[ops.Operation]) -> list[Tensor]:
    """Return the masks (1, 1, K, M) of the stack, as a function of its sticks."""
    stack = next(op for op in operations if isinstance(op, ops.Stack))
    sticks, width = cast(ops.StickMasks, stack.masks), stack.layers[0].weight.shape[-1]
    rates = keep_rates(*sticks.logs(), sticks.max_keep_rate)
    return [rates[:, None].expand(1, 1, -1, width)]


_apply = _compat.direct_apply(_ExpectedOutputs)
_bound_networks: dict[int, _Bound | None] = {}  # An entry is removed when its module is freed.


def _bind(module: Describable) -> _Bound | None:
    if (key := id(module)) in _bound_networks:
        _bound_networks[key] = None
    for part in module.modules():
        if part.training or not is_builtin(part) or _compat.eager_attributes(part):
            return None
    network = module._expected_network()
    if network is None or not (ops.masks_of(network.operations) and has_network_kernel(network)):
        return None
    # A plain attribute, which a hypernetwork sets for each call, could change unseen.
    if not {*ops.tensors_in(network)} <= {*module.parameters(), *module.buffers()}:
        return None
    if key not in _bound_networks:
        weakref.finalize(module, _bound_networks.pop, key, None)
    bound = _bound_networks[key] = _Bound(module, network)
    return bound


def expected_outputs(module: Describable, x: Tensor) -> Tensor | None:
    """Return the result of a plain call in eval(), or None if the module's own code must run."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or not x.is_cpu:
        return None
    if not uses_expectations(module, None) or _compat.calls_are_observed(x):
        return None
    if kernels_for(x) is not cpu or x.dim() != 2 or x.layout is not torch.strided or x.is_nested:
        return None
    bound = _bound_networks.get(id(module))
    if bound is None or not bound.state.is_current(module):
        bound = _bind(module)
    if bound is None or x.shape[1] != bound.inputs:
        return None
    if (F.linear, F.leaky_relu, F.batch_norm) != _TORCH_FUNCTIONS:
        return None
    bound.update_masks(module)
    if not (torch.is_grad_enabled() and (bound.learns or x.requires_grad)):
        return bound.predictor(x)
    # A gradient is all but sure to be asked of an input that is marked for it, or of frozen layers.
    expects_backward = x.requires_grad and (x.is_leaf or not bound.learns)
    if expects_backward or not bound.has_backward or _compat.may_be_recomputed():
        return None
    return _apply(bound, x, *bound.tensors)
