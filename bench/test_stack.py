"""The dense stack in a loop of one's own: forward, and the gradients of every argument."""

import collections
import functools

import pytest
import torch

import fastsb.functional as SF
from bench import workloads
from bench.jobs import on_one_and_all_threads
from bench.workloads import relative_error
from fastsb.experiments import _eager

WORKLOADS = {"tiny": (20, 200), "uci": (100, 128)}  # The numbers are the width and the rows.
DRAWS = 30


def common_draws(width):
    """Return masks and their depths. A rare depth is left out, as each is compiled by itself."""
    masks = [workloads.masks(width).requires_grad_() for _ in range(10 * DRAWS)]
    draws = [(z, workloads.depths(z)) for z in masks]
    counts = collections.Counter(max(depths) for _, depths in draws)
    return [draw for draw in draws if counts[max(draw[1])] >= 0.15 * len(draws)][:DRAWS]


@on_one_and_all_threads
@pytest.mark.parametrize("name", WORKLOADS)
def test_stack(race, threads, compiled, name):
    (width, rows), samples = WORKLOADS[name], workloads.SAMPLES
    h, grad = torch.randn(rows, width, requires_grad=True), torch.randn(samples, rows, width)
    packed = [p.requires_grad_() for p in workloads.parameters(len(workloads.KEEP), width)]
    layers, draws = _eager.unpack(*packed), common_draws(width)
    grad_by_row = grad.transpose(0, 1).contiguous()

    def ours(z, _):
        out = SF.masked_residual_stack(h, z, *packed)
        return out, torch.autograd.grad(out, (h, z, *packed), grad)

    def theirs(stack, z, depths):
        used = layers[: max(depths)]
        leaves = [h, z, *(p for layer in used for p in layer)]
        if stack is None:
            out = _eager.loop(h, z, used, depths)
            return out, torch.autograd.grad(out, leaves, grad)
        out = stack(h, z, used)
        return out.transpose(0, 1), torch.autograd.grad(out, leaves, grad_by_row)

    stacks = {"loop": None, "batched": _eager.batched, "compiled": compiled(_eager.batched)}
    steps = {f"The best PyTorch / {k}": functools.partial(theirs, v) for k, v in stacks.items()}
    for depth, (z, depths) in {max(draw[1]): draw for draw in draws}.items():
        out, (grad_h, grad_z, *grads) = ours(z, depths)
        for step in steps.values():
            expected, (expected_h, expected_z, *others) = step(z, depths)
            assert relative_error(out, expected) < 1e-5
            pairs = [(grad_h, expected_h), (grad_z, expected_z * (z != 0))]
            pairs += [(grads[i][:depth], torch.stack(others[i::4])) for i in range(4)]
            # A pre-activation within rounding of LeakyReLU's kink moves a gradient this much.
            assert max(relative_error(*pair) for pair in pairs) < 1e-2

    def every_draw(step):
        for draw in draws:
            step(*draw)

    contenders = {
        k: functools.partial(every_draw, v) for k, v in (steps | {"fastsb": ours}).items()
    }
    job = f'The stack in a loop of one\'s own, "{name}"'
    race("training", job, contenders, per=len(draws), seconds=3)
