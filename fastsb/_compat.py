"""Every use of a private part of torch. Check this file first when a new torch breaks something."""

import contextlib
import ctypes
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import SUPPORTED_NODES, keystr, tree_flatten_with_path
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map

from fastsb._types import AnyModule, JsonObject, Options, Pytree, Untyped

Function = TypeVar("Function", bound=Callable[..., Pytree])
Module = TypeVar("Module", bound=nn.Module)

NormBase = nn.modules.batchnorm._NormBase  # This is the base class of batch and instance norms.
DropoutBase = nn.modules.dropout._DropoutNd
foreach_copy, foreach_mul = torch._foreach_copy_, torch._foreach_mul
cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
onednn_linear = getattr(torch.ops.mkldnn, "_linear_pointwise", None)


def _lacks_keys(value: object) -> bool:
    """Return True for a mapping that is registered as a pytree without its keys.

    Many releases of Hugging Face's transformers register their models' outputs in that way.
    """
    node = SUPPORTED_NODES.get(type(value))
    return node is not None and node.flatten_with_keys_fn is None and isinstance(value, Mapping)


def named_leaves(name: str, tree: Pytree) -> list[tuple[str, Pytree]]:
    """Return each leaf with its path as Python writes it, such as x['mask']."""
    pairs = tree_flatten_with_path(tree, is_leaf=_lacks_keys)[0]
    leaves: list[tuple[str, Pytree]] = []
    for path, leaf in pairs:
        place = name + keystr(path)
        leaves += named_leaves(place, dict(leaf)) if _lacks_keys(leaf) else [(place, leaf)]
    return leaves


Operator = torch._ops.OpOverload
DispatchMode = TorchDispatchMode


def operator_argument(
    operator: Operator, args: Sequence[object], kwargs: Mapping[str, object], name: str
) -> object:
    """Return an argument of a call by its name, or None if the operator has no such argument."""
    for position, argument in enumerate(operator._schema.arguments):
        if argument.name == name:
            is_given = position < len(args)
            return args[position] if is_given else kwargs.get(name, argument.default_value)
    return None


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def set_packed_attention(attention: nn.MultiheadAttention, is_packed: bool) -> None:
    """Mark an attention module as having packed projections, or remove that mark.

    torch's transformer layers bypass the `forward` of an attention that is marked as packed.
    """
    attention._qkv_same_embed_dim = is_packed


def padding_of(convolution: nn.Conv2d) -> list[int]:
    """Return a convolution's padding as `F.pad` takes it, also where the padding is given as
    "same".
    """
    return convolution._reversed_padding_repeated_twice


def unsaved_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


def in_func_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def in_make_fx() -> bool:
    """Return whether `make_fx` is recording, which sees only torch's own operations."""
    if torch.compiler.is_compiling():
        return False
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def in_export() -> bool:
    # In torch 2.11, is_exporting() is true whenever anything is being compiled.
    return torch.compiler._is_exporting_flag


def may_be_recomputed() -> bool:
    """Return whether this could be either pass of `torch.utils.checkpoint`, reentrant or not."""
    return (
        not torch.is_grad_enabled()
        or torch._C._current_graph_task_id() != -1
        or torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    )


def assume_constant_result(function: Function) -> Function:
    """Mark a function as `torch.compiler.assume_constant_result` does, without importing the
    compiler, which takes a second.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def direct_apply(function: Untyped) -> Callable[..., Pytree]:
    """Return an autograd Function's `apply`, without the Python wrapper that only torch.func
    needs.
    """
    return super(torch.autograd.Function, function).apply


def stop_allocating_from(pool: tuple[int, int]) -> None:
    """Tell the current GPU's allocator that a failed capture into this pool has ended.

    Older releases of torch do not, and then never free their cache. Newer ones raise here.
    """
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)


def version(tensor: Tensor) -> int:
    """Return the number of times that the tensor has been changed in place."""
    return tensor._version


def children(module: nn.Module) -> dict[str, nn.Module]:
    """Return the children by name.

    Unlike `named_children`, it lists a shared module under each name.
    """
    return {name: child for name, child in module._modules.items() if child is not None}


def with_parameters(module: Module, convert: Callable[[Tensor], Tensor]) -> Module:
    """Return a shallow copy of the module and its children, with each parameter converted."""
    result = object.__new__(type(module))
    vars(result).update(
        vars(module),
        _parameters={n: None if p is None else convert(p) for n, p in module._parameters.items()},
        _modules={n: with_parameters(child, convert) for n, child in children(module).items()},
    )
    return result


def is_compile_wrapper(module: nn.Module) -> bool:
    """Return whether the module came from `torch.compile`. Its only child is then the original."""
    return "_orig_mod" in module._modules


def without_compile_wrappers(name: str) -> str:
    """Return the name that a tensor or a module has if no part of the model is compiled."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def eager_attributes(module: nn.Module) -> dict[str, object]:
    """Return the instance attributes that make a compiled module run eagerly.

    An eager module needs none.
    """
    replacements: dict[str, object] = (
        {"_compiled_call_impl": None} if module._compiled_call_impl else {}
    )
    return replacements | ({"forward": module._orig_mod} if is_compile_wrapper(module) else {})


