"""What a user may have stored with a release, and the calls that gave it.

With a release installed, `python -m tests.compatibility.stored FOLDER` writes its fixtures. They
are never written again, so a change to the models or the tables here must leave them valid.
"""

import pickle
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

import fastsb
from fastsb.cli import main
from fastsb.models import METHODS, MLP, ConvNet, create
from fastsb.nn import AdaptiveDepth, LWTAConv2d, LWTALinear
from fastsb.training import CategoricalLikelihood, GaussianLikelihood, fit, predict

ROW, IMAGE = (3,), (1, 4, 4)


def _lwta():
    conv = LWTAConv2d(1, 4, 3, norm=True)
    return nn.Sequential(conv, nn.Flatten(), LWTALinear(16, 6), LWTALinear(6, 2, 1))


def _blocks():
    stack = AdaptiveDepth(lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh()), 4, 3)
    return nn.Sequential(nn.Linear(3, 4), stack, nn.Linear(4, 2))


# By name: what builds the network, and the shape of a row. `save` takes these.
SAVED = {
    "mlp": (lambda: MLP(3, 2, width=4, max_depth=3), ROW),
    "masked_mlp": (lambda: MLP(3, 2, width=4, max_depth=3, mask_input=True), ROW),
    "convnet": (lambda: ConvNet(1, 2, width=2, max_depth=3), IMAGE),
    "lwta": (_lwta, IMAGE),
    "blocks": (_blocks, ROW),
}
NETWORKS = SAVED | {
    method: (lambda method=method: create(method, ROW, 2, width=4, depth=2), ROW)
    for method in METHODS[1:]
}
CHECKPOINTED = ("mlp", "lwta")
ESTIMATORS = ("regressor", "classifier")
STUDY = ["reproduce", "spirals", "--workers", "1", "--out"]


def rows(shape):
    """Sixteenths, which every platform holds to the bit: a checkpoint has a hash of its data."""
    count = 24 * int(np.prod(shape))
    x = ((torch.arange(count) * 37 % 61 - 30) / 16).view(24, *shape)
    return x, (x.flatten(1)[:, 0] > 0).long()


def outputs(model, shape):
    """The plain call's, and the predictive probabilities under seeded draws."""
    x, _ = rows(shape)
    drawn = predict(model, CategoricalLikelihood(), x, num_samples=3, seed=1).probs
    return torch.stack([model.eval()(x).detach(), drawn]).numpy()


def train(name, checkpoint=None, stop_at_step=None):
    """Four epochs of two steps. Returns the model and its losses."""
    build, shape = NETWORKS[name]
    torch.manual_seed(0)
    model, likelihood, steps = build(), CategoricalLikelihood(), []

    def stop(*_):
        steps.append(None)
        if len(steps) == stop_at_step:
            raise KeyboardInterrupt

    if stop_at_step:
        likelihood.register_forward_hook(stop)
    options = {"epochs": 4, "batch_size": 12, "seed": 2, "checkpoint_seconds": 0}
    history = fit(model, likelihood, *rows(shape), checkpoint=checkpoint, **options)
    return model, history.loss


def table():
    """Every kind of column, with blanks in each of their spellings."""
    i = np.arange(120)
    frame = pd.DataFrame(
        {
            "id": i,
            "size": np.where(i % 11 == 0, np.nan, i * 37 % 61 / 8),
            "city": np.array(["Köln", "Oslo", "NA", None, "-"], object)[i % 5],
            "region": pd.Categorical(np.array(["EU", "NA", None], object)[i % 3]),
            "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(i * 53 % 700, "D"),
        }
    )
    return frame, np.nan_to_num(frame["size"]) + 2 * (i % 5 == 0) + i % 3 + i * 7 % 13 / 13


def answers(estimator):
    x, _ = table()
    if isinstance(estimator, fastsb.SBClassifier):
        return np.column_stack([estimator.predict_proba(x), *estimator.predict_uncertainty(x)])
    return np.column_stack([estimator.predict(x), estimator.predict_interval(x)])


