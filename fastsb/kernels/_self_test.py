"""Small calls of each operation, on which a backend is compared with the float64 reference.

Together they launch every kernel that the operation can, at the precision in force.
"""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from fastsb import _compat
from fastsb._types import KernelArguments, Options, Pytree
from fastsb.kernels import arguments, reference
from fastsb.kernels._stack_variants import HALVES

# This allows for TF32 and for a draw that rounds the other way. A broken kernel is far outside it.
_TOLERANCE = 2e-2
_MANY_SAMPLES = 19  # With this many samples, the small stack takes its wider tasks.
_DEEP_STACK_LAYERS = 8  # With this many layers, the tiled stack runs the last two in one launch.


# These are the shapes of h. There is a kernel for up to 128 rows and one for up to 256, and with
# more the sums come in parts.
_STATES: dict[str, list[tuple[int, ...]]] = {
    "small_stack": [(50, 37), (200, 37)],
    "tiled_stack": [(300, 37)],
    "conv_stack": [(3, 37, 10, 9)],
    "layer_norm tiled_stack": [(70, 37)],
    "layer_norm conv_stack": [(2, 37, 5, 7)],
}
OPERATIONS = (
    *_STATES,
    *(f"{kind} in {half}" for kind in _STATES for half in HALVES[1:]),
    *("concrete", "gumbel", "structure", "beta_kl", "gaussian_nll", "mask_residual"),
    *("gated_weights", "gated_kl", "kumaraswamy", "layer_kl", "compete", "winners", "update"),
    "mixture_interval",
)


def _examples(operation: str) -> list[KernelArguments]:
    """Return the operation's example arguments.

    For a stack they are the six inputs and then the options.
    """
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    def stack(
        h: tuple[int, ...], *, activation: int = 0, samples: int = 3
    ) -> tuple[KernelArguments, ...]:
        """Return a stack's arguments.

        Those for GELU and SiLU are short, with fixed statistics and filters of one line.
        """
        fixed_stats, precision = activation > 0, HALVES.index(half)
        kernel = (1 if fixed_stats else 3, 3) * (len(h) == 4)
        layers = 3 if kind == "small_stack" else 2 if fixed_stats else _DEEP_STACK_LAYERS
        inputs = normal(*h), normal(samples, layers, 37), normal(layers, 37, 37, *kernel) / 6
        options = arguments.StackOptions(
            norm=True, fixed_stats=fixed_stats, cutoff=0.5, slope=0.9, half=precision
        )
        options = options._replace(activation=activation, layer_norm="layer_norm" in kind)
        return *inputs, *(normal(layers, 37) for _ in range(3)), options

    kind, _, half = operation.partition(" in ")
    if shapes := _STATES.get(kind):
        stacks = [*map(stack, shapes), *(stack(shapes[0], activation=smooth) for smooth in (1, 2))]
        if kind == "small_stack":
            stacks.append(stack(shapes[0], samples=_MANY_SAMPLES))
        return stacks
    seed, temperature = torch.tensor(2**62 + 12345), torch.tensor(0.7, dtype=torch.float64)
    draws: Options = {"seed": seed, "samples": 3, "temperature": 0.7, "hard": False}
    if operation in ("concrete", "gumbel"):
        return [arguments.Relaxed(logits, **draws) for logits in (normal(7, 9), normal(3, 70))]
    gated, sticks, h = (
        (normal(6, 9), normal(6, 9), normal(3, 9)),
        (normal(20), normal(20)),
        normal(7, 3, 5),
    )
    examples = {
        "structure": arguments.Structure(*sticks, logs=True, width=19, **draws),
        "beta_kl": arguments.BetaKL(*sticks, logs=True, alpha=1.1, beta=2.0, weight=0.5),
        "gaussian_nll": arguments.GaussianNLL(h, log_scale=normal(), y=normal(3, 5)),
        "mask_residual": arguments.MaskResidual(h, normal(3), normal(7, 3, 5), axis=1, cutoff=0.1),
        "gated_weights": arguments.GatedWeights(*gated, temperature, seed, hard=False),
        "gated_kl": arguments.GatedKL(*gated, prior=normal(2, 3), weighted=True, weight=0.5),
        "kumaraswamy": arguments.Kumaraswamy(*sticks, seed, alpha=1.5),
        "compete": arguments.Compete(h, temperature, temperature / 2, seed, scaled=True, rows=7),
        "layer_kl": arguments.LayerKL(
            *gated, normal(3), normal(3), seed, weighted=True, alpha=1.5, weight=0.5
        ),
        "winners": arguments.Winners(h),
    }
    return [examples[operation]]