class ForwardHook(NamedTuple):
    function: Callable[..., Untyped]
    is_pre_hook: bool
    with_kwargs: bool


def forward_hooks(module: nn.Module) -> Iterator[ForwardHook]:
    with_kwargs = module._forward_hooks_with_kwargs | module._forward_pre_hooks_with_kwargs
    for key, function in (module._forward_pre_hooks | module._forward_hooks).items():
        yield ForwardHook(function, key in module._forward_pre_hooks, key in with_kwargs)


def remove_forward_hooks(module: nn.Module, kinds: tuple[type, ...]) -> None:
    """Remove the hooks of these classes. Their handles would not work on a copy of the module."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if isinstance(hook, kinds)]:
            del hooks[key]
            module._forward_pre_hooks_with_kwargs.pop(key, None)


def keep_forward_hooks(module: nn.Module, kept: list[Callable[..., Pytree]]) -> None:
    """Remove the module's other forward hooks."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if hook not in kept]:
            del hooks[key]
            module._forward_pre_hooks_with_kwargs.pop(key, None)
            module._forward_hooks_with_kwargs.pop(key, None)


def hookless_state(module: nn.Module) -> dict[str, object]:
    """Return the instance attributes of an eager copy of the module that has no forward hooks."""
    return (
        vars(module) | eager_attributes(module) | {"_forward_pre_hooks": {}, "_forward_hooks": {}}
    )


def bypass_hooks(module: nn.Module) -> None:
    """Make calls of the module go straight to its `forward`, past even the global hooks."""
    vars(module)["_call_impl"] = lambda *args, **kwargs: module.forward(*args, **kwargs)


def traced_sizes(
    program: torch.export.ExportedProgram,
) -> tuple[list[list[Untyped]], list[Untyped]]:
    """Return an exported program's input shapes, and its assumptions about them, as SymPy
    expressions.
    """
    import sympy  # type: ignore[import-untyped]

    names = program.graph_signature.user_inputs
    shapes = [node.meta["val"].shape for node in program.graph.nodes if node.name in names]
    symbolic = [size for shape in shapes for size in shape if isinstance(size, torch.SymInt)]
    sizes = [
        [s.node.expr if isinstance(s, torch.SymInt) else sympy.Integer(s) for s in shape]
        for shape in shapes
    ]
    if not symbolic:
        return sizes, []
    environment = symbolic[0].node.shape_env
    deferred = (check for group in environment.deferred_runtime_asserts.values() for check in group)
    conditions = [environment.replace(check.expr) for check in (*environment.guards, *deferred)]
    for symbol, bounds in environment.var_to_range.items():
        size = environment.replace(symbol)
        conditions += [size >= bounds.lower] if isinstance(bounds.lower, sympy.Integer) else []
        conditions += [size <= bounds.upper] if isinstance(bounds.upper, sympy.Integer) else []
    return sizes, [*dict.fromkeys(conditions)]


