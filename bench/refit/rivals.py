"""Other ways to shrink a transformer without labels or training."""

import copy

import torch
import torch_pruning
from torch import nn

from fastsb._structure import Removal, flop_rows
from fastsb.compression._calibrated._distance import distance
from fastsb.compression._finding import find_structure
from fastsb.compression._hooks import light_copy, without_units
from fastsb.nn import Inputs, split_rows


def best_blocks_dropped(model: nn.Module, blocks: str, count: int, x: Inputs) -> nn.Module:
    """Drop, one at a time, the block of that list without which the outputs move least."""
    small = model
    for _ in range(count):
        paths = (f"{blocks}.{k}" for k in range(len(small.get_submodule(blocks))))
        trials = (Removal({}, {}, [path]).apply(light_copy(small)) for path in paths)
        small = min(trials, key=lambda trial: distance(trial, model, split_rows(x, 16)))
    return small


def torch_pruned(model: nn.Module, share: float, x: Inputs) -> nn.Module:
    """Prune a DistilBERT's heads and feed-forward units by magnitude, with Torch-Pruning."""
    small = copy.deepcopy(model)
    layers = small.distilbert.transformer.layer
    projections = [getattr(layer.attention, f"{part}_lin") for layer in layers for part in "qkv"]
    pruned = {*projections, *(layer.ffn.lin1 for layer in layers)}
    torch_pruning.pruner.BasePruner(
        small,
        flop_rows(x),
        torch_pruning.importance.GroupMagnitudeImportance(),
        pruning_ratio=1 - share,
        num_heads=dict.fromkeys(projections, small.config.n_heads),
        prune_head_dims=False,
        prune_num_heads=True,
        head_pruning_ratio=1 - share,
        ignored_layers=[m for m in small.modules() if isinstance(m, nn.Linear) and m not in pruned],
        output_transform=lambda output: output.logits,
    ).step()
    for attention in (layer.attention for layer in layers):
        attention.dim = attention.q_lin.out_features
        attention.n_heads = attention.dim // attention.attention_head_size
    return small.eval()


@torch.no_grad()
def magnitude_pruned(model: nn.Module, share: float, x: Inputs) -> nn.Module:
    """Keep that share of each layer's heads and units, by the norm of all their weights.

    Torch-Pruning cannot follow GPT-2's layers, so this takes the groups from fastsb.
    """
    groups = find_structure(model, flop_rows(x), width=True, depth=False, skipped=()).groups
    kept = []
    for group in groups:
        norms = torch.zeros(group.size)
        for (path, name, dim), units in group.axes.items():
            values = getattr(model.get_submodule(path), name).movedim(dim, 0)
            norms.index_add_(0, units, values.reshape(len(units), -1).square().sum(1))
        kept.append(norms.argsort(descending=True).argsort() < round(share * group.size))
    return without_units(light_copy(model), groups, kept)
