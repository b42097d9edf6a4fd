"""A stand-in for any value, which does nothing and notices an attempt to change a live tensor."""

from collections.abc import Callable, Iterator

from torch import Tensor, fx

from fastsb import _compat

# Functions with these origins only show or store what they are given, and return nothing.
_OUTPUT_FUNCTIONS = (
    *("builtins.print", "logging.", "_warnings.warn", "fastsb.io.", "numpy.save"),
    *("torch.serialization.save", "torch.utils.tensorboard."),
)
# These libraries change an argument only by a function or an option that is named for that.
_ARRAY_LIBRARIES = "torch", "numpy"
_WRITING_OPTIONS = "out", "inplace"
_WRITING_FUNCTIONS = {
    *("copyto", "fill", "fill_diagonal", "place", "put", "putmask", "shuffle"),
    *("append", "clear", "extend", "insert", "pop", "setdefault", "update"),
}
# A collection or a queue only keeps what these methods are given.
_STORING_METHODS = {"append", "appendleft", "extend", "put", "put_nowait"}
# The result of any other function or attribute may share memory with its source.
_NEW_VALUES = {
    *("abs", "amax", "amin", "clone", "count_nonzero", "item", "max", "mean", "min", "norm"),
    *("numel", "pow", "shape", "size", "square", "std", "sum", "tolist", "var"),
}
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor".split()  # noqa: SIM905
_OTHER_OPERATORS = "lt le gt ge eq ne neg abs invert round".split()  # noqa: SIM905
# An unknown sequence yields this many items, which is enough for the shape of a batch of images.
_MAX_ITEMS = 4


class MayChangeTensorError(BaseException):
    """Signals that the code may change a tensor.

    It does not derive from Exception, so a `try` in the user's code cannot hide it.
    """

    def __init__(self) -> None:
        super().__init__("it runs code that may change a tensor in place")


def _any_is_live(values: object) -> bool:
    return any(
        leaf._is_live if isinstance(leaf, Unknown) else isinstance(leaf, Tensor | fx.Proxy)
        for leaf in _compat.tree_leaves(values)
    )


def is_probably_none(value: object) -> bool:
    """Return True for None, and for what stands for the result of `print` or the like."""
    if not isinstance(value, Unknown):
        return value is None
    name = value._origin.rpartition(".")[2]
    return value._origin.startswith(_OUTPUT_FUNCTIONS) or name in _STORING_METHODS


class Unknown:
    """A stand-in for an object outside the model. Any operation on it gives another `Unknown`.

    Args:
        choose: Gives the outcome of a condition on it.
        origin: The module and the name of the object that it stands for, or was derived from.
        is_live: Whether it may share memory with a tensor that the model computes with.
    """

    _choose: Callable[[], bool]
    _origin: str
    _is_live: bool

    def __init__(self, choose: Callable[[], bool], origin: str = "", is_live: bool = False) -> None:
        vars(self).update(_choose=choose, _origin=origin, _is_live=is_live)

    def __getattr__(self, name: str) -> "Unknown":
        if name.startswith("__"):
            raise AttributeError(name)
        is_live = self._is_live and name not in _NEW_VALUES
        return Unknown(self._choose, f"{self._origin}.{name}", is_live)

    def __getitem__(self, _: object) -> "Unknown":
        return Unknown(self._choose, self._origin, self._is_live)

    def __call__(self, *args: object, **kwargs: object) -> "Unknown":
        name = self._origin.rpartition(".")[2]
        writes = name in _WRITING_FUNCTIONS or (name.endswith("_") and name != "requires_grad_")
        is_live = self._is_live or _any_is_live((args, kwargs))
        if self._origin.startswith(_OUTPUT_FUNCTIONS):
            return Unknown(self._choose, self._origin)
        if self._origin.startswith(_ARRAY_LIBRARIES):
            writes |= any(kwargs.get(key) not in (None, False) for key in _WRITING_OPTIONS)
            if writes and (self._is_live or _any_is_live((args[:1], kwargs.get("out")))):
                raise MayChangeTensorError
        elif name.endswith("_") or (is_live and name not in _STORING_METHODS):
            raise MayChangeTensorError
        return Unknown(self._choose, self._origin, is_live and name not in _NEW_VALUES)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        _types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> "Unknown":
        leaves = _compat.tree_leaves((args, kwargs))
        choose = next(leaf for leaf in leaves if isinstance(leaf, Unknown))._choose
        return Unknown(choose, f"torch.{function.__name__}")(*args, **kwargs or {})

    def _new_value(self, *_: object) -> "Unknown":
        return Unknown(self._choose, "torch")

    def _write(self, *_: object) -> "Unknown":
        if self._is_live:
            raise MayChangeTensorError
        return self

    __setitem__ = __delitem__ = _write

    def __setattr__(self, name: str, value: object) -> None:
        self._write()

    def __bool__(self) -> bool:
        return self._choose()

    def __contains__(self, _: object) -> bool:
        return self._choose()

    def __iter__(self) -> Iterator["Unknown"]:
        for index in range(_MAX_ITEMS):
            if not self._choose():
                return
            yield self[index]

    def __float__(self) -> float:
        return float(self._choose())

    def __index__(self) -> int:
        return int(self._choose())

    def __format__(self, _: str) -> str:
        return "unknown"

    def __enter__(self) -> "Unknown":
        return self

    def __exit__(self, *_: object) -> None:
        return None

    __hash__ = object.__hash__


for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_OTHER_OPERATORS):
    setattr(Unknown, f"__{_name}__", Unknown._new_value)
for _name in _ARITHMETIC:
    setattr(Unknown, f"__i{_name}__", Unknown._write)
