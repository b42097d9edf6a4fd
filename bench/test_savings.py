"""The four savings, switched on one after another.

A mask just above the cutoff has to be computed, and changes the result by next to nothing. So the
kernels lose a saving without a switch of their own.
"""

import pytest
import torch

from bench import workloads
from bench.stacks import Stacks, draw
from bench.test_stack import WORKLOADS
from fastsb.experiments import _eager


def forms(z):
    """The same structure with every layer live, with every unit live to its depth, and as it is."""
    faint = z.clamp(min=2 * workloads.CUTOFF)
    reached = torch.arange(z.shape[1]) < torch.tensor(workloads.depths(z))[:, None]
    return draw(faint), draw(faint * reached[..., None]), draw(z)


def unshared(h, masks, layers):
    h = h[:, None].repeat(1, len(masks), 1)
    for z, layer in zip(masks.unbind(1), layers, strict=True):
        h = _eager.block(h, z, layer)
    return h


@pytest.mark.parametrize("name", ["uci", "wide"])
def test_savings(race, threads, name):
    width, rows, kind, count, rounds = WORKLOADS[name]
    inputs = [[forms(workloads.masks(kind, width)) for _ in range(count)] for _ in range(rounds)]
    stacks = Stacks(rows, inputs[0][0][0][0].shape)
    eager, copies = stacks.theirs(unshared), stacks.h.detach().repeat(workloads.SAMPLES, 1, 1)
    copies.requires_grad_()

    steps = {
        "none": lambda each: eager(each[0]),
        "fusion": lambda each: stacks.ours(each[0], copies),
        "depth truncation": lambda each: stacks.ours(each[1], copies),
        "unit compaction": lambda each: stacks.ours(each[2], copies),
        "fastsb": lambda each: stacks.ours(each[2]),
    }
    *results, exact = (step(inputs[0][0])[0] for step in steps.values())
    assert max(workloads.relative_error(out, exact) for out in results) < 1e-3
    race(f"savings {name}", steps, inputs)
