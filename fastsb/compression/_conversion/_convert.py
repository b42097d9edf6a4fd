"""`convert`."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from fastsb import _checks
from fastsb.compression._conversion._blocks import find_blocks
from fastsb.compression._conversion._channels import find_channels
from fastsb.compression._conversion._cost import FlopModel
from fastsb.compression._conversion._gates import Gates
from fastsb.compression._conversion._groups import Group, is_within
from fastsb.compression._conversion._heads import find_heads, is_attention
from fastsb.compression._conversion._model import ConversionReport, GatedModel
from fastsb.compression._conversion._tracing import trace
from fastsb.compression._conversion._verification import Verifier, same_outputs
from fastsb.compression._flops import flop_rows
from fastsb.nn import VariationalModule, copy_of, float_copy, unwrapped
from fastsb.training import as_inputs

_LR, _LR_WITH_ATTENTION = 2e-3, 1e-4


def _check_convertible(model: nn.Module) -> None:
    for path, module in model.named_modules():
        where = f"the {type(module).__name__} at {path or 'the top'}"
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError(
                f"model must be made of Python modules, and {where} is TorchScript, which cannot "
                "be traced; pass the module that it was made from"
            )
        if isinstance(module, VariationalModule):
            raise TypeError(
                f"model must have no gates or sticks yet, and has {where}; train it and pass it "
                "to fastsb.compress, whose result can be converted"
            )
        if any(is_lazy(p) or p.is_meta for p in module.parameters(recurse=False)):
            raise ValueError(f"model must have its weights, and {where} has none; load them first")


def _skipped_paths(model: nn.Module, skip: Any) -> Iterator[str]:
    paths = {module: path for path, module in model.named_modules()}
    for each in [skip] if isinstance(skip, str | nn.Module) else skip:
        if not isinstance(each, str | nn.Module) or each not in (*paths, *paths.values()):
            got = repr(each) if isinstance(each, str) else f"a {type(each).__name__}"
            raise ValueError(
                f"skip must list modules of the model or their names, got {got}, which is neither; "
                "see model.named_modules()"
            )
        yield each if isinstance(each, str) else paths[each]


def _objection(group: Group, model: nn.Module, skipped: list[str]) -> str | None:
    owners = collections.Counter(p for m in model.modules() for p in m.parameters(recurse=False))
    for path in group.paths:
        if any(is_within(path, outer) for outer in skipped):
            return f"{path} is in skip"
        layer = model.get_submodule(path)
        weight: Any = None if group.blocks else layer.weight
        if weight is not None and owners.get(weight) != 1:
            return f"the weight of {path} is shared, or computed from others"
    return "there is only one" if group.size <= group.fewest else None


def _find_groups(
    verifier: Verifier, *, width: bool, depth: bool, skipped: list[str]
) -> tuple[list[Group], dict[str, str]]:
    model, calls = verifier.model, verifier.calls
    groups, left = find_heads(model, calls) if width else ([], {})
    if width:
        taken = {axis for group in groups for axis in group.axes}
        channels, reasons = find_channels(model, verifier.example, calls, taken)
        groups, left = channels + groups, reasons | left
    groups += find_blocks(model, calls, skipped) if depth else []
    refused = {g: reason for g in groups if (reason := _objection(g, model, skipped))}
    refused.update(verifier.faults([group for group in groups if group not in refused]))
    left |= {group.label: reason for group, reason in refused.items()}
    return [group for group in groups if group not in refused], left


def _check_groups(model: nn.Module, groups: list[Group], left: dict[str, str]) -> None:
    if not groups:
        reasons = "".join(f"\n  {label}: {reason}" for label, reason in left.items())
        raise ValueError(
            f"the {type(model).__name__} has nothing to gate. It needs linear or convolutional "
            f"modules that feed each other, attention heads, or residual blocks that are modules; "
            f"write its layers as such, or skip less{reasons}"
        )


def convert(
    model: nn.Module,
    example: Any,
    *,
    max_flops: float | None = None,
    width: bool = True,
    depth: bool = True,
    skip: Iterable[str | nn.Module] = (),
) -> GatedModel:
    """A copy of a trained model that learns what it can do without. Print its `.report`.

    It computes the same in eval() until you train it, with `fit` or any loop with `kl_loss`. Its
    gates close during the first 60% of the run, and `compress` then removes what is behind them.
    A loop of your own counts as 500 steps, unless a `DepthScheduler` tells its length.

    Args:
        model: Any module. It is not changed.
        example: A batch of inputs as in `fit`, of a typical size: the FLOPs are counted on it.
        max_flops: The share of the FLOPs to keep. Without it, only the units that barely affect
            the loss close, and `compress` removes as many more as its budget allows.
        width: Gate groups of coupled channels, feed-forward units and attention heads.
        depth: Gate runs of residual blocks, which are removed from the last.
        skip: Modules, or their names, whose shapes must stay as they are.

    Examples:
        >>> from torch import nn
        >>> from fastsb.training import CategoricalLikelihood, fit
        >>> model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 3))
        >>> x, y = torch.randn(1000, 20), torch.randint(3, (1000,))
        >>> gated = fastsb.convert(model, x[:8], max_flops=0.5)
        >>> history = fit(gated, CategoricalLikelihood(), x, y, epochs=5)
        >>> fastsb.compress(gated, (x, y), budget=None)[0].out_features <= 32
        True
    """
    _checks.module("model", model)
    width, depth = _checks.boolean("width", width), _checks.boolean("depth", depth)
    max_flops = _checks.share("max_flops", max_flops)
    _check_convertible(model := unwrapped(model))
    skipped = [*_skipped_paths(model, skip)]
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        original = float_copy(model).cpu()
        example = flop_rows(as_inputs("example", example, original))
        verifier = Verifier(original, example, trace(original, example))
        if not same_outputs(original, original, example):
            raise ValueError(
                f"the {type(model).__name__} must give the same finite outputs twice in eval(), "
                "and does not; turn off what is random in it, and check the example"
            )
        groups, left = _find_groups(verifier, width=width, depth=depth, skipped=skipped)
        _check_groups(model, groups, left)
        gates = Gates(groups, FlopModel(original, verifier.calls, groups), max_flops)
        least = gates.flops(
            torch.cat([torch.arange(g.size, device="cpu") < g.step * g.fewest for g in groups])
        )
        if max_flops is not None and max_flops < least:
            raise ValueError(
                f"max_flops must be at least {least:.3g}, which is left with every gate closed, "
                f"got {max_flops:g}; raise it, or gate more of the model"
            )
        lr = _LR_WITH_ATTENTION if any(map(is_attention, model.modules())) else _LR
        gates._fit_defaults = {"num_samples": 1, "lr": lr}
        sizes = collections.Counter[str]()
        for group in groups:
            sizes[group.label] += group.size
        gates.to(next(model.parameters()).device)
        return GatedModel(copy_of(model), gates, ConversionReport(dict(sizes), left), original)
