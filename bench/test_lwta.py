"""Training steps of the SB-LWTA networks, on random images of MNIST's shape."""

import functools

import pytest
import torch

from bench.jobs import LAYOUTS, Fitter, fastest, images
from bench.rivals import layers, lwta
from fastsb.models import LeNet5, LeNet300

BATCH, ROWS, TEMPERATURE, KL_WEIGHT = 250, 55_000, 0.7, 0.2
TINY_LR = 1e-7  # The weights hardly move, so that every step has the same mean loss.


@pytest.mark.parametrize(
    ("name", "build", "steps"),
    [("LeNet-300-100", LeNet300, 100), ("LeNet-5", LeNet5, 12)],
    ids=["LeNet300", "LeNet5"],
)
def test_lwta_step(race, compiled, name, build, steps):
    model, (x, y) = build(), images(BATCH * steps)
    options = {"lr": TINY_LR, "kl_weight": KL_WEIGHT, "temperature": (TEMPERATURE, TEMPERATURE)}
    options |= {"epochs": 1, "batch_size": BATCH, "dataset_size": ROWS, "kl_warmup": 0.0}
    fitter = Fitter(model, x, y, likelihood="Categorical", **options)
    scalars = torch.tensor(TEMPERATURE), torch.tensor(KL_WEIGHT / ROWS)

    def ours():
        return fitter() + KL_WEIGHT / ROWS * fitter.history.winner_kl[-1]

    def theirs(layout, prepare=lambda module: module, rows=None):
        eager = lwta.Eager(model)
        network, batches = prepare(eager), layers.ShuffledBatches(x[:rows], y[:rows], BATCH)

        def loss(x, y):
            return network(x.to(memory_format=layout), y, *scalars)

        loss(*next(iter(batches))).backward()
        parameters = [*eager.parameters()]
        run = functools.partial(layers.train, loss, parameters, batches, epochs=1, lr=TINY_LR)
        run.layout = layout
        return run

    layout = fastest((theirs(layout, rows=BATCH) for layout in LAYOUTS), calls=2).layout
    contenders = {
        "fastsb": ours,
        "The best PyTorch / eager": theirs(layout),
        "The best PyTorch / compiled": theirs(layout, compiled),
    }
    losses = race("training", f"An SB-LWTA step of {name}", contenders, per=steps)
    assert [*losses.values()] == pytest.approx([losses["fastsb"]] * 3, rel=0.05)
