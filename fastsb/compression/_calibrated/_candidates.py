"""The smaller models that calibration rows lead to: scored once, and refitted for each size."""

import math
from collections.abc import Mapping
from typing import Never, cast

import torch
from torch import Tensor, nn
from tqdm import tqdm

from fastsb._structure import Axis, close_attention, flop_rows, open_attention
from fastsb._warnings import warn
from fastsb.compression._calibrated import _uniform
from fastsb.compression._calibrated._distance import distance
from fastsb.compression._calibrated._distillation import HiddenState, distilled
from fastsb.compression._calibrated._readers import find_readers
from fastsb.compression._calibrated._refit import refit
from fastsb.compression._calibrated._rows import CalibrationRows
from fastsb.compression._calibrated._scores import passes, scores_of, store_targets, unit_losses
from fastsb.compression._calibrated._speed import check_speedup, share_for_speedup
from fastsb.compression._calibrated._store import Store
from fastsb.compression._candidates import Candidates
from fastsb.compression._choice import ALWAYS, choose
from fastsb.compression._finding import find_structure
from fastsb.compression._groups import Group, is_within, removal
from fastsb.compression._hooks import channel_dim, light_copy
from fastsb.compression._verification import Verifier
from fastsb.nn import Inputs, copy_of, count_rows, map_rows

_VALUES_PER_BATCH, _MOST_ROWS_PER_BATCH = 1 << 26, 256  # The values are the products' outputs.
_STEP_ROWS = 32  # Calibration rows are few, so distillation takes small steps.
# The refit is near the optimum. A model with attention has a low rate anyway.
_DISTILLING_RATE = 0.1
_SIZES = 48  # A budget chooses among this many shares of the FLOPs, which form a geometric series.
# The refit has overfitted if the distance on new rows is this many times that on the fitted rows,
# and is large enough to matter. Every model fits its own rows a little better, so with many rows it
# takes a larger distance to matter.
_MOST_OVERFITTING, _HARMLESS_DISTANCE, _OF_FEW_ROWS, _FEW_ROWS = 3.0, 0.1, 0.01, 200


