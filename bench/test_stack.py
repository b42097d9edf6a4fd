"""The stack, forward and backward, with gradients for the input, the masks and every parameter."""

import statistics

import pytest
import torch

import fastsb.functional as SF
from bench import workloads
from bench.workloads import relative_error
from fastsb.experiments import _eager

# width, rows, masks, inputs in a round, rounds
WORKLOADS = {
    "tiny": (20, 200, "standard", 40, 31),
    "uci": (100, 128, "standard", 20, 31),
    "wide": (512, 256, "standard", 2, 15),
    "uci, every mask on": (100, 128, "dense", 20, 21),
    "uci, trained masks": (100, 128, "trained", 20, 21),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_stack(race, threads, name):
    width, rows, kind, count, rounds = WORKLOADS[name]

    def draw():
        z = workloads.masks(kind, width)
        return z.requires_grad_(), workloads.depths(z)

    inputs = [[draw() for _ in range(count)] for _ in range(rounds)]
    h = torch.randn(rows, width, requires_grad=True)
    packed = [p.requires_grad_() for p in workloads.parameters(inputs[0][0][0].shape[1], width)]
    layers = _eager.unpack(*packed)
    grad = torch.randn(workloads.SAMPLES, rows, width)
    grad_by_row = grad.transpose(0, 1).contiguous()  # each contender gets its own layout

    def ours(draw):
        out = SF.masked_residual_stack(h, draw[0], *packed)
        return out, torch.autograd.grad(out, [h, draw[0], *packed], grad)

    def theirs(stack):
        def run(draw):
            z, depths = draw
            used = layers[: max(depths)]
            out = stack(h, z, used) if stack else _eager.loop(h, z, used, depths)
            leaves = [h, z, *(p for layer in used for p in layer)]
            grads = torch.autograd.grad(out, leaves, grad_by_row if stack else grad)
            return out.transpose(0, 1) if stack else out, grads

        return run

    contenders = {
        "loop": theirs(None),
        "batched": theirs(_eager.batched),
        "compiled": theirs(torch.compile(_eager.batched, fullgraph=True, dynamic=False)),
    }
    # One draw of each depth is verified, which also compiles everything before the timing.
    for value in {max(value[1]): value for block in inputs for value in block}.values():
        out, (dh, dz, *dparams) = ours(value)
        for contender in contenders.values():
            expected, (eh, ez, *eparams) = contender(value)
            assert relative_error(out, expected) < 1e-5
            pairs = [(dh, eh), (dz, ez * (value[0] != 0))]
            pairs += [(dparams[i][: max(value[1])], torch.stack(eparams[i::4])) for i in range(4)]
            # One pre-activation within rounding of the LeakyReLU's kink moves a gradient this much.
            assert max(relative_error(*pair) for pair in pairs) < 1e-2

    flops = statistics.mean(3 * workloads.live_flops(z, rows) for b in inputs for z, _ in b)
    saved = {
        "fastsb": [
            workloads.saved_bytes(SF.masked_residual_stack, h, z, *packed) for z, _ in inputs[0]
        ],
        "batched": [
            workloads.saved_bytes(_eager.batched, h, z, layers[: max(d)]) for z, d in inputs[0]
        ],
    }
    saved = {key: statistics.mean(sizes) for key, sizes in saved.items()}
    race(name, {**contenders, "fastsb": ours}, inputs, flops=flops, saved=saved)
