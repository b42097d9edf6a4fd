"""The README's three examples, as they stand there."""

import copy

import pandas as pd
import torch
from torch import nn

import fastsb
from bench.jobs import Fitter, assert_learn_alike, on_one_and_all_threads, readme_data
from bench.rivals import layers, pruning, tables
from fastsb.training import GaussianLikelihood, fit


def rmse(predicted, y):
    return float(
        (torch.as_tensor(predicted).detach().flatten() - y.flatten()).square().mean().sqrt()
    )


@on_one_and_all_threads
def test_readme_layer(race, threads, worker, compiled):
    net = nn.Sequential(nn.Linear(8, 64), fastsb.nn.AdaptiveDepthMLP(64), nn.Linear(64, 1))
    ours = Fitter(net, *readme_data(), epochs=30)
    contenders = {"fastsb": ours, "JAX": ours.in_jax(worker(threads))} | ours.best_pytorch(compiled)
    job = f"A layer that infers its depth, here {ours.depth}"
    assert_learn_alike(race("readme", job, contenders, seconds=4), nats=0.3)


@on_one_and_all_threads
def test_readme_table(race, threads):
    x, y = readme_data()
    train, new = (x[:500].numpy(), y[:500, 0].numpy()), x[-3:].numpy()

    def ours():
        model = fastsb.SBRegressor(random_state=0).fit(*train)
        assert model.predict_interval(new).shape == (3, 2)
        return model

    depth = ours().depth_

    def theirs():
        model = tables.Estimator(steps=1400, width=64, depth=depth)  # as that fit's longest run
        model.fit(pd.DataFrame(train[0]), train[1])
        assert model.predict_interval(pd.DataFrame(new)).shape == (3, 2)
        return model

    rival = "Its longest run alone, in PyTorch"
    models = race("readme", "A table, with 90% intervals", {"fastsb": ours, rival: theirs})
    error = rmse(models[rival].predict(pd.DataFrame(x[500:].numpy())), y[500:])
    assert rmse(models["fastsb"].predict(x[500:].numpy()), y[500:]) < 1.2 * error < y.std()


@on_one_and_all_threads
def test_readme_shrinking(race, threads):
    x, y = readme_data()
    start = nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 1))
    train, held_out = (x[:1500], y[:1500]), (x[1500:], y[1500:])

    def ours():
        big = copy.deepcopy(start)
        fit(big, GaussianLikelihood(), *train, epochs=30, progress=False)
        small = fastsb.compress(big, calibration=train[0], max_flops=0.25)
        return rmse(small(held_out[0]), held_out[1])

    def trained(model, lr):
        objective = layers.Objective(model)
        batches = layers.ShuffledBatches(*train)
        layers.train(objective, objective.parameters(), batches, epochs=30, lr=lr)
        return model

    def theirs():
        big = trained(layers.plain(start), lr=0.01)
        small = trained(pruning.pruned(big, 0.25), lr=0.002)
        return rmse(small(held_out[0]), held_out[1])

    contenders = {"fastsb": ours, "Pruning by magnitude and fine-tuning, in PyTorch": theirs}
    errors = race("readme", "A network trained and shrunk to a quarter", contenders)
    assert max(errors.values()) < 0.6 * y.std(), errors