def _placed(values: KernelArguments, device: torch.device) -> list[KernelArguments]:
    """Return copies of the tensors on the device, in float32 in place of float64."""
    return [
        v.detach().to(device, torch.float32 if v.is_floating_point() else None, copy=True)
        if isinstance(v, Tensor)
        else v
        for v in values
    ]


def _differentiate(
    function: Callable[..., Pytree], args: KernelArguments
) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """Return the reference's results, the gradients that are given to them, and those of its
    inputs.
    """
    leaves = [t.requires_grad_() for t in args if isinstance(t, Tensor) and t.is_floating_point()]
    results = _compat.tree_leaves(function(args))
    outputs = [t for t in results if t.requires_grad]
    upstream = [torch.arange(t.numel()).view(t.shape).to(t.dtype).cos() for t in outputs]
    return results, upstream, [*torch.autograd.grad(outputs, leaves, upstream, allow_unused=True)]


def _compare_stack(
    kernels: ModuleType, device: torch.device, args: KernelArguments
) -> tuple[list, list]:
    zeros, (*ours, options) = torch.zeros(args[3].shape, dtype=torch.float64), _placed(args, device)
    stats = zeros, zeros + 1, zeros.long() + 1
    our_stats = tuple(_placed(stats, device))
    results, upstream, grads = _differentiate(
        lambda a: reference.stack(a[:6], stats, options), args
    )
    out, tape = kernels.stack(ours, our_stats, options, taped=True)
    input_grads = kernels.stack_backward(
        *_placed(upstream, device), tape, ours, [True] * 6, options
    )
    if not options.fixed_stats:
        # Batch statistics cancel nearly all of the bias's gradient, and leave rounding noise.
        del input_grads[3], grads[3]
    return [out, *input_grads, *our_stats], [*results, *grads, *stats]


def _compare(
    kernels: ModuleType, name: str, device: torch.device, args: KernelArguments
) -> tuple[list, list]:
    ours = type(args)(*_placed(args, device))
    results, upstream, grads = _differentiate(getattr(reference, name), args)
    got = _compat.tree_leaves(getattr(kernels, name)(ours))
    # A loss has no backward function, since it returns its gradients itself.
    if backward := getattr(kernels, f"{name}_backward", None):
        got[len(results) :] = backward(ours, *_placed(upstream, device), *got[len(upstream) :])
    return got, [*results, *grads]


def _compare_update(kernels: ModuleType, device: torch.device) -> tuple[list, list]:
    """Compare one step of AdamW on three layers, of which the gradient reaches two."""
    start = torch.arange(3 * 1500, dtype=torch.float32).view(3, -1)
    grad = start.sin() * torch.tensor([[1], [1], [0]])
    rule = arguments.UpdateRule(adam=True, beta1=0.9, beta2=0.999, eps=1e-8)
    expected = [start.cos(), torch.zeros(3, dtype=torch.int64), 0 * start, 0 * start]
    got = [t.to(device, copy=True) for t in expected]
    for backend, (param, steps, *moments) in ((reference, expected), (kernels, got)):
        param.grad = grad.to(param.device)
        state = arguments.ParamState(
            param, steps, tuple(moments), lr_multiplier=1.0, weight_decay=0.1, shows_depth=True
        )
        backend.Update([[state]], rule)(0.5, param.new_zeros(()))
    return got, expected


def _compare_interval(kernels: ModuleType, device: torch.device) -> tuple[list, list]:
    """Compare the ends of a mixture's intervals. They are roots, whose gradients need no kernel."""
    means = torch.arange(4 * 150, dtype=torch.float64).view(4, -1).cos()
    args = arguments.MixtureInterval(3 * means, means.exp(), means[:, 0].softmax(0), tail=0.05)
    ends = kernels.mixture_interval(type(args)(*_placed(args, device)))
    return [ends], [reference.mixture_interval(args)]


def mismatch(kernels: ModuleType, operation: str, device: torch.device) -> str:
    """Return how the operation's results or gradients differ from the reference's, or an empty
    string if they agree.
    """
    if operation == "update":
        pairs = [_compare_update(kernels, device)]
    elif operation == "mixture_interval":
        pairs = [_compare_interval(kernels, device)]
    elif "stack" in operation:
        pairs = [_compare_stack(kernels, device, args) for args in _examples(operation)]
    else:
        pairs = [_compare(kernels, operation, device, args) for args in _examples(operation)]
    for got, expected in pairs:
        for i, (ours, exact) in enumerate(zip(got, expected, strict=False)):
            exact = exact.detach().double()
            error, size = float((ours.cpu() - exact).norm()), float(exact.norm())
            if not error <= _TOLERANCE * size:
                return f"its result {i}, of norm {size:.3g}, is off by {error:.3g}"
    return ""
