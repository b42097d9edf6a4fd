"""`convert`."""

import collections
from collections.abc import Iterable

import torch
from torch import nn

from fastsb import _checks
from fastsb._structure import flop_rows, outputs_of
from fastsb.compression._finding import Structure, check_convertible, find_structure, skipped_paths
from fastsb.compression._gated_model import ConversionReport, GatedModel
from fastsb.compression._gates import Gates
from fastsb.io import check_storable
from fastsb.nn import Inputs, copy_inputs, copy_of, float_copy, unwrapped
from fastsb.training import as_inputs, likelihood_name, note_likelihood

LR, _LR_WITH_ATTENTION = 2e-3, 1e-4


def default_lr(structure: Structure) -> float:
    return _LR_WITH_ATTENTION if structure.has_attention else LR


def _with_gates(
    model: nn.Module,
    original: nn.Module,
    example: Inputs,
    structure: Structure,
    max_flops: float | None,
) -> GatedModel:
    """Put gates on `model`, of which `original` is a float32 copy on the CPU."""
    gates = Gates(structure.groups, structure.flops, max_flops).to(next(model.parameters()).device)
    gates._fit_defaults = {
        "num_samples": 1,
        "lr": default_lr(structure),
    }
    sizes = collections.Counter[str]()
    for group in structure.groups:
        sizes[group.label] += group.size
    report = ConversionReport(dict(sizes), structure.left, 1 - structure.least_flops)
    gated = GatedModel(model, gates, report, original)
    gated._example = copy_inputs(example)
    gated._has_several_outputs = (
        sum(t.is_floating_point() for t in outputs_of(original, example)) > 1
    )
    note_likelihood(gated, likelihood_name(model))
    return gated


def convert(
    model: nn.Module,
    example: Inputs,
    *,
    max_flops: float | None = None,
    width: bool = True,
    depth: bool = True,
    skip: Iterable[str | nn.Module] = (),
) -> GatedModel:
    """A copy of a trained model that learns what it can do without. Print its `.report`.

    It computes the same in eval() until you train it, with `fit` or any loop with `kl_loss`. Its
    gates close during the first 60% of the run, and `compress` then removes what is behind them.
    A loop of your own counts as 500 steps, unless a `DepthScheduler` tells its length. An output
    that your loss does not use is trained to stay as it was.

    Args:
        model: Any module. It is not changed.
        example: A batch of inputs as in `fit`, of a typical size. The copy keeps its first three
            rows, on which the FLOPs are counted.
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
        >>> fastsb.compress(gated)[0].out_features
        32
    """
    _checks.module("model", model)
    width, depth = _checks.boolean("width", width), _checks.boolean("depth", depth)
    max_flops = _checks.share("max_flops", max_flops)
    check_convertible(model := unwrapped(model))
    check_storable(model)
    skipped = skipped_paths(model, skip)
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        original = float_copy(model).cpu()
        example = flop_rows(as_inputs("example", example, original))
        structure = find_structure(original, example, width=width, depth=depth, skipped=skipped)
        structure.check_share(max_flops)
        return _with_gates(copy_of(model), original, example, structure, max_flops)
