"""Times the stack, forward and backward, with other tiles for one of its kernels at a time."""

import dataclasses
import importlib
import itertools
import operator
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, NamedTuple
from unittest import mock

import torch
from torch import Tensor

import fastsb
import fastsb.functional as SF
from bench import workloads
from bench.gpu.contenders import MODES
from bench.gpu.jobs._common import repeated
from bench.gpu.settings import Settings
from bench.gpu.supervisor import Channel, Task
from bench.gpu.timing import Contender, check_close, time_contender

if TYPE_CHECKING:
    from fastsb.kernels.triton._launch import Kernel

Tile = dict[str, int]
PRESENT = "present"
_TOLERANCES = {"ieee": 1e-4, "tf32": 1e-2, "bf16": 5e-2}


class Workload(NamedTuple):
    """The shape of the state is (rows, width) or (images, channels, H, W)."""

    name: str
    shape: tuple[int, ...]
    rehearsal_shape: tuple[int, ...]
    precision: str


class Sweep(NamedTuple):
    """`kernel` is "module.name" within the stack's package, and stands for all its variants."""

    workload: Workload
    kernel: str
    candidates: Sequence[Tile]

    @property
    def name(self) -> str:
        return f"{self.workload.name} / {self.kernel}"


def _grid(**choices: Sequence[int]) -> list[Tile]:
    return [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]


# The weight gradient's DEEP and the activations' ROWS must divide `_tiled._GRAIN`, which is 64.
_PRODUCT_TILES = [
    dict(zip(("TALL", "WIDE", "DEEP", "warps", "stages"), values, strict=True))
    for values in (
        (64, 64, 32, 4, 3),
        (128, 64, 32, 4, 3),
        (128, 64, 32, 8, 3),
        (64, 64, 64, 4, 3),
        (128, 64, 64, 8, 3),
        (128, 32, 32, 4, 3),
        (64, 64, 16, 2, 4),
        (128, 64, 16, 4, 5),
        (64, 64, 32, 4, 5),
        (64, 32, 32, 4, 4),
        (32, 64, 32, 4, 4),
        (256, 64, 32, 8, 3),
        (128, 128, 32, 8, 3),
    )
]
_CONV = Workload("convolutions in TF32", (128, 64, 14, 14), (2, 4, 3, 3), "tf32")
_CONV_HALF = _CONV._replace(name="convolutions in bfloat16", precision="bf16")
_SMALL = Workload("128 rows of 100", (128, 100), (16, 8), "ieee")
_WIDE = Workload("1,024 rows of 512", (1024, 512), (257, 4), "ieee")
_ACTIVATION_TILES = _grid(ROWS=(16, 32, 64), warps=(4, 8))
_SMALL_TILES = _grid(UNITS=(4, 8, 16), warps=(2, 4, 8), stages=(2, 4))

SWEEPS = (
    Sweep(_SMALL, "_small._forward", _SMALL_TILES),
    Sweep(_SMALL, "_small._backward", _SMALL_TILES),
    Sweep(_SMALL, "_small._collect", _grid(warps=(1, 2, 4), stages=(3, 7))),
    *(
        Sweep(workload, f"_products.{name}", _PRODUCT_TILES)
        for workload in (_CONV, _CONV_HALF, _WIDE)
        for name in ("product", "input_gradient", "weight_gradient")
    ),
    Sweep(_CONV, "_activation.update", _ACTIVATION_TILES),
    Sweep(_CONV, "_activation.backward", _ACTIVATION_TILES),
)


def describe(tile: Tile) -> str:
    return ", ".join(f"{name} {value}" for name, value in tile.items()) or PRESENT


def _variants(sweep: Sweep) -> list["Kernel"]:
    module, name = sweep.kernel.split(".")
    variants = getattr(importlib.import_module(f"fastsb.kernels.triton._stack.{module}"), name)
    return list(variants.values())


def _place(kernel: "Kernel", setting: str) -> tuple[Tile, str]:
    """Return the dictionary in which the kernel keeps that setting, and its key there."""
    if setting in ("warps", "stages"):
        return kernel._options, f"num_{setting}"
    return kernel.constants, setting


