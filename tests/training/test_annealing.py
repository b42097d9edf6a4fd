"""SB-LWTA layers in the training loop."""

import pytest
import torch
from torch import nn

import fastsb
from fastsb.nn import LWTAConv2d, LWTALinear, find_variational
from fastsb.training import (
    CategoricalLikelihood,
    GaussianLikelihood,
    Run,
    Settings,
    _checkpoint,
    fit,
    fit_in_two_stages,
    predict,
)
from fastsb.training._steps import elbo_of_modules


def problem(rows=64):
    torch.manual_seed(0)
    x = torch.randn(rows, 10)
    model = nn.Sequential(LWTALinear(10, 16), LWTALinear(16, 2, 1))
    return model, CategoricalLikelihood(), x, (x[:, 0] * x[:, 1] > 0).long()


def test_the_schedules():
    model, *rest = problem()
    seen, layer = [], model[0]

    def note(*_):
        if layer.training:
            seen.append((layer.temperature, layer.winner_kl_weight * 64))

    layer.register_forward_pre_hook(note)
    history = fit(model, *rest, epochs=2, batch_size=32, kl_weight=0.2, kl_warmup=0.5)
    temperatures, weights = zip(*seen, strict=True)
    assert temperatures == pytest.approx([0.5 ** (i / 4) for i in range(4)])
    assert weights == pytest.approx([0, 0.1, 0.2, 0.2], abs=1e-9)
    assert (layer.temperature, layer.winner_kl_weight) == (0.5, 0)
    assert len(history.winner_kl) == 2
    assert 0 < history.winner_kl[0] < 8 * 0.7


def test_the_kl_in_the_loss_follows_its_weight():
    def first_loss(kl_weight=1, kl_warmup=0):
        return fit(*problem(), epochs=1, seed=0, kl_weight=kl_weight, kl_warmup=kl_warmup).loss[0]

    none, half, whole = (first_loss(kl_weight=w) for w in (0, 0.5, 1))
    assert whole - none == pytest.approx(2 * (half - none), rel=1e-4)
    assert whole - none > 1
    assert first_loss(kl_warmup=0.5) == pytest.approx(none)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_step_gives_the_references_loss_and_gradients(isa, weighted):
    model = nn.Sequential(
        *(LWTAConv2d(2, 6, 3, weighted_kl=weighted), nn.Flatten()),
        LWTALinear(6 * 14 * 14, 9, 3, weighted_kl=weighted, bias=False),
        *(LWTALinear(9, 6), LWTALinear(6, 5, 1, relu=True), LWTALinear(5, 2, 1)),
    )
    settings = Settings(
        epochs=1,
        batch_size=8,
        num_samples=1,
        lr=1e-3,
        kl_weight=0.3,
        kl_warmup=0.5,
        temperature=(1.0, 0.5),
    )
    x, y = torch.randn(8, 2, 16, 16), torch.arange(8) % 2
    for layer in find_variational(model):
        layer.gate_logits.data.normal_(0, 3)

    def step():
        run = Run(model, CategoricalLikelihood(), settings, rows=10, seed=1)
        run.annealing.set(0.2)
        with run.generators.passed_to_layers():
            terms = elbo_of_modules(model, run.likelihood, 1)(x, y, *run.kl_weights([0.2]))
        terms[0].backward()
        return [*terms, model[2].winner_kl, *(p.grad for p in model.parameters())]

    ours = step()
    with fastsb.backend("reference"):
        torch.testing.assert_close(ours, step(), rtol=1e-4, atol=1e-5)


def test_gates_close_on_the_inputs_that_do_not_matter():
    model, likelihood, x, y = problem(1024)
    fit(model, likelihood, x, y, epochs=60, lr=1e-2, kl_weight=0.2, kl_warmup=0.3, seed=0)
    assert (model(x).argmax(1) == y).float().mean() > 0.93
    open_gates = model[0].gate_logits > 0
    assert open_gates[:, :2].float().mean() > 0.5
    assert open_gates[:, 2:].float().mean() < 0.25
    assert fastsb.training.predict(model, likelihood, x[:5]).probs.shape == (5, 2)


@pytest.mark.long_grid
@pytest.mark.parametrize("rows", [100, 300])
def test_a_default_fit_on_few_rows_does_not_prune_everything(rows):
    x = torch.randn(rows + 2000, 6)
    y = x[:, 0].abs() - x[:, 1] + 0.3 * torch.randn(len(x))
    model = nn.Sequential(LWTALinear(6, 96), LWTALinear(96, 96), LWTALinear(96, 1, 1))
    fit(model, noise := GaussianLikelihood(), x[:rows], y[:rows])
    predicted = predict(model, noise, x[rows:])
    assert (predicted.mean - y[rows:]).square().mean().sqrt() < 0.5 * y.std()
    assert ((predicted.cdf(y[rows:]) - 0.5).abs() < 0.45).float().mean() > 0.85


def test_the_default_schedule_of_the_kl_is_the_schedulers():
    options = {"epochs": 10, "seed": 0}
    assert fit(*problem(), **options) == fit(*problem(), kl_weight=0.2, kl_warmup=0.3, **options)


def test_a_checkpoint_keeps_its_schedule_of_the_kl(tmp_path):
    options = {"epochs": 3, "seed": 0, "checkpoint": tmp_path / "run"}
    plain_elbo = fit(*problem(), kl_weight=1, kl_warmup=0, **options)
    assert fit(*problem(), **options) == plain_elbo
    with pytest.raises(ValueError, match="kl_weight"):
        fit(*problem(), kl_weight=0.2, **options)


def test_two_stages_resume_from_an_interruption(tmp_path, monkeypatch):
    options = {"epochs": (2, 3), "kl_warmup": 0.5, "seed": 0, "checkpoint_seconds": 0}
    whole = problem()
    expected = fit_in_two_stages(*whole, **options)
    assert whole[0][0].gates
    write = _checkpoint.write

    def interrupt(path, header, tensors):
        write(path, header, tensors)
        if path.name == "run" and len(header["history"]["loss"]) == 1:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(_checkpoint, "write", interrupt)
        with pytest.raises(KeyboardInterrupt):
            fit_in_two_stages(*problem(), checkpoint=tmp_path / "run", **options)
    resumed = problem()
    assert fit_in_two_stages(*resumed, checkpoint=tmp_path / "run", **options) == expected
    assert all(map(torch.equal, resumed[0].parameters(), whole[0].parameters()))
    with pytest.raises(ValueError, match=r"its kl_warmup is 0\.5"):
        fit_in_two_stages(*problem(), checkpoint=tmp_path / "run", **{**options, "kl_warmup": 0.1})


@pytest.mark.parametrize("option", [{"kl_weight": -1}, {"kl_warmup": 2}, {"temperature": (1, 0)}])
def test_errors(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        fit(*problem(), **option)
