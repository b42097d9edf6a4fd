"""The main method and its baselines, behind one function."""

import inspect
from collections.abc import Sequence

import torch
from torch import nn

from fastsb import _checks
from fastsb._types import Option, Options
from fastsb.models import baselines
from fastsb.models._network import MLP, ConvNet, ConvResidualNetwork, ResidualNetwork, dense_parts
from fastsb.models.baselines import DUN, FixedStack, StackConfig
from fastsb.nn import Ensemble

_STACKS: dict[str, type[FixedStack]] = {
    "mc_dropout": baselines.MCDropout,
    "concrete_dropout": baselines.ConcreteDropout,
    "ibp_dropout": baselines.IBPDropout,
    "stochastic_depth": baselines.StochasticDepth,
    "bal": baselines.BAL,
    "dun": FixedStack,
    "ensemble": FixedStack,
}
METHODS = ("adaptive", *_STACKS)
DROPOUTS = ("mc_dropout", "concrete_dropout", "ibp_dropout")


def _check_shape(input_shape: object) -> tuple[int, bool]:
    """Return the number of features or channels, and whether the rows are images."""
    shape = input_shape if isinstance(input_shape, tuple | list) else (input_shape,)
    if len(shape) not in (1, 3):
        raise ValueError(
            f"input_shape must be (features,) or (channels, H, W), got {tuple(shape)}; "
            "pass x.shape[1:]"
        )
    return _checks.integer("input_shape[0]", shape[0]), len(shape) == 3


def create(
    method: str,
    input_shape: int | Sequence[int],
    out_features: int = 1,
    *,
    width: int | None = None,
    depth: int | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    **options: Option,
) -> nn.Module:
    """A network of one of `METHODS`, for `fastsb.training.fit` and `predict`.

    All have the input layer, residual block and head of `MLP`, or of `ConvNet` on images. A dense
    baseline's input layer is batch-normalised, as in the paper, and by default not masked.

    Args:
        method: "adaptive" is fastsb's own; the rest are the paper's baselines.
        input_shape: Of one row: (features,), or (channels, H, W) for a convolutional network.
        out_features: The targets or classes.
        width: By default 100 units, or 64 channels.
        depth: A baseline's residual layers, by default 5; for "adaptive" it is `max_depth`.
        options: `p` (0.1) for "mc_dropout", `length_scale` (0.01) for "concrete_dropout",
            `concentration` (1.1) for "ibp_dropout", the prior probability `skip` (0.1) for "bal",
            `members` (5) for "ensemble", and the stack's options for "adaptive". Every method takes
            `norm=False`, for no batch norm. With `mask_input=True` the three dropouts, like
            "adaptive", mask the input layer and count it in `depth`.

    Examples:
        >>> net = fastsb.models.create("mc_dropout", (8,), 3, depth=2, p=0.2)
        >>> fastsb.sample(net, torch.randn(10, 8), 32).shape
        torch.Size([32, 10, 3])
    """
    _checks.choice("method", method, METHODS)
    inputs, images = _check_shape(input_shape)
    width = (64 if images else 100) if width is None else _checks.integer("width", width)
    factory: Options = {"width": width, "device": device, "dtype": dtype}
    if method == "adaptive":
        sizes: Options = {} if depth is None else {"max_depth": _checks.integer("depth", depth)}
        return (ConvNet if images else MLP)(inputs, out_features, **factory, **sizes, **options)
    known = [*inspect.signature(_STACKS[method]).parameters][1:]
    known += ["members"] * (method == "ensemble") + ["mask_input"] * (method in DROPOUTS) + ["norm"]
    if unknown := sorted(options.keys() - known):
        takes = f"the option{'s' * (len(known) > 1)} {', '.join(known)}"
        raise TypeError(f"{method} takes {takes}, got {', '.join(unknown)}; remove or rename it")
    norm = _checks.boolean("norm", options.pop("norm", True))
    mask_input = _checks.boolean("mask_input", options.pop("mask_input", False))
    depth = 5 if depth is None else _checks.integer("depth", depth, 1 + mask_input)
    config = StackConfig(depth, images=images, norm=norm, mask_input=mask_input, **factory)
    members = _checks.integer("members", options.pop("members", 5))

    def network() -> ResidualNetwork:
        stack = _STACKS[method](config, **options)
        if images:
            return ConvResidualNetwork(inputs, out_features, stack)
        return ResidualNetwork(**dense_parts(inputs, out_features, stack, input_norm=True))

    if method == "ensemble":
        return Ensemble(network, members)
    return DUN(network()) if method == "dun" else network()