def _launched_tile(sweep: Sweep, step: Callable[[], object]) -> Tile:
    """Take a step, and return the tile of the variant that it launched."""
    with ExitStack() as stack:
        launches = {
            kernel: stack.enter_context(mock.patch.object(kernel, "_run", wraps=kernel._run))
            for kernel in _variants(sweep)
        }
        step()
    if (kernel := next((k for k, launch in launches.items() if launch.called), None)) is None:
        raise RuntimeError(f"the workload does not launch {sweep.kernel}")
    return {setting: operator.getitem(*_place(kernel, setting)) for setting in sweep.candidates[0]}


def _stack(sweep: Sweep, settings: Settings, channel: Channel) -> Contender:
    workload = sweep.workload
    shape = workload.rehearsal_shape if settings.is_rehearsal else workload.shape
    filters, width, samples = (3, 3) * (len(shape) == 4), shape[1], settings.samples
    torch.backends.cudnn.conv.fp32_precision = "tf32" if workload.precision == "tf32" else "ieee"
    if filters:  # A trained `ConvNet` has nearly all units of its first layers on.
        masks = torch.ones(samples, settings.depth, width)
    else:
        masks = workloads.masks(width)[:samples]
    if settings.is_rehearsal:
        masks = masks[:, :1]
    layout = torch.channels_last if filters else torch.contiguous_format
    state = torch.randn(shape).contiguous(memory_format=layout)
    weight, bias, gain, shift = workloads.parameters(masks.shape[1], width, *filters)
    inputs = [t.to(settings.device) for t in (state, masks, weight, bias, gain, shift)]
    upstream = torch.randn(samples, shape[0], *shape[2:], width).movedim(-1, 2).to(settings.device)
    function = SF.masked_residual_conv_stack if filters else SF.masked_residual_stack

    def differentiate(dtype: torch.dtype) -> list[Tensor]:
        leaves = [t.detach().to(dtype).requires_grad_() for t in inputs]
        half = workload.precision == "bf16" and dtype is torch.float32
        # With a slope of 1 the activation has no kink, at which rounding would change a gradient.
        with torch.autocast(settings.device, torch.bfloat16, enabled=half, cache_enabled=False):
            out = function(*leaves, negative_slope=1.0)
        gradients = [*torch.autograd.grad(out, leaves, upstream.to(out.dtype))]
        del gradients[3]  # Batch norm cancels the gradient of the bias, and leaves only rounding.
        return [out.detach(), *gradients]

    with fastsb.backend("reference"):
        expected = differentiate(torch.float64)
    latest: list[Tensor] = []

    def step() -> Tensor:
        latest[:] = differentiate(torch.float32)
        return latest[-1]

    def verify(_: object) -> None:
        names = "output", "state's gradient", "masks' gradient", "weights' gradient"
        names += "gains' gradient", "shifts' gradient"
        for name, got, exact in zip(names, latest, expected, strict=True):
            check_close(f"the {name}", got, exact, _TOLERANCES[workload.precision])

    if not settings.is_rehearsal:
        step()  # The check at first use would count as launches of the workload.
    channel.report(tile=describe(_launched_tile(sweep, step)))
    return repeated(lambda: MODES["graph"].capture(step, settings), verify, settings.steps)


def _try_tile(sweep: Sweep, tile: Tile, settings: Settings, channel: Channel) -> None:
    # This process has compiled nothing yet, so the kernels are built with the new tile.
    for kernel, (setting, value) in itertools.product(_variants(sweep), tile.items()):
        operator.setitem(*_place(kernel, setting), value)
    time_contender(partial(_stack, sweep, settings, channel), settings, channel)


def tasks(settings: Settings) -> list[Task]:
    """The sweeps take turns, from the present tiles on, so that a deadline cuts them all alike.

    A rehearsal tries only the first candidate of each.
    """
    settings = dataclasses.replace(settings, timing_seconds=settings.timing_seconds / 10)
    if settings.is_rehearsal:
        settings = dataclasses.replace(settings, samples=1)
    rounds = itertools.zip_longest(*([{}, *sweep.candidates] for sweep in SWEEPS))
    return [
        Task(
            f"{sweep.name} / {describe(tile)}",
            partial(_try_tile, sweep, tile, settings),
            seconds=90,
            seconds_alone=20,
        )
        for tiles in (itertools.islice(rounds, 1, 2) if settings.is_rehearsal else rounds)
        for sweep, tile in zip(SWEEPS, tiles, strict=True)
        if tile is not None
    ]
