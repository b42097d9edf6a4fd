"""The dense stack's workloads."""

import statistics

import pytest
import torch

import fastsb.functional as SF
from bench import workloads
from bench.stacks import Stacks, draw
from fastsb.experiments import _eager

# width, rows, masks, inputs in a round, rounds
WORKLOADS = {
    "tiny": (20, 200, "standard", 40, 31),
    "uci": (100, 128, "standard", 20, 31),
    "wide": (512, 256, "standard", 2, 15),
    "uci, every mask on": (100, 128, "dense", 20, 21),
    "uci, trained masks": (100, 128, "trained", 20, 21),
}
BLOCKS = {
    "ReLU": {"activation": "relu"},
    "GELU": {"activation": "gelu"},
    "SiLU": {"activation": "silu"},
    "layer norm": {"layer_norm": True},
    "layer norm and GELU, no batch norm": {"activation": "gelu", "layer_norm": True, "norm": False},
}


@pytest.mark.parametrize("name", BLOCKS)
def test_other_blocks(race, threads, name):
    width, rows, kind, count, rounds = WORKLOADS["uci"]
    inputs = [[draw(workloads.masks(kind, width)) for _ in range(count)] for _ in range(rounds)]
    draws = [value for block in inputs for value in block]
    stacks = Stacks(rows, draws[0][0].shape, **BLOCKS[name])
    race(f"uci, {name}", stacks.contenders(draws), inputs, **stacks.work(draws))


@pytest.mark.parametrize("name", WORKLOADS)
def test_stack(race, threads, name):
    width, rows, kind, count, rounds = WORKLOADS[name]
    inputs = [[draw(workloads.masks(kind, width)) for _ in range(count)] for _ in range(rounds)]
    draws = [value for block in inputs for value in block]
    stacks = Stacks(rows, draws[0][0].shape)
    saved = {
        "fastsb": [
            workloads.saved_bytes(SF.masked_residual_stack, stacks.h, z, *stacks.packed)
            for z, _ in inputs[0]
        ],
        "batched": [
            workloads.saved_bytes(_eager.batched, stacks.h, z, stacks.layers[: max(depths)])
            for z, depths in inputs[0]
        ],
    }
    saved = {key: statistics.mean(sizes) for key, sizes in saved.items()}
    contenders = stacks.contenders(draws)

    def on_one_thread(value):
        torch.set_num_threads(1)
        contenders["fastsb"](value)
        torch.set_num_threads(threads)

    if name == "wide" and threads > 1:  # in the same race, so that drift does not pass for scaling
        contenders["one thread"] = on_one_thread
    race(name, contenders, inputs, saved=saved, **stacks.work(draws))
