"""The posterior over a converted model's gates. See docs/how-it-works/pruning.md."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastsb.functional as SF
from fastsb import _compat
from fastsb._types import Options
from fastsb.compression._choice import ALWAYS, choose
from fastsb.compression._cost import FlopModel
from fastsb.compression._groups import Group
from fastsb.nn import POSTERIOR_LR, ScheduledModule, current_generator

_STAGES, _DEFAULT_STEPS = 40, 500
_SHARPNESS, _TEMPERATURE, _MOST_PRIOR_LOGIT = 8.0, 0.2, 8.0
_BATCH_WEIGHT = 0.05  # One batch has this weight in a unit's evidence.
# Without a share of FLOPs to reach, all the FLOPs together cost this many nats of a row's loss.
_NATS_FOR_ALL_FLOPS = 0.05
_TINY = 1e-30
_BLOCK_GAP = 1e-3  # Each block of a run scores at least this much below the block before it.
# A smaller gate is drawn as zero. Its products would be subnormal, which a CPU is very slow at.
_LEAST_GATE = 1e-10


@dataclass
class _HostCounts:
    """The host's copy of the buffers `stage` and `steps`, which spares it a wait for the GPU.

    Attributes:
        max_steps: An upper bound, because only the device knows which steps it skipped.
        stage_buffer, version: The copy holds until that buffer is replaced or written to.
    """

    stage: int
    max_steps: int
    stage_buffer: Tensor
    version: int | None


def _version(buffer: Tensor) -> int | None:
    return None if buffer.is_inference() else _compat.version(buffer)


class Gates(ScheduledModule):
    """A unit is open while its score is at least `threshold`, the logarithm of the FLOPs' price.

    score = ln(the loss that the unit saves / the share of FLOPs that it costs) + logit π / 8,
    where π is the sticks' product at the unit's rank in its group.

    Attributes:
        loss_scale: The factor on the loss of one pass, as from accumulation or a `GradScaler`. It
            is read from the gradient of the KL term.
    """

    evidence: Tensor
    seen: Tensor
    total: Tensor
    scores: Tensor
    threshold: Tensor
    stage: Tensor
    steps: Tensor
    loss_scale: Tensor
    _passes = _steps_without_kl = 0
    _knows_scale = False
    _host_counts: _HostCounts | None = None

    def __init__(self, groups: Sequence[Group], flops: FlopModel, max_flops: float | None) -> None:
        super().__init__()
        self.groups, self.flops, self.max_flops = [*groups], flops, max_flops
        self._sizes, self._sticks = [g.size for g in groups], [g.sticks for g in groups]
        self._scheduled = False
        self._drawn: Tensor | None = None
        with torch.device("cpu"):
            # The sticks start at their prior, Beta(α, 1), where α is their number.
            counts = torch.tensor(self._sticks)
            self.log_a = nn.Parameter(counts.repeat_interleave(counts).log().float())
            self.log_b = nn.Parameter(torch.zeros_like(self.log_a))
            for name in ("evidence", "seen", "scores"):
                self.register_buffer(name, torch.zeros(sum(self._sizes), dtype=torch.float32))
            self.register_buffer("total", torch.zeros((), dtype=torch.float32))
            self.register_buffer("threshold", torch.full_like(self.total, -ALWAYS))
            for name in ("stage", "steps"):
                self.register_buffer(name, torch.tensor(0))
            self.register_buffer("loss_scale", torch.ones_like(self.total), persistent=False)

    def keep_groups(self, is_kept: Sequence[bool]) -> None:
        """Drop the other groups' gates. An optimiser that has the parameters keeps them."""
        device, sticks, sizes = self.scores.device, self._sticks, self._sizes
        for name in ("log_a", "log_b", "evidence", "seen", "scores"):
            counts = torch.tensor(sticks if name.startswith("log") else sizes, device=device)
            tensor = getattr(self, name)
            tensor.data = tensor.data[
                torch.tensor(is_kept, device=device).repeat_interleave(counts)
            ]
        self.groups, self.flops = (
            [*itertools.compress(self.groups, is_kept)],
            self.flops.of_groups(is_kept),
        )
        self._sizes, self._sticks = [g.size for g in self.groups], [g.sticks for g in self.groups]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow a change of device but not of dtype, since half precision could not hold the
        evidence.
        """
        return super()._apply(
            lambda t: new if (new := fn(t)).dtype == t.dtype else t.to(new.device), recurse
        )

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_drawn": None, "_scheduled": False, "_host_counts": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "loss_scale"):
            self.register_buffer("loss_scale", torch.ones_like(self.total), persistent=False)

    def _read_counts(self) -> _HostCounts:
        stage = self.stage
        self._host_counts = _HostCounts(int(stage), int(self.steps), stage, _version(stage))
        return self._host_counts

    def _counts(self) -> _HostCounts:
        """Return the host's copy, and read it anew after a load, a move or a change of stage."""
        counts, stage = self._host_counts, self.stage
        if counts is None or counts.stage_buffer is not stage or counts.version is None:
            return self._read_counts()
        return counts if counts.version == _version(stage) else self._read_counts()

    def lr_multipliers(self) -> dict[Tensor, float]:
        return dict.fromkeys((self.log_a, self.log_b), POSTERIOR_LR)

    def _logits(self) -> Tensor:
        """Return the gates' logits. A unit whose score equals the threshold is open."""
        return _SHARPNESS * (self.scores - self.threshold)

    def kl(self, weight: float) -> Tensor:
        """Return the KL of the sticks, plus that of the gates given the sticks.

        Only the sticks get a gradient.
        """
        sticks = zip(self.log_a.split(self._sticks), self.log_b.split(self._sticks), strict=True)
        draws = [
            SF.kumaraswamy_sticks(log_a, log_b, len(log_a), generator=current_generator())
            for log_a, log_b in sticks
        ]
        logits_by_group = zip(self._logits().split(self._sizes), self.groups, strict=True)
        logits = torch.cat(
            [
                group_logits.sort(descending=True)[0][:: group.step]
                for group_logits, group in logits_by_group
            ]
        )
        posterior = F.logsigmoid(torch.stack([logits, -logits]))
        prior = torch.cat([draw.log_probs for draw in draws], 1)
        gates = (posterior.exp() * (posterior - prior)).sum()
        kl = weight * (gates + torch.stack([draw.kl for draw in draws]).sum())
        if kl.requires_grad and not torch.compiler.is_compiling():
            kl.register_hook(self._note_loss_scale)
        return kl

    @torch.no_grad()
    def _note_loss_scale(self, gradient: Tensor) -> None:
        """Read the factor on this pass's loss from the gradient of the KL term.

        A loop that adds the KL term once for several passes has divided their losses more.
        """
        scale, self._passes = gradient.float() / max(self._passes, 1), 0
        torch.where(scale > 0, scale, self.loss_scale, out=self.loss_scale)
        if not self._knows_scale and 0 < self._steps_without_kl == self._counts().max_steps:
            self.total.div_(self.loss_scale.square())
        self._knows_scale = True

    def kept(self, threshold: float | None = None) -> Tensor:
        return self.scores >= (self.threshold if threshold is None else threshold)

    def least_kept(self) -> Tensor:
        return torch.cat([group.least_kept() for group in self.groups])

    def by_group(self, values: Tensor) -> Sequence[Tensor]:
        return values.cpu().split(self._sizes)

    def values(self) -> Tensor:
        """Return the gates of this pass, and a last one that is always 1: (rows or 1, units
        + 1).
        """
        if self.training and self._drawn is not None:
            return self._drawn
        return F.pad(self.kept().float(), (0, 1), value=1.0)[None]

    def draw(self, rows: int) -> None:
        """Draw the gates for a training pass.

        They are kept afterwards, as activation checkpointing repeats parts of the pass.
        """
        if not self._scheduled:
            self._advance(None)
        self._drawn, self._passes = None, self._passes + torch.is_grad_enabled()
        if self._counts().stage < _STAGES:
            options: Options = {"num_samples": rows, "generator": current_generator()}
            z = SF.concrete_bernoulli(self._logits(), _TEMPERATURE, **options)
            z = F.threshold(z, _LEAST_GATE, 0.0, inplace=True)
            self._drawn = F.pad(z, (0, 1), value=1).requires_grad_()
            self._drawn.register_hook(lambda gradient: self._observe(z, gradient[:, :-1]))

    @torch.no_grad()
    def _observe(self, z: Tensor, gradient: Tensor) -> None:
        """Add a batch's evidence of how much loss each open unit saves.

        Closing a gate adds about (g z)² / 2 to a row's loss, where g is that loss's gradient.

        Evidence is kept as shares of a batch's total, and only while the gate is open, so that a
        closed unit's last value stays comparable as the loss falls.
        """
        evidence = len(z) / 2 * (gradient * z).div_(self.loss_scale).square_().sum(0)
        total, weight = evidence.sum(), z.square().mean(0)
        # A step whose total is zero or not finite changes nothing, as a loss scaler skips it.
        usable = (total > 0) & (total < math.inf)
        self._counts().max_steps += 1
        self._steps_without_kl += not self._knows_scale
        self.steps.add_(usable)
        changes = (
            (self.evidence, _BATCH_WEIGHT * (evidence / total - weight * self.evidence)),
            (self.seen, _BATCH_WEIGHT * weight * (1 - self.seen)),
            (self.total, (total - self.total) * self.steps.reciprocal().clamp(min=_BATCH_WEIGHT)),
        )
        for average, change in changes:
            average.add_(change.where(usable, 0))

    def set_progress(self, progress: float) -> None:
        self._scheduled = True
        self._advance(progress)

    def _prior_logits(self) -> list[Tensor]:
        """Return the logits of E[π]. The mean of a Kumaraswamy stick is b B(1 + 1 / a, b)."""
        c, b = 1 + (-self.log_a.cpu().double()).exp(), self.log_b.cpu().double().exp()
        means = (c.lgamma() + (b + 1).lgamma() - (c + b).lgamma()).exp()
        bound = _MOST_PRIOR_LOGIT
        return [
            group_means.cumprod(0).logit(1e-9).clamp(-bound, bound)
            for group_means in means.split(self._sticks)
        ]

    def _scores(self) -> Tensor:
        evidence = (self.evidence / self.seen.clamp(min=_TINY) * self.total).cpu().double()
        # A unit within a closed block saves nothing, and must not look the better for it.
        savings = self.flops.savings(self.kept().cpu().float().clamp(min=1e-3))
        ratios, scores = (evidence + _TINY) / (savings + _TINY), []
        for group, group_ratios, prior in zip(
            self.groups, self.by_group(ratios), self._prior_logits(), strict=True
        ):
            ranks = torch.arange(group.size, device="cpu")
            if not group.blocks:
                ranks = group_ratios.argsort(descending=True, stable=True).argsort()
            stick = ranks // group.step
            means = torch.zeros_like(prior).index_add(0, stick, group_ratios) / stick.bincount()
            shared = means.log() + prior / _SHARPNESS
            # A block stays for as long as a later one does.
            shared = shared.flip(0).cummax(0)[0].flip(0)
            shared -= _BLOCK_GAP * ranks if group.blocks else 0
            shared[: group.fewest] = ALWAYS
            scores.append(shared[stick])
        return torch.cat(scores).float()

    def flops_kept(self, threshold: float | None = None) -> float:
        return float(self.flops(self.kept(threshold).cpu()))

    def _keep_share(self, share: float, *, fills_up: bool, least_score: float = -math.inf) -> None:
        options = self.groups, self.flops, self.scores.cpu(), share
        scores, threshold = choose(*options, fills_up=fills_up, least_score=least_score)
        self.scores.copy_(scores)
        self.threshold.fill_(threshold)

    @torch.no_grad()
    def settle(self, share: float | None) -> None:
        """Close as many of the open gates as it takes to keep at most that share of the FLOPs."""
        if not self.stage:  # The run has ended before the units were first ranked.
            self.scores.copy_(self._scores())
        if share is not None and self.flops_kept() > share:
            self._keep_share(share, fills_up=True, least_score=float(self.threshold))

    def _due_stage(self, progress: float | None, counts: _HostCounts) -> int | None:
        """Return the stage to move on to, if any. Without `progress`, the steps measure it."""
        progress = counts.max_steps / _DEFAULT_STEPS if progress is None else progress
        stage = min(int(_STAGES * progress / self.settles_at), _STAGES)
        return stage if stage > counts.stage and counts.max_steps else None

    @torch.no_grad()
    def _advance(self, progress: float | None) -> None:
        """Rank the units anew if a stage is due. Only then does the host wait for the device."""
        if self._due_stage(progress, self._counts()) is None:
            return
        if (stage := self._due_stage(progress, self._read_counts())) is None:
            return
        self.stage.fill_(stage)
        self.scores.copy_(self._scores())
        # The size falls quickly at first, while there is most to spare.
        done = 1 - (1 - stage / _STAGES) ** 2
        if self.max_flops is None:
            self.threshold.fill_(math.log(_NATS_FOR_ALL_FLOPS * done**2))
        else:
            self._keep_share(self.max_flops**done, fills_up=stage == _STAGES)
