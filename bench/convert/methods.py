"""Ways to reach a share of the FLOPs. Each trains on the same rows, once, through `fit`."""

import copy
import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import torch_pruning
from torch import Tensor, nn

import fastsb
from bench.convert.tasks import Pair, Task, rows_of
from fastsb._structure import count_flops
from fastsb.compression import Tuning, fine_tuned
from fastsb.nn import take_rows
from fastsb.training import CategoricalLikelihood, LabelledRows

_ROUNDS, _PRUNING_SHARE = 4, 0.6  # of gradual pruning, which ends when fastsb's does
_GRADIENT_ROWS, _BISECTIONS = 1024, 8


def converted(task: Task, model: nn.Module, rows: Pair, share: float, **options: Any) -> nn.Module:
    gated = fastsb.convert(model, rows[0], max_flops=share)
    task.train(gated, rows, **options)
    train, validation = task.split()
    return fastsb.compress(
        gated, validation, train=train, budget=None, **task.tuning(options["seed"])
    )


def tuned_as_ours(task: Task, small: nn.Module, folder: Path, *, lr: float, seed: int) -> nn.Module:
    """A baseline's result, after the fine-tuning that `compress` gives a converted model."""
    likelihood, teacher = CategoricalLikelihood(), task.trained(folder)
    train, validation = (LabelledRows("rows", p, small.eval(), likelihood) for p in task.split())
    teaches = validation.score(teacher).error < validation.score(small).error
    tuning = Tuning(train, {"lr": lr, **task.tuning(seed)})
    tuned = fine_tuned(small, tuning, teacher if teaches else None, distils=teaches)
    return min(small, tuned, key=lambda model: validation.score(model)[:2])


def top_layers(task: Task, model: Any, rows: Pair, share: float, **options: Any) -> nn.Module:
    """Drops them from a BERT, and keeps at least that share of its layers."""
    layers = model.bert.encoder.layer
    del layers[math.ceil(share * len(layers)) :]
    task.train(model, rows, **options)
    return model


def _pruned(model: Any, x: Tensor, ratio: float, criterion: str, scope: str) -> nn.Module:
    small = copy.deepcopy(model)
    kinds = torch_pruning.importance
    importance = (
        kinds.GroupTaylorImportance if criterion == "Taylor" else kinds.GroupMagnitudeImportance
    )
    pruner = torch_pruning.pruner.BasePruner(
        small,
        x,
        importance(),
        pruning_ratio=ratio,
        global_pruning=scope == "global",
        ignored_layers=[small.fc],
        round_to=8,
    )
    for own, other in zip(small.parameters(), model.parameters(), strict=True):
        own.grad = None if other.grad is None else other.grad.clone()
    pruner.step()
    return small


def _pruned_to(model: nn.Module, rows: Pair, flops: float, criterion: str, scope: str) -> nn.Module:
    """By the least ratio that leaves at most so many FLOPs."""
    x, low, high, best = take_rows(rows[0], slice(2)), 0.0, 1.0, model
    model.eval().zero_grad()
    if criterion == "Taylor":
        for part in torch.arange(_GRADIENT_ROWS).split(128):
            F.cross_entropy(model(rows[0][part]), rows[1][part]).backward()
    for _ in range(_BISECTIONS):
        small = _pruned(model, x, ratio := (low + high) / 2, criterion, scope)
        low, high, best = (
            (low, ratio, small) if count_flops(small, x) <= flops else (ratio, high, best)
        )
    best.zero_grad()
    return best


def torch_pruned(
    task: Task,
    model: nn.Module,
    rows: Pair,
    share: float,
    *,
    criterion: str,
    scope: str,
    gradual: bool,
    **options: Any,
) -> nn.Module:
    """Gradual pruning trains at the full rate between its rounds, and decays it after the last."""
    whole, rounds = count_flops(model, rows[0][:2]), _ROUNDS if gradual else 1
    each = int(len(rows[1]) * _PRUNING_SHARE / (_ROUNDS - 1))
    for done in range(1, rounds + 1):
        model = _pruned_to(model, rows, whole * share ** (done / rounds), criterion, scope)
        if done < rounds:
            task.train(model, rows_of(rows, slice(each)), schedule="constant", **options)
            rows = rows_of(rows, slice(each, None))
    task.train(model, rows, **options)
    return model
