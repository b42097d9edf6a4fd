"""Small calls of each operation, on which a backend is compared with the float64 reference.

Together they launch every kernel that the operation can, at the precision in force.
"""

from typing import Any

import torch
from torch import Tensor

from fastsb.kernels import _types, reference
from fastsb.kernels._stack_variants import HALVES

# Wide enough for TF32 and for a draw that rounds the other way; a broken kernel is far outside.
_TOLERANCE = 2e-2


# The shapes of h. Up to 128 and up to 256 rows have a kernel each; beyond, sums come in parts.
_STATES: dict[str, list[tuple[int, ...]]] = {
    "small_stack": [(50, 37), (200, 37)],
    "tiled_stack": [(300, 37)],
    "conv_stack": [(3, 37, 10, 9)],
}
OPERATIONS = (
    *_STATES,
    *(f"{kind} in {half}" for kind in ("tiled_stack", "conv_stack") for half in HALVES[1:]),
    *("concrete", "gumbel", "structure", "beta_kl", "gaussian_nll", "mask_residual"),
    *("gated_weights", "gated_kl", "kumaraswamy", "layer_kl", "compete", "winners", "update"),
)


def _examples(operation: str) -> list[tuple[list[Tensor], Any]]:
    generator = torch.Generator().manual_seed(0)

    def normal(*shapes: tuple[int, ...]) -> list[Tensor]:
        return [torch.randn(s, generator=generator, dtype=torch.float64) for s in shapes]

    def stack(h: tuple[int, ...], fixed_stats: bool) -> tuple[list[Tensor], Any]:
        kernel = (3, 3) * (len(h) == 4)
        h_, masks, weight, *units = normal(h, (3, 3, 37), (3, 37, 37, *kernel), *[(3, 37)] * 3)
        options = _types.StackOptions(
            True, fixed_stats, cutoff=0.5, slope=0.9, half=HALVES.index(half)
        )
        return [h_, masks, weight / 6, *units], options

    seed, warm = torch.tensor(2**62 + 12345), torch.tensor(0.7, dtype=torch.float64)
    kind, _, half = operation.partition(" in ")
    if kind in _STATES:
        return [*(stack(h, False) for h in _STATES[kind]), stack(_STATES[kind][0], True)]
    if operation == "gumbel":
        options = _types.RelaxedOptions(3, 0.7, False)
        return [([logits, seed], options) for logits in normal((7, 9), (3, 70))]
    gated, sticks = normal((6, 9), (6, 9), (3, 9)), normal((20,), (20,))
    examples: dict[str, tuple[list[Tensor], Any]] = {
        "concrete": ([*normal((7, 9)), seed], _types.RelaxedOptions(3, 0.7, False)),
        "structure": ([*sticks, seed], _types.StructureOptions(True, 19, 3, 0.7, False)),
        "beta_kl": (sticks, _types.KLOptions(True, 1.1, 2.0, 0.5)),
        "gaussian_nll": (normal((3, 7, 2), (), (7, 2)), _types.NoOptions()),
        "mask_residual": (normal((7, 9), (9,), (7, 9)), _types.MaskOptions(1, 0.5)),
        "gated_weights": ([*gated, warm, seed], _types.GateOptions(False)),
        "gated_kl": ([*gated, *normal((2, 3))], _types.GatedKLOptions(True)),
        "kumaraswamy": ([*sticks, seed], _types.KumaraswamyOptions(1.5)),
        "compete": (
            [*normal((7, 3, 5)), warm, warm / 2, seed],
            _types.CompeteOptions(True, rows=7),
        ),
        "layer_kl": ([*gated, *normal((3,), (3,)), seed], _types.LayerKLOptions(True, 1.5, 0.5)),
        "winners": (normal((7, 3, 5)), _types.NoOptions()),
    }
    return [examples[operation]]


def _results(value: Any) -> list[Tensor]:
    return list(value) if isinstance(value, tuple) else [value]


def _compare_operation(
    kernels: Any, operation: str, device: torch.device, inputs: list[Tensor], options: Any
) -> tuple[list, list]:
    def placed(tensors: list[Tensor]) -> list[Tensor]:
        return [
            t.detach().to(device, torch.float32 if t.is_floating_point() else None) for t in tensors
        ]

    ours = placed(inputs)
    leaves = [t.requires_grad_() for t in inputs if t.is_floating_point()]
    stack = isinstance(options, _types.StackOptions)
    zeros = torch.zeros(3, 37, dtype=torch.float64)
    stats = [zeros, zeros + 1, zeros.long() + 1] if stack else []
    our_stats = [t.clone() for t in placed(stats)]
    arguments = (inputs, tuple(stats)) if stack else inputs
    expected = _results(getattr(reference, "stack" if stack else operation)(*arguments, options))
    outputs = [t for t in expected if t.requires_grad]
    upstream = [torch.arange(t.numel()).view(t.shape).to(t.dtype).cos() + 0.1 for t in outputs]
    count = len(expected)
    expected += torch.autograd.grad(outputs, leaves, upstream, allow_unused=True)
    if stack:
        out, tape = kernels.stack_with_tape(ours, tuple(our_stats), options)
        grads = kernels.stack_backward(*placed(upstream), tape, ours, [True] * 6, options)
        got = [out, *grads, *our_stats]
        expected += stats
        if not options.fixed_stats:
            # Batch statistics cancel nearly all of the bias's gradient, and leave rounding noise.
            del got[4], expected[4]
        return got, expected
    got = _results(getattr(kernels, operation)(*ours, options))
    backward = getattr(kernels, f"{operation}_backward")
    return [
        *got[:count],
        *backward(*placed(upstream), *ours, *got[len(outputs) :], options),
    ], expected


def _compare_update(kernels: Any, device: torch.device) -> tuple[list, list]:
    """One step of AdamW on three layers, of which the gradient reaches two."""
    start = torch.arange(3 * 1500, dtype=torch.float32).view(3, -1)
    grad, rule = (
        start.sin() * torch.tensor([[1], [1], [0]]),
        _types.UpdateRule(True, 0.9, 0.999, 1e-8),
    )
    expected = [start.cos(), torch.zeros(3, dtype=torch.int64), 0 * start, 0 * start]
    got = [t.to(device, copy=True) for t in expected]
    for backend, (param, steps, *moments) in ((reference, expected), (kernels, got)):
        param.grad = grad.to(param.device)
        state = _types.ParamState(
            param, steps, tuple(moments), lr_multiplier=1.0, weight_decay=0.1, shows_depth=True
        )
        backend.Update([[state]], rule)(0.5, param.new_zeros(()))
    return got, expected


def mismatch(kernels: Any, operation: str, device: torch.device) -> str:
    """How the operation's results or gradients differ from the reference's; empty if they agree."""
    if operation == "update":
        pairs = [_compare_update(kernels, device)]
    else:
        pairs = [_compare_operation(kernels, operation, device, *e) for e in _examples(operation)]
    for got, expected in pairs:
        for i, (ours, exact) in enumerate(zip(got, expected, strict=False)):
            exact = exact.detach().double()
            error, size = float((ours.cpu() - exact).norm()), float(exact.norm())
            if not error <= _TOLERANCE * size:
                return f"its result {i}, of norm {size:.3g}, is off by {error:.3g}"
    return ""