class CalibratedCandidates(Candidates):
    """Checks the model and the rows, and finds the groups. Call `prepare` next, and `close` last.

    Args:
        model: A float32 copy in eval().
        progress: As in `fit`.

    Attributes:
        x: The user's first batch.
        example: The FLOPs are counted on these rows.
    """

    def __init__(
        self,
        model: nn.Module,
        data: Inputs,
        *,
        batch_size: int,
        uniform: bool,
        progress: bool | str | None,
    ) -> None:
        self.model, self._store, self._progress = model, Store(), progress
        self._rows = CalibrationRows(data, model, batch_size, self._store)
        self.x, self.example = self._rows.first, flop_rows(self._rows.first)
        if uniform:
            _uniform.check_has_config(model)
        on_cpu = model if next(model.parameters()).is_cpu else copy_of(model).cpu()
        example = map_rows(Tensor.cpu, self.example)
        self._whole = structure = find_structure(
            on_cpu, example, width=True, depth=True, skipped=()
        )
        self._knobs = _uniform.find_knobs(on_cpu, structure.groups, example) if uniform else None
        self._find_runs(on_cpu, example)
        self._tie(
            {group: torch.zeros(group.size, device="cpu").double() for group in structure.groups}
        )
        self.gateable_flops = 1 - self.structure.least_flops
        self._aim: list[float] | None = None  # With a share, there is only one threshold.
        self._refitted: dict[float, nn.Module] = {}

    def _find_runs(self, model: nn.Module, example: Inputs) -> None:
        """Find the runs whose blocks can go in any order, and those that a config can describe."""
        self._runs = [group for group in self._whole.groups if group.blocks]
        verifier = Verifier(model, example)
        self._free_runs = [run for run in self._runs if verifier.allows_any_order(run)]
        if self._knobs is None:
            return

        def loads(run: Group, gone: int) -> bool:
            kept = torch.arange(run.size, device="cpu") != gone
            small = removal(model, [run], [kept]).apply(light_copy(model))
            return _uniform.loads_as_stock(small, example)

        self._runs = [run for run in self._runs if loads(run, run.size - 1)]
        self._free_runs = [
            run for run in self._free_runs if run in self._runs and loads(run, run.fewest)
        ]
        if not (self._knobs or self._runs):
            raise ValueError(
                f"the config of the {type(model).__name__} can describe none of the sizes that it "
                "could lose; leave uniform out, and store the result with fastsb.save"
            )

    def _tie(self, losses: dict[Group, Tensor]) -> None:
        """Set the gates that the choice is made among, and `_index`, which has each unit's."""
        whole = self.structure = self._whole
        self._scores = scores_of(whole, losses, self._free_runs)
        self._index = torch.arange(len(self._scores), device="cpu")
        if self._knobs is not None:
            groups, self._index, tied = _uniform.tie(whole.groups, self._knobs, self._runs, losses)
            self.structure = whole._replace(
                groups=groups, flops=_uniform.TiedFlops(whole.flops, self._index)
            )
            of_blocks = self._scores
            self._scores = scores_of(self.structure, tied, self._free_runs)
            is_block = torch.cat(
                [torch.full((g.size,), g in self._runs, device="cpu") for g in whole.groups]
            )
            self._scores[self._index[is_block]] = of_blocks[is_block]

    def _bar(self, label: str, total: int) -> "tqdm[Never]":
        is_hidden = None if self._progress is None else not self._progress
        return tqdm(total=total, desc=label, disable=is_hidden, leave=False)

    def prepare(
        self, max_flops: float | None, speedup: float | None, timed: Inputs
    ) -> float | None:
        """Score the units. Return the share that is aimed at, if there is one."""
        self.structure.check_share(max_flops)
        least = self.structure.least_flops
        if speedup is not None:
            check_speedup(self.model, self._with_share(least), timed, speedup)
        self._measure(scores_units=True)
        if speedup is not None:
            max_flops = share_for_speedup(self.model, self._with_share, least, timed, speedup)
        if max_flops is None:
            return None
        self._scores, threshold = self._scores_for(max_flops)
        self._aim = [threshold]
        return max_flops if speedup is None else min(max_flops + 1e-6, 1.0)

    def _measure(self, *, scores_units: bool) -> None:
        """Run the original on the rows, which leaves the targets of the refit in the store."""
        recording, groups = self._whole.recording, self._whole.groups
        values = sum(op.results[0].shape.numel() for op in recording.operations if op.flops)
        rows = _VALUES_PER_BATCH * count_rows(self.example) // max(values, 1)
        self._rows.split(min(max(rows, 1), _MOST_ROWS_PER_BATCH))
        opened = light_copy(self.model)
        for module in opened.modules():
            open_attention(module)
            for name, parameter in [*module.named_parameters(recurse=False)]:
                setattr(module, name, nn.Parameter(parameter.detach(), requires_grad=False))
        self._readers, batches = find_readers(opened, recording, groups), self._rows.fitted
        steps = len(batches) * len([*passes(opened, groups, self._readers)])
        steps += scores_units * sum(not group.blocks for group in groups)
        with self._bar("scoring", steps) as bar, torch.no_grad():
            arguments = opened, groups, self._readers, batches, self._store, bar.update
            if scores_units:
                self._tie(unit_losses(*arguments))
            else:
                store_targets(*arguments)

    def close(self) -> None:
        self._store.close()

    @property
    def unpruned(self) -> nn.Module:
        return self.model

    def _scores_for(self, share: float) -> tuple[Tensor, float]:
        return choose(self.structure.groups, self.structure.flops, self._scores, share)

    def thresholds(self) -> list[float]:
        least = max(self.structure.least_flops, 1e-3)
        shares = (least ** (step / _SIZES) for step in range(_SIZES + 1))
        groups, flops = self.structure.groups, self.structure.flops
        choices = (
            choose(groups, flops, self._scores, share, fills_up=False)[1] for share in shares
        )
        return self._aim or sorted({*choices, float(self._scores.min())})

    def _kept(self, scores: Tensor, threshold: float | None) -> dict[Group, Tensor]:
        groups, scores = self._whole.groups, torch.cat([scores, scores.new_full((1,), ALWAYS)])
        kept = scores[self._index] >= (-math.inf if threshold is None else threshold)
        return dict(zip(groups, kept.split([group.size for group in groups]), strict=True))

    def _pruned(
        self, kept: Mapping[Group, Tensor]
    ) -> tuple[nn.Module, dict[str, str], dict[Axis, Tensor]]:
        """Return the model, which shares tensors with the original, its modules' new paths, and the
        entries that stayed."""
        model = light_copy(self.model)
        before, change = dict(model.named_modules()), removal(model, [*kept], kept.values())
        after = {module: path for path, module in change.apply(model).named_modules()}
        _uniform.describe(model, self._knobs or (), kept)
        return model, {path: after[m] for path, m in before.items() if m in after}, change.entries

    def _with_share(self, share: float) -> nn.Module:
        """Return a model of that size, without a refit."""
        return self._pruned(self._kept(*self._scores_for(share)))[0]

    def shapes_at(self, threshold: float | None) -> nn.Module:
        return self._pruned(self._kept(self._scores, threshold))[0]

    def _refit(self, kept: Mapping[Group, Tensor]) -> nn.Module:
        model, paths, entries = self._pruned(kept)
        if not all(units.all() for units in kept.values()):
            model.apply(open_attention)
            readers, batches = self._readers, self._rows.fitted
            with self._bar("refitting", sum(reader.path in paths for reader in readers)) as bar:
                refit(model, readers, paths, entries, batches, self._store, bar.update)
            model.apply(close_attention)
        return model

    def keeping(self, chosen: Mapping[Group, Tensor]) -> nn.Module | None:
        """Return the refitted model with the units that gates chose, in place of `prepare`.

        It is None if these rows lead to other groups than the gates have.
        """
        by_label = {(group.label, group.size): units for group, units in chosen.items()}
        kept = {
            group: by_label.pop(
                (group.label, group.size), torch.ones(group.size, dtype=torch.bool, device="cpu")
            )
            for group in self._whole.groups
        }
        if by_label:
            return None
        self._measure(scores_units=False)
        return copy_of(self._refit(kept))

    def at(self, threshold: float | None) -> nn.Module:
        key = -math.inf if threshold is None else threshold
        if key not in self._refitted:
            model = self._refit(self._kept(self._scores, threshold))
            # A bisection ends with one of its last two trials on either side.
            self._refitted = dict([*self._refitted.items()][-2:]) | {key: model}
        return self._refitted[key]

    def for_inference(self, small: nn.Module) -> nn.Module:
        self._refitted.clear()
        return copy_of(small)

    def distance(self, small: nn.Module) -> float:
        return distance(small, self.model, self._rows.held_out)

    def distilled(
        self,
        small: nn.Module,
        threshold: float | None,
        options: Mapping[str, Inputs],
        batch_size: int,
    ) -> nn.Module:
        """Return the trained model if it is nearer to the original, and else the given one."""
        _, paths, entries = self._pruned(self._kept(self._scores, threshold))
        states = []
        for block in (path for run in self._whole.groups for path in run.blocks if path in paths):
            last = next((r for r in reversed(self._readers) if is_within(r.path, block)), None)
            kept = last and entries.get(Axis(last.path, "weight", 1 - last.input_axis))
            dim = -1 if last is None else channel_dim(self.model.get_submodule(last.path))
            states.append(HiddenState(block, paths[block], dim, cast(Tensor | None, kept)))
        if not self.structure.has_attention:
            options = {**options, "lr": _DISTILLING_RATE * options["lr"]}
        step_rows = min(batch_size, _STEP_ROWS)
        trained = distilled(small, self.model, states, self._rows.fitted, options, step_rows)
        return min(small, trained, key=self.distance)

    def warn_of_overfitting(self, small: nn.Module, unseen: float) -> None:
        fitted, rows = self._rows.fitted, sum(self._rows.fitted.sizes)
        batches = [
            fitted[len(fitted) * k // 3 + len(fitted) // 6] for k in range(min(3, len(fitted)))
        ]
        if unseen > (
            _OF_FEW_ROWS if rows < _FEW_ROWS else _HARMLESS_DISTANCE
        ) and unseen > _MOST_OVERFITTING * (seen := distance(small, self.model, batches)):
            warn(
                f"the {rows:,} calibration rows are too few for this model: its distance from the "
                f"original is {seen:.2g} on them and {unseen:.2g} on others; pass more rows"
            )
