"""What a user may have stored with release 0.2.0 and could not with 0.1.0, and the calls for it.

With that release installed, `python -m tests.compatibility.stored_a1b54ba FOLDER` writes the
fixtures. They are never written again, so a change to this file must leave them valid. The release
reads model file 3 but writes 5, so `format-3.fastsb` comes from `write_format_3` at 1f608f5.
"""

import pickle
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastsb
from fastsb.training import CategoricalLikelihood, GaussianLikelihood, fit, predict
from tests.compatibility.stored import IMAGE, ROW, answers, outputs, rows, table

SIGNAL, SEQUENCE = (2, 6), (3, 4)


class Skip(nn.Module):
    """This model branches, so a file holds only its state."""

    def __init__(self):
        super().__init__()
        self.stack, self.skip = fastsb.nn.AdaptiveDepthMLP(3, 2), nn.Linear(3, 3)
        self.norm, self.head = nn.LayerNorm(3), nn.Linear(3, 2)

    def forward(self, x):
        return self.head(self.norm(self.stack(x) + self.skip(x)))


class WithResidual(nn.Linear):
    def forward(self, h):
        return (h + super().forward(h)).relu()


def _signals():
    stack = fastsb.nn.AdaptiveDepthConv1d(2, 3, activation="silu")
    return nn.Sequential(stack, nn.Flatten(), nn.Linear(12, 2))


def _unit_gates():
    hidden = fastsb.nn.LWTALinear(3, 6, unit_gates=True)
    return nn.Sequential(hidden, fastsb.nn.LWTALinear(6, 2, 1))


def _encoder():
    layers = [nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True) for _ in range(2)]
    return nn.Sequential(fastsb.nn.AdaptiveDepth(layers, 4), nn.Flatten(), nn.Linear(12, 2))


def _residual_twice():
    """The release did not see these blocks' residual, and added its own."""
    stack = fastsb.nn.AdaptiveDepth([WithResidual(3, 3) for _ in range(2)], 3)
    return nn.Sequential(stack, nn.Linear(3, 2))


def _layer_norm():
    options = {"activation": "gelu", "layer_norm": True, "max_keep_rate": 0.5}
    return fastsb.models.MLP(3, 2, width=4, max_depth=3, **options)


# Each entry has the function that builds a network, and the shape of a row.
WITH_ARCHITECTURE = {
    "layer_norm": (_layer_norm, ROW),
    "signals": (_signals, SIGNAL),
    "unit_gates": (_unit_gates, ROW),
}
STATE_ONLY = {
    "skip": (Skip, ROW),
    "encoder": (_encoder, SEQUENCE),
    "residual_twice": (_residual_twice, ROW),
}
NETWORKS = WITH_ARCHITECTURE | STATE_ONLY
ESTIMATORS = ("regressor", "classifier", "several_targets")


def original():
    """Return the plain network that gets converted."""
    torch.manual_seed(0)
    convolution = nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*convolution, nn.Linear(24, 8), nn.GELU(), nn.Linear(8, 2)).eval()


def converted():
    return fastsb.convert(original(), rows(IMAGE)[0], max_flops=0.5)


def plain_outputs(model):
    return model.eval()(rows(IMAGE)[0]).detach().numpy()


def likelihoods():
    training = fastsb.training
    return nn.ModuleDict(
        {
            "gaussian": training.GaussianLikelihood(0.5, outputs=2),
            "heteroscedastic": training.HeteroscedasticLikelihood(),
            "categorical": training.CategoricalLikelihood(2.0),
            "bernoulli": training.BernoulliLikelihood(0.5),
        }
    )


def entropies(likelihoods):
    draws = rows((3, 2))[0].transpose(0, 1)
    mixtures = [likelihood.predictive(draws) for likelihood in likelihoods.values()]
    spreads = [m.stddev if hasattr(m, "stddev") else m.entropy() for m in mixtures]
    return torch.cat([spread.flatten() for spread in spreads]).numpy()


def _curve():
    x = (torch.arange(60.0)[:, None] * 37 % 61 - 30) / 16
    return x, (x[:, 0].abs() - 1).abs()


