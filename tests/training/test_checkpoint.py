import json

import pytest
import torch
from safetensors.torch import save_file

import fastsb
from fastsb.datasets import periodic
from fastsb.models import MLP, LeNet300
from fastsb.training import CategoricalLikelihood, GaussianLikelihood, fit
from tests.training.watching import before_each_step

X, Y = periodic(200)


def run(path, *, spoil=None, width=8, init=0, x=X, **options):
    """Fits 8 epochs; `spoil` replaces the output of the eleventh step."""
    torch.manual_seed(init)
    model, likelihood, steps = MLP(1, width=width), GaussianLikelihood(), []

    def hook(module, args, output):
        steps.extend([None] * module.training)
        return spoil(output) if spoil and len(steps) == 11 else output

    model.register_forward_hook(hook)
    options = {"epochs": 8, "seed": 3, "checkpoint": path, "checkpoint_seconds": 0, **options}
    history = fit(model, likelihood, x, Y, **options)
    return history, [*model.state_dict().values(), likelihood.log_scale], len(steps)


def interrupt(_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    "options", [{}, {"optimizer": "sgd"}, {"validation": (X, -Y), "patience": 6}]
)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, options):
    history, weights, steps = run(None, **options)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "run", spoil=interrupt, **options)
    for remaining in (steps - 10, 0):
        resumed = run(tmp_path / "run", init=1, seed=None, **options)
        assert resumed[0] == history
        assert all(map(torch.equal, resumed[1], weights))
        assert resumed[2] == remaining
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_the_last_good_checkpoint_survives_a_nan(tmp_path):
    with pytest.raises(FloatingPointError, match="epoch 6: the loss is nan"):
        run(tmp_path / "run", spoil=lambda out: out * torch.nan)
    history, _, steps = run(tmp_path / "run")
    assert (history, steps) == (run(None)[0], 6)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "run", spoil=interrupt)
    before = (tmp_path / "run").read_bytes()
    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "run")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


@pytest.mark.parametrize(
    ("change", "name"),
    [({"lr": 0.1}, "lr"), ({"seed": 4}, "seed"), ({"x": -X}, "data"), ({"width": 9}, "model")],
)
def test_another_runs_checkpoint_is_refused_and_kept(tmp_path, change, name):
    run(tmp_path / "run")
    before = (tmp_path / "run").read_bytes()
    with pytest.raises(ValueError, match=f"another run: its {name}"):
        run(tmp_path / "run", **change)
    assert (tmp_path / "run").read_bytes() == before


def test_broken_foreign_and_newer_files(tmp_path):
    path = tmp_path / "run"
    run(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="not a whole fastsb checkpoint"):
        run(path)
    for header, message in [
        ({}, "not a whole fastsb checkpoint"),
        ({"fastsb.checkpoint": json.dumps({"version": 1})}, "not a whole fastsb checkpoint"),
        ({"fastsb.checkpoint": json.dumps({"version": 5})}, "upgrade fastsb"),
    ]:
        save_file({"x": torch.ones(1)}, path, header)
        with pytest.raises(ValueError, match=message):
            run(path)


def converted():
    layers = torch.nn.Linear(1, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2)
    return fastsb.convert(torch.nn.Sequential(*layers), torch.ones(2, 1), max_flops=0.5)


@pytest.mark.parametrize("make", [lambda: MLP(1, 2, width=8), lambda: LeNet300(1, 2), converted])
@pytest.mark.parametrize("stop_at", [7, pytest.param(38, marks=pytest.mark.full)])
def test_a_single_epoch_resumes_from_any_step(tmp_path, monkeypatch, make, stop_at):
    steps = []

    def counted(*_):
        steps.append(1 / (len(steps) != stop_at))

    def train(**options):
        torch.manual_seed(0)
        model, x, y = make(), torch.arange(240.0)[:, None].sin(), torch.arange(240) % 2
        options |= {"epochs": 1, "batch_size": 4, "validation": (x, y), "seed": 0}
        return fit(model, CategoricalLikelihood(), x, y, **options), model.state_dict()

    expected = train(patience=1)
    saving = {"checkpoint": tmp_path / "run", "patience": 1}
    with monkeypatch.context() as patch, before_each_step(counted):
        patch.setattr("os.fsync", lambda _: None)
        with pytest.raises(ZeroDivisionError):
            train(checkpoint_seconds=0, **saving)
        steps.append(None)
        history, weights = train(**saving)
    assert (history, len(steps) - 1) == (expected[0], 60)
    torch.testing.assert_close(weights, expected[1], rtol=0, atol=0)
