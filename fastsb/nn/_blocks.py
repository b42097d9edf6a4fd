"""A stack of the user's own blocks that infers its depth."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastsb import _checks
from fastsb._compat import (
    in_func_transform,
    readable_values,
    state_metadata,
    without_compile_wrappers,
)
from fastsb._types import Option, Options
from fastsb._warnings import warn
from fastsb.functional import mask_residual
from fastsb.kernels.network import Blocks
from fastsb.nn import _block_calls
from fastsb.nn._adaptive import STICK_ARGUMENTS, AdaptiveStack, sample_axis
from fastsb.nn._generators import uses_expectations
from fastsb.nn._old_data import OldAdaptiveDepth
from fastsb.nn._plain import KeptBlocks, Residual
from fastsb.nn._prunable import Prunable, is_kept, scale_layer
from fastsb.nn._residual_choice import ResidualSurvey
from fastsb.nn._stick_breaking import MIN_KEEP_RATE, PriorLike, Sticks, SticksLike, make_sticks

_MAX_DEPTH, _START, _START_DEPTH = 16, (8.0, 1.0), 2
_WIDE_OPEN = (1e5, 1.0)
_RESIDUAL_ENTRY = "blocks_add_residual"  # This is a key of the state_dict.
# A plan has a key for each sample and layer, up to the last layer that any sample runs. The key is
# None if the layer is skipped. Samples with equal keys have equal masks.
_Plan = list[list[bytes | int | None]]


class AdaptiveDepth(OldAdaptiveDepth, AdaptiveStack, Prunable):
    """h <- block_k(h) * z_k + h over up to `max_depth` blocks, inferring the depth and the dropout.

    A block runs only for the samples that keep some of its features, and once for all those that
    still share a state. Add `fastsb.kl_loss` to the loss.

    Args:
        make_block: Returns a new module that keeps its input's shape. It is called with no
            argument, or with `features` if it needs one. Or a list of modules that exist already,
            pretrained or not: they are used as they are, and all start open.
        features: The length of the axis that is masked.
        max_depth: The truncation K. A list has its own.
        feature_dim: That axis: -1 for rows and sequences, -3 or 1 for images. An index from the
            front does not count the sample axis.
        adds_residual: Whether a block adds its input itself. A layer is then
            h <- (block(h) - h) * z + h. By default it is True if the block's input is added to its
            output, perhaps before an activation or a norm, and False if it is not. It is required
            if that is unclear, as for a highway layer. The stack finds out by running a copy of
            each block on a small input. Blocks that have hooks or cannot run on that are examined
            in the first call, until which the attribute is None; `torch.compile(fullgraph=True)`
            cannot make that call. Unless you pass the argument, loaded weights bring the value
            that they were used with.
        min_keep_rate: A plain call in eval() skips the blocks whose keep rate is below this: by
            default, those past the depth that `fastsb.summary` reports.
        prior, temperature, start, start_depth, max_keep_rate, sticks, cutoff: As in
            `AdaptiveDepthMLP`.

    Examples:
        >>> layers = [torch.nn.TransformerEncoderLayer(32, 4, batch_first=True) for _ in range(3)]
        >>> encoder = fastsb.nn.AdaptiveDepth(layers, features=32)
        >>> padding = torch.zeros(8, 10, dtype=torch.bool)
        >>> encoder(torch.randn(8, 10, 32), num_samples=4, src_key_padding_mask=padding).shape
        torch.Size([4, 8, 10, 32])
    """

    _stored_arguments = f"features feature_dim adds_residual min_keep_rate cutoff {STICK_ARGUMENTS}"

    _version = 3  # This is the version of the state_dict.

    def __init__(
        self,
        make_block: Callable[..., nn.Module] | Sequence[nn.Module] | nn.ModuleList,
        features: int,
        max_depth: int = _MAX_DEPTH,
        *,
        feature_dim: int = -1,
        adds_residual: bool | None = None,
        min_keep_rate: float = MIN_KEEP_RATE,
        prior: PriorLike = (1.1, 2.0),
        temperature: float = 0.1,
        start: tuple[float, float] = _START,
        start_depth: int = _START_DEPTH,
        max_keep_rate: float = 1.0,
        sticks: SticksLike = Sticks,
        cutoff: float | None = 1e-4,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.features = _checks.integer("features", features)
        self.max_depth = _checks.integer("max_depth", max_depth)
        self.feature_dim = _checks.integer("feature_dim", feature_dim, -64, 63)
        self.cutoff = None if cutoff is None else _checks.number("cutoff", cutoff, 0.0)
        self.min_keep_rate = _checks.number("min_keep_rate", min_keep_rate, 0.0, 1.0)
        blocks = _block_calls.make_blocks(make_block, self.features, self.max_depth)
        if _block_calls.are_given(make_block):
            count = _checks.integer("the number of blocks", len(blocks))
            if max_depth not in (_MAX_DEPTH, count):
                raise ValueError(
                    f"max_depth must be the list's length, {count}, got {max_depth}; leave it out"
                )
            self.max_depth = self._first_deepest = count
            if (start, start_depth) == (_START, _START_DEPTH):
                start, start_depth = _WIDE_OPEN, count
            if device is None:
                device = next((p.device for p in blocks.parameters()), None)
        self._infers_residual = adds_residual is None
        if adds_residual is None:
            self.adds_residual = self._residual_of_copies(blocks)
        else:
            self.adds_residual = _checks.boolean("adds_residual", adds_residual)
        self.sticks = make_sticks(
            sticks,
            self.features,
            self.max_depth,
            prior=prior,
            temperature=temperature,
            start=start,
            start_depth=start_depth,
            max_keep_rate=max_keep_rate,
            device=device,
            dtype=dtype,
        )
        self.blocks = blocks.to(device, dtype)

    def _residual_of_copies(self, blocks: nn.ModuleList) -> bool | None:
        """Return whether the blocks add their own residual, as tried on copies.

        Return None if some block can be examined only in a real call.
        """
        survey = ResidualSurvey()
        tried = all(survey.try_copy(block, self.features, self.feature_dim) for block in blocks)
        return survey.adds_residual if tried else None

    def _adopt_residual(self, stored: bool | None) -> None:
        """Take the value that stored weights were used with, unless the user passed one."""
        if not self._infers_residual or stored is None:
            return
        if self.adds_residual and not stored:
            warn(
                "these weights were trained with the blocks' residual added twice, and go on so; "
                "pass adds_residual=False to AdaptiveDepth wherever you load them"
            )
        self.adds_residual = stored

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        """Store `adds_residual` with the state.

        The metadata records `adds_residual`. Formats such as safetensors drop metadata, so an entry
        repeats an inferred value that could otherwise be misread.
        """
        super()._save_to_state_dict(destination, prefix, keep_vars)
        state_metadata(destination, prefix)["adds_residual"] = self.adds_residual
        if self._infers_residual and self.adds_residual and not self._unrecorded_residual():
            device = "cpu" if self.sticks.log_a.is_meta else self.sticks.log_a.device
            destination[prefix + _RESIDUAL_ENTRY] = torch.tensor(True, device=device)

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, metadata: Options, *others: Option
    ) -> None:
        has_entry = state_dict.pop(prefix + _RESIDUAL_ENTRY, None) is not None
        # A state without the sticks, such as that of pretrained blocks, is not a whole stack's.
        is_whole = any(name.startswith(f"{prefix}sticks.") for name in state_dict)
        if is_whole and (has_entry or "adds_residual" in metadata):
            stored = has_entry or metadata["adds_residual"]
            self._adopt_residual(stored)
            if stored not in (None, self.adds_residual):
                raise ValueError(
                    f"the state_dict's weights were used with adds_residual={stored}, and this "
                    f"AdaptiveDepth has {self.adds_residual}; pass that value, or leave it out"
                )
        elif is_whole:
            self._match_unrecorded_state(metadata)
        super()._load_from_state_dict(state_dict, prefix, metadata, *others)

    def reset_parameters(self) -> None:
        # Parents come last, so that they can override their children's initialisation.
        for module in reversed(list(self.modules())[1:]):
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()  # type: ignore[operator]

    @property
    def _user_blocks(self) -> nn.ModuleList:
        return self.blocks

    def _as_operation(self, source: int, width: int) -> Blocks | None:
        """Describe the stack to the network's kernel. The caller fills in the blocks."""
        if self.feature_dim not in (-1, 1) or width != self.features or self.adds_residual is None:
            return None
        cutoff = -1.0 if self.cutoff is None else self.cutoff
        return Blocks(source, [], self.sticks._as_masks(), cutoff, self.adds_residual)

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
        **block_arguments: Option,
    ) -> Tensor:
        """Run the blocks as `AdaptiveDepthMLP.forward` runs its layers.

        Further keyword arguments go to every block.
        """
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
        if self.min_keep_rate and uses_expectations(self.sticks, num_samples):
            masks = torch.where(masks < self.min_keep_rate * self.sticks.max_keep_rate, 0, masks)
        if torch.is_grad_enabled() and dist.is_available() and dist.is_initialized():
            # DistributedDataParallel waits for every gradient. The sum of no values is zero, and
            # gives the blocks that are skipped a gradient of zeros.
            nothing = [p.flatten()[:0] for p in self.blocks[1:].parameters() if p.requires_grad]
            masks = masks + torch.cat(nothing).sum() if nothing else masks
        return masks

    def _plan(self, masks: Tensor) -> _Plan:
        """Decide which samples run which blocks.

        Where the masks cannot be read, as under torch.compile, each sample runs every block.

        Only masks of zeros and ones are merged, as they have no gradient to tell apart.
        """
        values = None if self.cutoff is None else readable_values(masks)
        if values is None or values.dim() != 3 or in_func_transform():
            return [[s] * masks.shape[1] for s in range(masks.shape[0])]
        z = masks.detach().float().cpu().numpy()
        off, on = np.asarray(abs(z) <= (self.cutoff or 0.0)), np.asarray(z == 1)
        is_dead = np.asarray(off.all(2))
        depth = 1 + int(max(np.flatnonzero((~is_dead).any(0)), default=0))
        dead, binary = is_dead.tolist(), np.asarray((off | on)[:, :depth].all(2)).tolist()
        return [
            [
                None if dead[s][k] else on[s, k].tobytes() if binary[s][k] else s
                for k in range(depth)
            ]
            for s in range(len(z))
        ]

    def _branch(
        self, k: int, h: Tensor, arguments: Options, survey: ResidualSurvey | None
    ) -> Tensor:
        """Return what block k adds to `h`."""
        if survey is not None:
            y = survey.call(self.blocks[k], h, arguments)
            return y - h if survey.adds_residual else y
        if self.adds_residual:  # The block gets a copy, since it may add to its input in place.
            return _block_calls.call_block(self.blocks[k], h.clone(), arguments) - h
        return _block_calls.call_block(self.blocks[k], h, arguments)

    def _run(
        self, inputs: list[Tensor], masks: Tensor, axis: int, arguments: Option
    ) -> list[Tensor]:
        """Return an output for each sample.

        `inputs` holds an input for each sample, or one that they share.
        """
        if self.adds_residual is not None:
            return self._run_blocks(inputs, masks, axis, arguments, survey=None)
        survey, run = ResidualSurvey(), self._run_blocks
        if torch.compiler.is_compiling():
            run = torch.compiler.disable(run)
        outputs = run(inputs, masks, axis, arguments, survey)
        self.adds_residual = survey.adds_residual
        return outputs

    def _run_blocks(
        self,
        inputs: list[Tensor],
        masks: Tensor,
        axis: int,
        arguments: Options,
        survey: ResidualSurvey | None,
    ) -> list[Tensor]:
        plan, samples = self._plan(masks), [*range(masks.shape[0])]
        depth = len(plan[0])
        z = masks[:, :depth].flatten(0, 1).unbind()
        shared = len(inputs) == 1
        states = [(inputs[0], samples)] if shared else [(h, [s]) for s, h in enumerate(inputs)]
        for k in range(depth):
            # With gradients the first block always runs, so that the output depends on the masks.
            forced, after = k == 0 and torch.is_grad_enabled(), []
            for h, sharing in states:
                groups = defaultdict(list)
                for s in sharing:
                    groups[s if forced and plan[s][k] is None else plan[s][k]].append(s)
                after += [(h, groups.pop(None))] if None in groups else []
                if groups:
                    y = self._branch(k, h, arguments, survey)
                    for group in groups.values():
                        mask = z[group[0] * depth + k]
                        after.append((mask_residual(y, mask, h, axis, self.cutoff), group))
            states = after
        outputs = {s: h for h, sharing in states for s in sharing}
        untouched = outputs[0] is inputs[0]
        return [outputs[s].clone() if untouched and not s else outputs[s] for s in samples]

    def _unit_scores(self) -> Tensor:
        """Return each block's keep rate as its score."""
        rates = self.sticks.keep_rates()
        rates = torch.where(rates < self.min_keep_rate * self.sticks.max_keep_rate, 0, rates)
        return rates if self.cutoff is None else torch.where(rates <= self.cutoff, 0, rates)

    def _plain_module(self, threshold: float | None) -> KeptBlocks:
        """Return a plain module that has this stack's own blocks.

        Keep rates only fall with depth, so the first blocks are the ones that are left.
        """
        rates = self._unit_scores()
        kept = rates[is_kept(rates, threshold)].tolist()
        return KeptBlocks([*self.blocks][: len(kept)], kept, bool(self.adds_residual))

    def _plain_layers(self, threshold: float | None) -> Iterator[nn.Module]:
        kept = copy.deepcopy(self._plain_module(threshold))
        if self.adds_residual:
            yield kept
            return
        for block, rate in zip(kept.blocks, self._unit_scores(), strict=False):
            yield Residual([block, scale_layer(rate.expand(self.features), None, self.feature_dim)])

    def extra_repr(self) -> str:
        residual = ", adds_residual=True" if self.adds_residual else ""
        return f"features={self.features}, max_depth={self.max_depth}{residual}"


@contextmanager
def adopting_residuals(model: nn.Module, stored: Mapping[str, bool | None]) -> Iterator[None]:
    """Give each `AdaptiveDepth` that inferred `adds_residual` the value that a file records.

    Load the file inside the block. If that raises an error, the earlier values come back.

    Args:
        model: The model that the file is loaded into.
        stored: The file's values, by each stack's path in the model without compile wrappers.
    """
    stacks = {path: m for path, m in model.named_modules() if isinstance(m, AdaptiveDepth)}
    earlier = {stack: stack.adds_residual for stack in stacks.values()}
    try:
        for path, stack in stacks.items():
            stack._adopt_residual(stored.get(without_compile_wrappers(path)))
        yield
    except BaseException:
        for stack, adds_residual in earlier.items():
            stack.adds_residual = adds_residual
        raise