# Each function returns the data arguments of `fit`.
CHECKPOINTED = {
    "arrays": _curve,
    "dataset": lambda: [TensorDataset(*_curve())],
    "loader": lambda: [DataLoader(TensorDataset(*_curve()), 20, shuffle=True)],
    "stream": lambda: [[*DataLoader(TensorDataset(*_curve()), 20)]],
}
EPOCHS_DONE = 5


def search(name, checkpoint=None, stop_at_step=None, data=None):
    """Fit 20 epochs of three steps, of which 24 search. Return the model, losses and step count."""
    torch.manual_seed(0)
    model, likelihood, steps = fastsb.models.MLP(1, width=4, max_depth=4), GaussianLikelihood(), []

    def count(*_):
        steps.append(None)
        if len(steps) == stop_at_step:
            raise KeyboardInterrupt

    likelihood.register_forward_hook(count)
    x, y = _curve()
    validation = DataLoader(TensorDataset(x[:10], y[:10]), 5) if name == "loader" else None
    options = {"epochs": 20, "batch_size": 20, "seed": 2, "validation": validation}
    options |= {"checkpoint": checkpoint, "checkpoint_seconds": 0}
    history = fit(model, likelihood, *data or CHECKPOINTED[name](), **options)
    return model, history.loss, len(steps)


def in_bfloat16(checkpoint, stop_at_step=None):
    """Fit four epochs of two steps, and return the losses."""
    torch.manual_seed(0)
    model, likelihood, steps = nn.Linear(3, 2).bfloat16(), CategoricalLikelihood(), []
    likelihood.register_forward_hook(lambda *_: steps.append(1 / (len(steps) + 1 != stop_at_step)))
    options = {"epochs": 4, "batch_size": 12, "lr": 0.1, "seed": 2, "checkpoint_seconds": 0}
    return fit(model, likelihood, *rows(ROW), checkpoint=checkpoint, **options).loss


LATE = {
    "curve": lambda: (fastsb.models.MLP(1, width=4, max_depth=2), _curve()),
    "noise": lambda: (fastsb.models.MLP(1, width=4, max_depth=2), (_curve()[0], torch.randn(60))),
    "ensemble": lambda: (
        fastsb.models.create("ensemble", 1, width=4, depth=1, members=2),
        _curve(),
    ),
    "plain": lambda: (nn.Linear(1, 1), (50 * _curve()[0], 20 * _curve()[1])),
}


def late_run(name, checkpoint, stop_at_epoch=None):
    """Fit 20 epochs of three steps. Return the model, the likelihood and the losses."""
    torch.manual_seed(0)
    (model, data), likelihood, steps = LATE[name](), GaussianLikelihood(), []
    if stop_at_epoch:
        last = 3 * stop_at_epoch * (1 + (name == "ensemble"))  # Each member has a loss.
        likelihood.register_forward_hook(lambda *_: steps.append(1 / (len(steps) != last)))
    options = {"epochs": 20, "batch_size": 20, "seed": 2, "checkpoint_seconds": 0}
    return model, likelihood, fit(model, likelihood, *data, checkpoint=checkpoint, **options).loss


def write_late_runs(folder):
    """Write checkpoints from after any search, and the losses of unbroken runs."""
    for name in LATE:
        with suppress(ZeroDivisionError):
            late_run(name, folder / f"{name}-late.checkpoint", stop_at_epoch=15)
    np.savez(folder / "late.npz", **{name: late_run(name, None)[2] for name in LATE})


def own_loop(state=None, steps=20):
    """Take steps under a DepthScheduler whose search has 16. Return the states to store."""
    torch.manual_seed(0)
    model, (x, y) = fastsb.models.MLP(1, width=4, max_depth=4), _curve()
    scheduler = fastsb.DepthScheduler(
        model, lambda: (model(x)[:, 0] - y) ** 2, total_steps=40, dataset_size=60
    )
    if state:
        scheduler.load_state_dict(state["scheduler"])
        model.load_state_dict(state["model"])
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        ((model(x)[:, 0] - y).square().mean() + fastsb.kl_loss(model, 60)).backward()
        optimizer.step()
        scheduler.step()
    return {"scheduler": scheduler.state_dict(), "model": model.state_dict()}


