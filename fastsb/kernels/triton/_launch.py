"""Kernels with a fixed signature, and the checked way to launch them.

Triton's JIT compiles a kernel anew for many values of its arguments. Here the annotations are the
whole signature, so `KERNELS` lists every binary that can ever run and tests can compile them all.
"""

import functools
import inspect
import itertools
from collections.abc import Callable

import numpy as np
import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

from fastsb._types import Options, Untyped
from fastsb.kernels.triton._arrays import REMEDY
from fastsb.kernels.triton._types import describe_argument

INTERPRETED: bool = triton.knobs.runtime.interpret
KERNELS: list["Kernel"] = []


def _interpreted_range(*bounds: Untyped) -> range:
    return range(*(b.handle.data.item() if isinstance(b, tl.tensor) else b for b in bounds))


def _mend_interpreter() -> None:
    """Make the interpreter's comparisons return booleans.

    It gives them the dtype of their operands, which Triton 3.9 refuses as a mask.
    """
    from triton.runtime.interpreter import TensorHandle, interpreter_builder

    splat = interpreter_builder.create_splat
    interpreter_builder.create_splat = lambda kind, value: splat(
        kind, TensorHandle(value.data, tl.int1) if value.data.dtype == bool else value
    )


if INTERPRETED:
    _mend_interpreter()

# Triton 3.6's interpreter cannot take range() of a run-time value under NumPy 2.4.
loop: Untyped = _interpreted_range if INTERPRETED else tl.range


def _name(function: Untyped) -> str:
    return f"fastsb_{function.__module__.rpartition('._')[2]}_{function.__name__.strip('_')}"


def _jit(function: Untyped) -> Untyped:
    return triton.jit(function, repr=lambda _: _name(function))  # Profiles show this name.


class Kernel:
    """One variant of a Triton function: kernel(programs, ...) runs it on a flat grid.

    Arguments go by position or by name. `shared` holds those of several kernels by name, and this
    one takes from it what it needs and was not given.
    """

    def __init__(
        self,
        function: Untyped,
        variant: str = "",
        warps: int = 4,
        stages: int = 1,
        operands: torch.dtype = torch.float32,
        **constants: Untyped,
    ) -> None:
        self.name = f"{_name(function.fn)} {variant}".strip()
        self.function, self.constants = function, constants
        self._options = {"num_warps": warps, "num_stages": stages}
        self._options |= {"sanitize_overflow": False, "enable_fp_fusion": True}
        self._arguments: list[Untyped] = []
        self._signature: Options = {}
        for name, parameter in inspect.signature(function.fn, eval_str=True).parameters.items():
            kind = parameter.annotation
            if kind is tl.constexpr:
                self._signature[name] = "constexpr"
            elif isinstance(kind, tuple):
                self._arguments.append(
                    described := [describe_argument(name, k, operands) for k in kind]
                )
                self._signature[name] = tuple(argument.type for argument in described)
            else:
                self._arguments.append(describe_argument(name, kind, operands))
                self._signature[name] = self._arguments[-1].type
        self._trailing = [constants[name] for name in list(self._signature)[len(self._arguments) :]]
        self._names = list(self._signature)[: len(self._arguments)]
        self._binaries: dict[int, Untyped] = {}
        KERNELS.append(self)

    def compile(self, target: Untyped = None) -> Untyped:
        """Compile the kernel for the current device, or for a `GPUTarget` that need not be
        present.
        """
        aligned = [i for i, a in enumerate(self._arguments) if getattr(a, "unit", 1) == 16]
        hints = {(i,): [["tt.divisibility", 16]] for i in aligned}
        source = ASTSource(self.function, self._signature, self.constants, hints)
        return triton.compile(source, target=target, options=self._options)

    def _lower(
        self, values: Untyped, arguments: list[Untyped], device: torch.device
    ) -> list[Untyped]:
        """Check that the tensors are what the kernel was built for, and return the arguments with
        their addresses in their place.
        """
        lowered = []
        for value, argument in zip(values, arguments, strict=True):
            if type(argument) is list:
                value = tuple(self._lower(value, argument, device))
            elif argument.dtype is not None:
                tensor, value = value, value.data_ptr()
                if not (
                    tensor.dtype is argument.dtype
                    and tensor.device == device
                    and tensor.is_contiguous()
                    and (value or not tensor.numel())
                    and value % argument.unit == 0
                ):
                    raise RuntimeError(
                        f"{self.name} expected contiguous {argument.dtype} on {device} for "
                        f"{argument.name}, got shape {tuple(tensor.shape)}, {tensor.dtype} on "
                        f"{tensor.device}; {REMEDY}"
                    )
            elif argument.type == "i32" and not 0 <= value < 2**31:
                raise ValueError(
                    f"{argument.name} must be below 2**31, got {value}; split the call"
                )
            lowered.append(value)
        return lowered

    def bind(
        self, *given: Untyped, shared: Options | None = None, **named: Untyped
    ) -> Callable[..., None]:
        """Check the leading arguments once, and return launch(programs, *others)."""
        known = shared | named if shared else named
        names = [*itertools.takewhile(known.__contains__, self._names[len(given) :])]
        if unused := named.keys() - names:
            raise TypeError(f"{self.name} has no place for {sorted(unused)} after {names}")
        leading = (*given, *[known[name] for name in names])
        device = leading[0].device
        lowered = self._lower(leading, self._arguments[: len(leading)], device)

        def launch(programs: int, *others: Untyped) -> None:
            rest = self._lower(others, self._arguments[len(leading) :], device)
            if programs >= 2**31:
                raise ValueError(f"a launch has below 2**31 tiles, got {programs}; split the call")
            if programs:
                self._run(programs, device, (*leading, *others) if INTERPRETED else lowered + rest)

        return launch

    def __call__(self, programs: int, *given: Untyped, **named: Untyped) -> None:
        self.bind(*given, **named)(programs)

    def _run(self, programs: int, device: torch.device, arguments: Untyped) -> None:
        if INTERPRETED:
            with np.errstate(all="ignore"):
                numbers = [int(v) if isinstance(v, bool) else v for v in arguments]
                self.function[(programs,)](*numbers, **self.constants)
        elif device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                self._run(programs, device, arguments)
        else:
            if device.index not in self._binaries:
                self._binaries[device.index] = self.compile()
            stream = triton.runtime.driver.active.get_current_stream(device.index)
            self._binaries[device.index][programs, 1, 1](*arguments, *self._trailing, stream=stream)


# These are settings for `variants`.
PASSES = {"forward": {"BACKWARD": False}, "backward": {"BACKWARD": True}}


def kernel(**settings: Untyped) -> Callable[[Untyped], Kernel]:
    """Return a decorator for a function that has one variant."""
    return lambda function: Kernel(_jit(function), **settings)


def variants(settings: dict[Untyped, Options]) -> Callable[[Untyped], dict[Untyped, Kernel]]:
    """Return a decorator for a function that has several variants.

    Its result has the keys of `settings`.
    """

    def decorate(function: Untyped) -> dict[Untyped, Kernel]:
        build = functools.partial(Kernel, _jit(function))
        return {key: build(str(key), **variant) for key, variant in settings.items()}

    return decorate