def has_hooks(module: nn.Module) -> bool:
    """Return whether the module has a forward or backward hook, or a global hook is registered."""
    return bool(
        has_global_hooks()
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def registries(module: nn.Module) -> tuple[dict[str, AnyModule], ...]:
    """Return the dicts of the module's parameters, buffers and children."""
    return module._parameters, module._buffers, module._modules


def drop_hooks(module: nn.Module) -> None:
    """Give the module empty registries, and leave those that it had as they are."""
    for name in ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"):
        vars(module)[name] = type(vars(module)[name])()


def hook_registries(module: nn.Module) -> tuple[dict[int, Callable[..., object]], ...]:
    forward = module._forward_hooks, module._forward_pre_hooks
    return *forward, module._backward_hooks, module._backward_pre_hooks


def layout_check(tensors: list[Tensor]) -> Callable[..., bool]:
    """Return a quick test of whether some tensors have the types, dtypes, devices, shapes, strides
    and `requires_grad` that these have now. It fails too if autocast or inference mode differs."""
    return torch._C._dynamo.guards.TensorGuards(
        *tensors,
        dynamic_dims_sizes=[[*tensor.shape] for tensor in tensors],  # type: ignore[misc]
        dynamic_dims_strides=[[*tensor.stride()] for tensor in tensors],  # type: ignore[misc]
    ).check


def calls_are_observed(tensor: Tensor) -> bool:
    """Return True if a mode or a global hook would see the modules and operations of a call."""
    return bool(
        torch._C._has_torch_function_unary(tensor)
        or torch._C._len_torch_dispatch_stack()
        or nn.modules.module._has_any_global_hook()
    )


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def readable_values(tensor: Tensor) -> Tensor | None:
    """Return the plain tensor, which has further axes under vmap, or None if its values cannot be
    read.
    """
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return None
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    tensor = torch.func.debug_unwrap(tensor)
    return None if tensor.is_meta or is_fake(tensor) else tensor


def known_to_hold(condition: Tensor) -> bool:
    """Return True if the condition holds everywhere.

    Under tracing, where it cannot be read, return False.
    """
    values = readable_values(condition)
    return values is not None and bool(values.all())


@functools.cache
def mkl_thread_setter() -> Callable[[int], int] | None:
    """Return the function that sets MKL's threads for the calling thread, if torch has MKL.

    The function returns the earlier setting. threadpoolctl cannot find this MKL, because torch's
    wheels link it statically.
    """
    return getattr(ctypes.CDLL(torch._C.__file__), "MKL_Set_Num_Threads_Local", None)


def state_metadata(state: Options, prefix: str) -> JsonObject:
    """Return the metadata that a state_dict holds for a module, which gets it back as it loads."""
    return getattr(state, "_metadata", {}).get(prefix.removesuffix("."), {})


def has_global_hooks() -> bool:
    return bool(nn.modules.module._has_any_global_hook())


def own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Return the module's parameters and buffers, without those of its children."""
    return [(n, t) for n, t in (module._parameters | module._buffers).items() if t is not None]


def module_call_methods(kind: type[nn.Module]) -> tuple[object, ...]:
    """Return the methods that stand between a call of a module and its `forward`."""
    return kind.__call__, kind._call_impl


def is_called_plainly(kind: type[nn.Module]) -> bool:
    return module_call_methods(kind) == module_call_methods(nn.Module)


def operations_are_intercepted() -> bool:
    """Return True under any mode but a default device, and under transforms and tracers."""
    modes = torch.overrides._get_current_function_mode_stack()
    return (
        any(type(mode).__module__ != "torch.utils._device" for mode in modes)
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        or in_func_transform()
        or in_forward_ad()
        or torch.jit.is_tracing()
        or torch.compiler.is_compiling()
    )


@functools.cache
def _native_functions() -> dict[int, object]:
    spaces = torch._C._VariableFunctions, torch._C._nn, torch._C._linalg, torch._C._special  # type: ignore[attr-defined]
    functions = [getattr(s, name) for s in spaces for name in dir(s) if not name.startswith("_")]
    return {id(function): function for function in functions}


def is_tensor_function(value: object) -> bool:
    """Return True for an operation on tensors from `torch` or `torch.nn.functional`."""
    if not inspect.isfunction(value):
        return id(value) in _native_functions()
    homes = "torch.nn.functional", "torch.functional", "torch._jit_internal"
    is_operation = value.__module__ in homes[:2] and not value.__name__.startswith("handle_")
    return is_operation and value.__globals__.get("__name__") in homes


@functools.cache
def operation_names(namespace: object) -> frozenset[str]:
    """Return the names of the operations in `torch`, `torch.nn.functional` or `Tensor`."""
    if namespace is Tensor:
        return frozenset(dir(torch._C.TensorBase)) - frozenset(dir(object))
    names = {*dir(torch._C._VariableFunctions), *dir(torch._C._nn)}
    names |= {"logsigmoid", "softsign", "tanhshrink"}
    return frozenset(name for name in names if not name.startswith("_"))


# The state of a CPU generator starts with these fields. It has `left` - 1 unused words, the first
# of which is `next`.
_TWISTER = np.dtype(
    [("seed", "u8"), ("left", "i4"), ("seeded", "i4"), ("next", "u8"), ("words", "u8", 624)]
)


def twister_state(generator: torch.Generator) -> tuple[np.ndarray, int]:
    """Return the 624 words of a CPU generator's Mersenne Twister, and how many it has used."""
    fields = np.frombuffer(generator.get_state().numpy(), _TWISTER, count=1)[0]
    return fields["words"].astype(np.uint32), min(max(625 - int(fields["left"]), 0), 624)


def set_twister_state(generator: torch.Generator, words: np.ndarray, used: int) -> None:
    state = generator.get_state()
    fields = np.frombuffer(state.numpy(), _TWISTER, count=1)
    fields["words"], fields["left"], fields["next"] = words, 625 - used, used
    generator.set_state(state)