def estimator_answers(estimator):
    x, _ = table()
    if isinstance(estimator, fastsb.SBClassifier):
        parts = answers(estimator), estimator.predict_set(x, 0.8)
    else:
        parts = estimator.predict(x), estimator.predict_quantiles(x, [0.05, 0.5])
    return np.concatenate([np.ravel(part) for part in (*parts, estimator.feature_importances_)])


def _write_networks(folder, expected):
    models = {}
    for name, (build, shape) in NETWORKS.items():
        torch.manual_seed(0)
        models[name] = model = build()
        fit(model, CategoricalLikelihood(), *rows(shape), epochs=4, batch_size=12, seed=2)
        fastsb.save(model, folder / f"{name}.fastsb")
        expected[name] = outputs(model, shape)
    models["gated"] = gated = converted()
    fit(gated, CategoricalLikelihood(), *rows(IMAGE), epochs=20, batch_size=12, seed=2)
    models["likelihoods"] = likelihoods()
    torch.save({name: m.state_dict() for name, m in models.items()}, folder / "state_dicts.pt")
    models["small"] = fastsb.compress(gated, rows(IMAGE), budget=None)
    for name in ("small", "likelihoods"):
        fastsb.save(models[name], folder / f"{name}.fastsb")
    expected |= {name: plain_outputs(models[name]) for name in ("gated", "small")}
    expected["likelihoods"] = entropies(models["likelihoods"])
    bernoulli = predict(models["layer_norm"], models["likelihoods"]["bernoulli"], rows(ROW)[0])
    expected["bernoulli"] = bernoulli.probs.numpy()
    torch.save(models | {"bernoulli": bernoulli}, folder / "pickles.pt")


def _write_runs(folder, expected):
    for name in CHECKPOINTED:
        expected[f"{name}_losses"] = search(name)[1]
        with suppress(KeyboardInterrupt):
            search(name, folder / f"{name}-searching.checkpoint", stop_at_step=3 * EPOCHS_DONE + 1)
    with suppress(ZeroDivisionError):
        in_bfloat16(folder / "bfloat16.checkpoint", stop_at_step=5)
    torch.save(state := own_loop(steps=9), folder / "scheduler.pt")
    expected["scheduler"] = own_loop(state)["model"]["stack.sticks.log_a"].numpy()


_SMALL = {"steps": 60, "width": 4, "max_depth": 2, "random_state": 0}


def _write_estimators(folder, expected):
    x, y = table()
    labels = np.where(y > 7, "high", "low")
    fitted = (
        fastsb.SBRegressor(target_range=(0, 20), **_SMALL).fit(x, y, groups=x["id"] // 2),
        fastsb.SBClassifier(class_weight="balanced", **_SMALL).fit(x, labels),
        fastsb.SBRegressor(**_SMALL).fit(x, np.column_stack([y, np.round(y)])),
    )
    for name, estimator in zip(ESTIMATORS, fitted, strict=True):
        fastsb.save(estimator, folder / f"{name}.fastsb")
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(estimator))
        expected[name] = estimator_answers(estimator)
    results = fitted[0].predict_dist(x), fastsb.estimators.evaluate(fitted[0], x, y)
    (folder / "results.pickle").write_bytes(pickle.dumps(results))
    expected["results"] = [*results[0].ppf(0.9), *results[1].scores["fastsb"].values()]


def write_format_3(folder):
    estimator = fastsb.SBRegressor(**_SMALL).fit(*table())
    fastsb.save(estimator, folder / "format-3.fastsb")
    np.save(folder / "format-3.npy", answers(estimator))


def main(folder):
    expected = {}
    folder.mkdir()
    for write in (_write_networks, _write_runs, _write_estimators):
        write(folder, expected)
    write_late_runs(folder)
    np.savez_compressed(folder / "expected.npz", **expected)


if __name__ == "__main__":
    from tests.compatibility import stored_a1b54ba  # Pickles must not name `__main__`.

    stored_a1b54ba.main(Path(sys.argv[1]))
