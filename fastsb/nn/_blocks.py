"""A stack of the user's own blocks that infers its depth."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastsb import _checks
from fastsb._compat import readable_values
from fastsb.functional import mask_residual
from fastsb.nn._adaptive import AdaptiveStack, sample_axis
from fastsb.nn._stick_breaking import Sticks


def _make_blocks(make_block: Any, features: int, count: int) -> nn.ModuleList:
    if isinstance(make_block, nn.Module) or not callable(make_block):
        raise TypeError(
            f"make_block must be a function that returns a new block, got "
            f"{type(make_block).__name__}; pass lambda: YourBlock(...)"
        )
    try:
        inspect.signature(make_block).bind()
        arguments = []
    except TypeError:
        arguments = [features]
    blocks = [make_block(*arguments) for _ in range(count)]
    for block in blocks:
        _checks.module("the result of make_block", block)
    return nn.ModuleList(blocks)


class AdaptiveDepth(AdaptiveStack):
    """h <- block_k(h) * z_k + h over up to `max_depth` blocks, inferring the depth and the dropout.

    A block runs only for the samples that keep some of its features, one sample at a time, and the
    first runs once for all samples of a shared input. Add `fastsb.kl_loss` to the loss.

    Args:
        make_block: Returns a new module that keeps its input's shape and adds no residual of its
            own. It is called with no argument, or with `features` if it needs one. Start the
            block's output small: the sticks close on blocks that begin as loud noise.
        features: The length of the axis that is masked.
        max_depth: The truncation K.
        feature_dim: That axis: -1 for rows and sequences, -3 or 1 for images. An index from the
            front does not count the sample axis.
        prior, temperature, start, start_depth, cutoff: As in `AdaptiveDepthMLP`.
    """

    def __init__(
        self,
        make_block: Callable[..., nn.Module],
        features: int,
        max_depth: int = 16,
        *,
        feature_dim: int = -1,
        prior: tuple[float, float] = (1.1, 2.0),
        temperature: float = 0.1,
        start: tuple[float, float] = (8.0, 1.0),
        start_depth: int = 2,
        cutoff: float | None = 1e-4,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.features = _checks.integer("features", features)
        self.max_depth = _checks.integer("max_depth", max_depth)
        self.feature_dim = _checks.integer("feature_dim", feature_dim, -64, 63)
        self.cutoff = None if cutoff is None else _checks.number("cutoff", cutoff, 0.0)
        self.sticks = Sticks(
            self.features,
            max_depth,
            prior=prior,
            temperature=temperature,
            start=start,
            start_depth=start_depth,
            device=device,
            dtype=dtype,
        )
        self.blocks = _make_blocks(make_block, self.features, self.max_depth).to(device, dtype)

    def reset_parameters(self) -> None:
        for module in reversed(list(self.modules())[1:]):  # a parent has the last word
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()  # type: ignore[operator]

    def _parameters_per_layer(self) -> list[int]:
        owner = {
            p: k for k, block in reversed(list(enumerate(self.blocks))) for p in block.parameters()
        }
        return [sum(p.numel() for p in owner if owner[p] == k) for k in range(self.max_depth)]

    def forward(
        self,
        x: Tensor,
        num_samples: int | None = None,
        *,
        sample_dim: int | None = None,
        **block_arguments: Any,
    ) -> Tensor:
        """As `AdaptiveDepthMLP.forward`. Further keyword arguments go to every block."""
        _checks.floating("x", x)
        _checks.same_device("x", x, "the layer", self.sticks.log_a)
        if sample_dim is None:
            masks, axis = self._masks(num_samples), self._feature_axis(x.shape)
            outputs = self._run([x], masks, axis, block_arguments)
            return outputs[0] if num_samples is None else torch.stack(outputs)
        last = x.dim() + self.feature_dim
        dim = sample_axis(x, num_samples, sample_dim, range(last, min(last + 1, x.dim())))
        axis = self._feature_axis(x.shape[:dim] + x.shape[dim + 1 :])
        masks = self._masks(x.shape[dim])
        return torch.stack(self._run(list(x.unbind(dim)), masks, axis, block_arguments), dim)

    def _feature_axis(self, shape: tuple[int, ...]) -> int:
        if not -len(shape) <= self.feature_dim < len(shape) or (
            shape[self.feature_dim] != self.features
        ):
            raise ValueError(
                f"x must have {self.features} features on axis {self.feature_dim}, got shape "
                f"{tuple(shape)}; set feature_dim to the axis of the features"
            )
        return self.feature_dim % len(shape)

    def _masks(self, num_samples: int | None) -> Tensor:
        masks = self.sticks(num_samples)
        if torch.is_grad_enabled() and dist.is_available() and dist.is_initialized():
            # DistributedDataParallel waits for every gradient. The sum of no values is zero, and
            # gives the blocks that are skipped a gradient of zeros.
            nothing = [p.flatten()[:0] for p in self.blocks[1:].parameters() if p.requires_grad]
            masks = masks + torch.cat(nothing).sum() if nothing else masks
        return masks

    def _run(self, inputs: list[Tensor], masks: Tensor, axis: int, arguments: Any) -> list[Tensor]:
        """One output for each sample, from an input for each or one for all."""

        def branch(k: int, h: Tensor) -> Tensor:
            y = self.blocks[k](h, **arguments)
            _checks.floating("a block's output", y)
            _checks.shape("a block's output", y, "that of its input", h.shape)
            _checks.same_device("a block's output", y, "its input", h)
            return y

        # Where the masks cannot be read, as under torch.compile, every block runs. The first always
        # does, so that the output depends on the masks.
        dead = None if self.cutoff is None else readable_values((masks.abs() <= self.cutoff).all(2))
        skips = dead.tolist() if dead is not None and dead.dim() == 2 else None
        firsts, outputs = [branch(0, h) for h in inputs], []
        for s, own in enumerate(masks.unbind()):
            h = inputs[s % len(inputs)]
            for k, mask in enumerate(own.unbind()):
                if k == 0 or not (skips and skips[s][k]):
                    y = branch(k, h) if k else firsts[s % len(inputs)]
                    h = mask_residual(y, mask, h, axis, self.cutoff)
            outputs.append(h)
        return outputs

    def extra_repr(self) -> str:
        return f"features={self.features}, max_depth={self.max_depth}"