def _write_networks(folder, expected):
    models = {name: train(name)[0] for name in NETWORKS}
    torch.save({name: m.state_dict() for name, m in models.items()}, folder / "state_dicts.pt")
    x, y = rows(IMAGE)
    models["compressed"] = fastsb.compress(models["lwta"], (x, y))
    fastsb.save(
        nn.ModuleDict({name: models[name] for name in (*SAVED, "compressed")}),
        folder / "networks.fastsb",
    )
    for name, model in models.items():
        expected[name] = outputs(model, NETWORKS.get(name, NETWORKS["lwta"])[1])
    others = {
        "likelihood": GaussianLikelihood(0.25),
        "history": fit(MLP(3, width=2), GaussianLikelihood(), *rows(ROW), epochs=1),
        "summary": fastsb.summary(models["mlp"]),
    }
    torch.save(models | others, folder / "pickles.pt")


def more_objects():
    """One of each class that the other pickles lack."""
    torch.manual_seed(0)
    (x, y), (images, labels) = rows(ROW), rows(IMAGE)
    mlp, lwta = train("masked_mlp")[0], train("lwta")[0]
    with torch.no_grad():
        mlp.stack.gain[0, 0] = mlp.stack.shift[0, 0] = 0
    responding = nn.Sequential(lwta[0], nn.LocalResponseNorm(2), *lwta[1:]).eval()
    estimator = fastsb.SBRegressor(steps=20, width=2, max_depth=2, random_state=0).fit(x, x[:, 0])
    with_scales = {
        method: fastsb.models.LeNet300(3, 2, method=method).layers[-1].eval()
        for method in ("vibnet", "bc_gnj", "bc_ghs")
    }
    return with_scales | {
        "conv_baseline": create("mc_dropout", IMAGE, 2, width=2, depth=2).eval(),
        "residuals": fastsb.compress(mlp, (x, y), budget=0.0),
        "response": fastsb.compress(responding, (images, labels)),
        "summary": fastsb.summary(lwta),
        "mixture": predict(MLP(3, width=2), GaussianLikelihood(), x, num_samples=2),
        "distribution": estimator.predict_dist(x),
        "unfitted": fastsb.SBClassifier(width=3),
        "error": fastsb.compression.BudgetError("missed"),
        "functions": (fastsb.kl_loss, fastsb.compress, fastsb.load, fastsb.sample, fit),
    }


@torch.no_grad()
def more_answers(found):
    inputs = {"conv_baseline": IMAGE, "residuals": ROW, "response": IMAGE}
    inputs |= dict.fromkeys(("vibnet", "bc_gnj", "bc_ghs"), (100,))
    answers = [found[name](rows(shape)[0]) for name, shape in inputs.items()]
    answers += [found["mixture"].stddev, torch.tensor(found["distribution"].ppf(0.9))]
    return torch.cat([each.flatten().float() for each in answers])


def _write_more(folder, _):
    found = more_objects()
    torch.save((found, more_answers(found)), folder / "more_pickles.pt")


def _write_checkpoints(folder, expected):
    for name in CHECKPOINTED:
        expected[f"{name}_losses"] = train(name, folder / f"{name}-finished.checkpoint")[1]
        with suppress(KeyboardInterrupt):
            train(name, folder / f"{name}-unfinished.checkpoint", stop_at_step=5)


def _write_estimators(folder, expected):
    (x, y), options = table(), {"steps": 60, "width": 4, "max_depth": 4, "random_state": 0}
    fitted = (
        fastsb.SBRegressor(**options).fit(x, y),
        fastsb.SBClassifier(**options).fit(x, np.where(y > 5, "high", "low")),
    )
    for name, estimator in zip(ESTIMATORS, fitted, strict=True):
        fastsb.save(estimator, folder / f"{name}.fastsb")
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(estimator))
        expected[name] = answers(estimator)


if __name__ == "__main__":
    folder, expected = Path(sys.argv[1]), {}
    folder.mkdir()
    for write in (_write_networks, _write_more, _write_checkpoints, _write_estimators):
        write(folder, expected)
    np.savez_compressed(folder / "expected.npz", **expected)
    main([*STUDY, str(folder / "study")])
    for path in (*folder.glob("study/jobs/*"), folder / "study/report.html"):
        path.unlink()
