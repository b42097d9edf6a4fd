"""Follows a block's input through the operations of one call, to see if it is added to the output.

The answer comes from the structure of the computation, and never from its values. It is therefore
the same for a branch that starts at zero, for frozen weights, and with or without gradients.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from fastsb import _compat


class _Path(Enum):
    """How a tensor depends on the block's input."""

    # The tensor does not depend on the input, or only through a statistic such as the mean.
    CONSTANT = auto()
    INPUT = auto()  # The tensor is the input, perhaps reshaped, cast or copied.
    MAPPED = auto()  # The tensor is the input after an activation, a norm or a scaling.
    # Every path from the input passes through a layer that mixes the input's values.
    BRANCH = auto()
    SUM = auto()  # The tensor is the input plus something else, perhaps mapped afterwards.
    UNCLEAR = auto()


# The operations are named as torch names them, without underscores at either end. Views need no
# entry, because paths are kept for each storage. Any other operation gives an unclear path, unless
# it reads only branches and constants.
_COPIES = """alpha_dropout bfloat16 clone contiguous cpu cuda double dropout dropout1d dropout2d
    dropout3d flatten float half reshape reshape_as to type type_as"""
_MAPS = """abs batch_norm celu clamp clamp_max clamp_min clip cos elu exp gelu group_norm
    hardsigmoid hardswish hardtanh instance_norm layer_norm leaky_relu local_response_norm
    log_softmax masked_fill mish nan_to_num neg normalize pow prelu relu relu6 rms_norm rrelu selu
    sigmoid silu sin softmax softplus softsign square tanh"""
_MIXERS = """bilinear bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    einsum grouped_mm gru gru_cell linear lstm lstm_cell matmul mm multi_head_attention_forward
    rmatmul rnn_relu rnn_tanh scaled_dot_product_attention tensordot"""
_CONSTANTS = """empty_like full_like linalg_vector_norm mean new_empty new_full new_ones new_zeros
    norm ones_like rand_like randn_like std sum var var_mean zeros_like"""
_OPERATION_KINDS = {
    name: kind
    for kind, names in {
        "copy": _COPIES,
        "map": _MAPS,
        "mix": _MIXERS,
        "constant": _CONSTANTS,
        "add": "add",
        "add a product": "addbmm addmm baddbmm",
        "subtract": "sub subtract",
        "multiply": "div divide mul multiply true_divide",
    }.items()
    for name in names.split()
}
_INDIRECT = {_Path.CONSTANT, _Path.BRANCH}


def _mapped(path: _Path) -> _Path:
    return _Path.MAPPED if path is _Path.INPUT else path


def _of_unknown_operation(paths: Sequence[_Path]) -> _Path:
    if not _INDIRECT.issuperset(paths):
        return _Path.UNCLEAR
    return _Path.BRANCH if _Path.BRANCH in paths else _Path.CONSTANT


def _of_sum(first: _Path, second: _Path) -> _Path:
    terms = {first, second}
    if terms in ({_Path.INPUT}, {_Path.MAPPED}, {_Path.MAPPED, _Path.CONSTANT}):
        return _Path.MAPPED
    # A scaled input beside a sum may cancel the input that the sum holds.
    if _Path.INPUT in terms or (_Path.SUM in terms and _Path.MAPPED not in terms):
        return _Path.SUM
    return _of_unknown_operation([first, second])


def _of_product(first: _Path, second: _Path) -> _Path:
    """Return the path of a product.

    A gate that a branch computes makes the path unclear, as in a highway layer.
    """
    factors = {_mapped(first), _mapped(second)} - {_Path.CONSTANT}
    return factors.pop() if len(factors) == 1 else _of_unknown_operation([first, second])


def _storage(tensor: object) -> UntypedStorage | None:
    if not isinstance(tensor, Tensor) or is_lazy(tensor) or tensor.layout is not torch.strided:
        return None
    return torch.func.debug_unwrap(tensor).untyped_storage()


class IdentityPathTracker(TorchFunctionMode):
    """While it is active, it notes how each new tensor depends on `x`. It changes no result.

    Examples:
        >>> x = torch.randn(2, 4)
        >>> with IdentityPathTracker(x) as tracker:
        ...     y = (x + torch.nn.Linear(4, 4)(x)).relu()
        >>> tracker.is_added_to(y)
        True
    """

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self._input_size = x.numel()
        self._paths: WeakKeyDictionary[UntypedStorage, _Path] = WeakKeyDictionary()
        self._note(x, _Path.INPUT)

    def is_added_to(self, output: Tensor) -> bool | None:
        """Return whether an identity path takes `x` to the output, or None if that is unclear.

        An output that seems constant came from code that cannot be followed, such as TorchScript.
        """
        answers = {_Path.INPUT: True, _Path.SUM: True, _Path.MAPPED: False, _Path.BRANCH: False}
        return answers.get(self._path(output))

    def _path(self, value: object) -> _Path:
        if not isinstance(value, Tensor) or (storage := _storage(value)) is None:
            return _Path.CONSTANT
        path = self._paths.get(storage, _Path.CONSTANT)
        is_whole = value.numel() == self._input_size
        return path if is_whole or path in _INDIRECT else _Path.UNCLEAR

    def _note(self, tensor: object, path: _Path) -> None:
        if (storage := _storage(tensor)) is not None:
            self._paths[storage] = path

    def _path_of_result(self, name: str, paths: list[_Path], *, is_weighted: bool) -> _Path:
        first, second, *_ = *paths, _Path.CONSTANT, _Path.CONSTANT
        match _OPERATION_KINDS.get(name):
            case "copy":
                return first
            case "map":
                return _mapped(first)
            case "mix":
                return _Path.BRANCH
            case "constant":
                return _Path.CONSTANT
            case "add" if not is_weighted:
                return _of_sum(first, second)
            case "add" | "subtract" if second in _INDIRECT:
                return _of_sum(first, second)
            case "add a product":
                return _of_sum(first, _Path.BRANCH)
            case "multiply":
                return _of_product(first, second)
        return _of_unknown_operation(paths)

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        operands = _compat.tree_leaves([args, {k: v for k, v in kwargs.items() if k != "out"}])
        paths = [self._path(operand) for operand in operands]
        path = self._path_of_result(name.strip("_"), paths, is_weighted="alpha" in kwargs)
        writes_in_place = (
            (name.endswith("_") and not name.endswith("__") and name != "requires_grad_")
            or name == "__setitem__"
            or kwargs.get("inplace")
            or "out" in kwargs
        )
        for tensor in _compat.tree_leaves(args[0] if name == "__setitem__" else result):
            is_view = any(_storage(tensor) is _storage(operand) for operand in operands)
            if writes_in_place or not is_view:
                self._note(tensor, path)
        return result
