"""The dense stack away from the uci workload: along each axis, and at the corners."""

import pytest
import torch

from bench.stacks import Stacks, draw

# Rows stop at 4,096: at 8,192 the compiled contender of torch 2.13 fails its check, by 4 to 20%.
LAYERS = 3
CENTRE = {"width": 100, "rows": 128, "samples": 5, "density": 0.3}
AXES = {
    "width": (8, 32, 256, 1024),
    "rows": (2, 8, 32, 1024, 4096),
    "samples": (1, 20),
    "density": (0.05, 0.6, 1.0),
}
# With every mask on there is nothing to skip, and with one sample nothing to share.
CORNERS = (8, 4096, 5), (100, 2, 50), (100, 8, 20), (1024, 8, 5), (1024, 1024, 1)
POINTS = [CENTRE, *(CENTRE | {axis: value} for axis, values in AXES.items() for value in values)]
POINTS += [dict(zip(CENTRE, (*corner, 1.0), strict=True)) for corner in CORNERS]


@pytest.mark.parametrize("point", POINTS, ids=lambda point: "-".join(map(str, point.values())))
def test_sweep(race, threads, point):
    width, rows, samples, density = point.values()

    def masks():
        order = torch.rand(samples, LAYERS, width).argsort(-1)
        return (order < max(round(density * width), 1)).float()

    count = min(max(10**8 // (samples * rows * width**2), 1), 10)
    inputs = [[draw(masks()) for _ in range(count)] for _ in range(11)]
    contenders = Stacks(rows, inputs[0][0][0].shape).contenders(inputs[0])
    race(f"sweep {[*point.values()]}", contenders, inputs, point=point)
