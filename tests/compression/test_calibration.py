"""`compress(calibration=)`: shrinking a trained model without labels."""

import copy
import functools
import math
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastsb
from fastsb._structure import count_flops, outputs_of
from fastsb.compression._calibrated import _refit, _scores, _speed
from fastsb.io import open_session
from fastsb.training import CategoricalLikelihood, fit
from tests.compression.coupled import NETWORKS
from tests.compression.families import FAMILIES, tokens
from tests.compression.test_couplings import Block, blocks
from tests.helpers import python

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

X, NEW = torch.randn(2, 600, 8, generator=torch.Generator().manual_seed(0))
IMAGES = torch.randn(200, 2, 6, 6, generator=torch.Generator().manual_seed(0))


def shrunk(model, x=X, **options):
    return fastsb.compress(model, calibration=x, **{"max_flops": 0.5, "timing": False} | options)


@torch.no_grad()
def change(small, model, x=NEW):
    got, expected = outputs_of(small, x)[0], outputs_of(model, x)[0]
    return float((got - expected).square().mean() / expected.var())


@functools.cache
def classifier():
    torch.manual_seed(0)
    hidden = nn.Linear(8, 96), nn.GELU(), nn.Linear(96, 96), nn.GELU()
    model = nn.Sequential(*hidden, nn.Linear(96, 3))
    fit(model, CategoricalLikelihood(), X, X[:, :3].argmax(1), epochs=15, seed=0)
    return model


def twice(layer, dim):
    """Make the second half of a layer's output channels copies of the first."""
    for tensor, axis in ((layer.weight, dim), (layer.bias, 0)):
        first, second = tensor.data.chunk(2, axis)
        second.copy_(first)
    return layer


@pytest.mark.parametrize(
    ("build", "x"),
    [
        (lambda: [twice(nn.Linear(8, 16), 0), nn.Tanh(), nn.Linear(16, 3)], X),
        (
            lambda: [twice(nn.Conv2d(2, 8, 3), 0), nn.ReLU(), nn.Flatten(), nn.Linear(128, 3)],
            IMAGES,
        ),
        (lambda: [twice(nn.Conv2d(2, 8, 1), 0), nn.ReLU(), nn.Conv2d(8, 3, 3, 2, 2, 2)], IMAGES),
        (lambda: [twice(nn.Conv2d(2, 8, 1), 0), nn.ReLU(), nn.ConvTranspose2d(8, 3, 2, 2)], IMAGES),
        (
            lambda: [
                twice(nn.Conv1d(2, 8, 1), 0),
                nn.Tanh(),
                nn.Conv1d(8, 3, 3, padding="same", padding_mode="reflect"),
            ],
            IMAGES.flatten(2),
        ),
    ],
)
def test_units_that_others_predict_are_removed_for_nothing(build, x):
    model = nn.Sequential(*build()).eval()
    small = shrunk(model, x)
    assert small.report.flops_kept == 0.5
    assert change(small, model, torch.randn_like(x)) < 1e-3


@pytest.mark.parametrize("kind", NETWORKS)
def test_the_refit_repairs_any_coupling_and_leaves_the_original_alone(kind, monkeypatch):
    state = copy.deepcopy((model := NETWORKS[kind]().eval()).state_dict())
    small, new = shrunk(model, IMAGES), torch.randn_like(IMAGES)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert not {p.data_ptr() for p in small.parameters()} & {
        p.data_ptr() for p in model.parameters()
    }
    assert count_flops(small, new[:3]) <= 0.5 * count_flops(model, new[:3])
    monkeypatch.setattr(_refit.Regression, "assign", lambda *_: None)
    assert change(small, model, new) < change(shrunk(model, IMAGES), model, new)


def test_the_report_has_the_distance_on_new_rows_and_the_result_needs_no_fastsb(tmp_path):
    small = shrunk(classifier(), max_flops=0.2)
    assert small.report.distance == pytest.approx(change(small, classifier()), rel=0.6)
    assert "distance from the original" in str(small.report)
    assert b"fastsb." not in pickle.dumps(small)
    fastsb.save(small, tmp_path / "small")
    assert torch.equal(fastsb.load(tmp_path / "small")(NEW), small(NEW))


def test_an_idle_block_goes_from_the_middle():
    model, x = blocks(), torch.randn(300, 16)
    for parameter in model[2].branch[3].parameters():
        parameter.data.mul_(1e-4)
    small = shrunk(model, x, max_flops=0.84)
    assert sum(isinstance(layer, Block) for layer in small) == 5
    assert change(small, model, x) < 1e-4


def test_what_stands_at_padded_positions_does_not_count():
    model, x = FAMILIES["Llama"].build().eval(), tokens(60)
    other = x | {"input_ids": x["input_ids"].where(x["attention_mask"].bool(), 7)}
    torch.testing.assert_close(shrunk(model, x).state_dict(), shrunk(model, other).state_dict())


def test_statistics_that_do_not_fit_together_are_measured_in_turns(monkeypatch):
    together = shrunk(classifier()).state_dict()
    monkeypatch.setattr(_scores, "_MOST_VALUES", 1)
    apart = shrunk(classifier()).state_dict()
    assert [t.shape for t in apart.values()] == [t.shape for t in together.values()]


@pytest.mark.parametrize(
    "data",
    [
        X.numpy(),
        (X,),
        {"input": X},
        TensorDataset(X),
        DataLoader(X, 7),
        DataLoader(TensorDataset(X, X[:, 0] > 0), 50, shuffle=True),
    ],
)
def test_the_forms_of_calibration_rows(data):
    assert change(shrunk(classifier(), data), classifier()) < 0.01


def test_a_budget_gives_the_smallest_model_within_it_from_one_scoring(monkeypatch):
    def error(model, x):
        return float((model(x).argmax(1) != x[:, :3].argmax(1)).float().mean())

    calls, measure = [], _scores.measure
    monkeypatch.setattr(_scores, "measure", lambda *args: calls.append(1) or measure(*args))
    results = [
        fastsb.compress(classifier(), NEW, calibration=X, metric=error, budget=b)
        for b in (0.005, 0.3)
    ]
    assert len(calls) == 2
    assert results[1].report.flops_kept < results[0].report.flops_kept < 0.5
    assert error(results[0], NEW) <= error(classifier(), NEW) + 0.0051


def test_a_speedup_is_met_on_a_clock_that_has_an_overhead(monkeypatch):
    def latencies(models, x, sizes, _):
        return [{size: 2000 + count_flops(model, x) for size in sizes} for model in models]

    monkeypatch.setattr(_speed, "latencies", latencies)
    small = shrunk(classifier(), max_flops=None, speedup=3)
    slow, quick = latencies([classifier(), small], X, [1], None)
    assert slow[1] / quick[1] == pytest.approx(3, rel=0.1)
    with pytest.raises(ValueError, match="speedup must be at most"):
        shrunk(classifier(), max_flops=None, speedup=30)


def test_epochs_bring_the_model_nearer_to_the_original():
    model, x = blocks(), torch.randn(400, 16)
    plain, trained = (shrunk(model, x, max_flops=0.3, epochs=n, seed=0) for n in (0, 8))
    new = torch.randn(400, 16)
    assert change(trained, model, new) < change(plain, model, new)


def test_too_few_rows_are_warned_of_and_do_no_more_harm_than_no_refit(monkeypatch):
    with pytest.warns(UserWarning, match="calibration rows are too few"):
        small = shrunk(classifier(), X[:14], max_flops=0.15)
    monkeypatch.setattr(_refit.Regression, "assign", lambda *_: None)
    with warnings.catch_warnings(action="ignore"):
        plain = shrunk(classifier(), X[:14], max_flops=0.15)
    assert change(small, classifier()) < change(plain, classifier())


def not_finite():
    model = copy.deepcopy(classifier())
    model[4].bias.data[0] = math.inf
    return model


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"max_flops": 0.001}, ValueError, "max_flops must be at least"),
        ({"max_flops": None}, ValueError, "needs a size to aim at"),
        ({"speedup": 2}, ValueError, "only one of them"),
        ({"x": X[:, :5]}, ValueError, "does not fit the model"),
        ({"x": X / 0}, ValueError, "calibration must be finite"),
        ({"x": X[:2]}, ValueError, "at least 4 rows"),
        ({"x": None, "uniform": True}, ValueError, "pass calibration"),
        ({"uniform": True}, ValueError, "needs a Hugging Face model"),
        ({"model": not_finite}, ValueError, "outputs must be finite"),
        ({"model": lambda: fastsb.models.MLP(8)}, TypeError, "no gates or sticks"),
    ],
)
def test_errors(options, kind, message):
    with pytest.raises(kind, match=message):
        shrunk(**options | {"model": options.get("model", classifier)()})


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:the .* calibration rows are too few")
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family(name, tmp_path):
    family = FAMILIES[name]
    small = shrunk(family.build().eval(), family.inputs(64))
    fastsb.save(small, tmp_path / "small")
    loaded, x = fastsb.load(tmp_path / "small", into=family.build()), family.inputs(3, 2)
    torch.testing.assert_close(outputs_of(loaded, x), outputs_of(small, x))
    assert small.report.flops_kept <= 0.5
    if family.generates:
        prompt = {key: t for key, t in family.inputs(1).items() if key != "decoder_input_ids"}
        texts = (
            small.generate(**prompt, max_new_tokens=4, use_cache=cache) for cache in (True, False)
        )
        assert torch.equal(*texts)


_LOADS_WITHOUT_FASTSB = """
import sys, torch, transformers
sys.modules["fastsb"] = None
for folder, (name, x, expected) in torch.load("cases.pt").items():
    model = getattr(transformers, name).from_pretrained(folder)
    inputs = x if isinstance(x, dict) else {"pixel_values": x}
    torch.testing.assert_close(model(**inputs)[0], expected)
"""


@pytest.mark.filterwarnings("ignore:the .* calibration rows are too few")
@pytest.mark.parametrize(
    "names",
    [
        ["Llama with grouped queries"],
        pytest.param(
            [
                "DeiT",
                "BERT",
                "DistilBERT",
                "ModernBERT",
                "GPT-2",
                "Llama",
                "Qwen",
                "T5",
                "Whisper",
                "CLIP",
            ],
            marks=pytest.mark.full,
        ),
    ],
)
def test_a_uniform_result_loads_where_fastsb_is_not_installed(names, tmp_path):
    cases = {}
    for name in names:
        model, x = FAMILIES[name].build().eval(), FAMILIES[name].inputs(40)
        config = model.config.to_dict()
        small = shrunk(model, x, uniform=True)
        assert model.config.to_dict() == config
        assert 0.3 < small.report.flops_kept <= 0.5
        small.save_pretrained(tmp_path / name)
        cases[name] = type(small).__name__, x, outputs_of(small, x)[0]
    torch.save(cases, tmp_path / "cases.pt")
    python("-c", _LOADS_WITHOUT_FASTSB, cwd=tmp_path)


@pytest.mark.parametrize("kind", ["dense", pytest.param("convolutional", marks=pytest.mark.full)])
def test_int8_reports_how_far_the_outputs_moved(kind, tmp_path):
    model, x = classifier(), X[:128]
    if kind == "convolutional":
        model, x = nn.Sequential(nn.Conv2d(2, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3)), IMAGES[:128]
    report = fastsb.export_onnx(model, path := tmp_path / "model.onnx", x, int8=True)
    (got,) = open_session(path.read_bytes()).run(None, {"input": x[-32:].numpy()})
    expected = model(x[-32:]).detach()
    found = F.mse_loss(torch.from_numpy(got), expected) / expected.var(correction=0)
    assert 0 < report.distance == pytest.approx(float(found), rel=0.01)
    assert report.distance < 0.01
    assert report.int8_bytes == path.stat().st_size < report.float_bytes / 2
    with pytest.raises(ValueError, match="int8=True needs"):
        fastsb.export_onnx(model, path, int8=True)


def test_a_converted_model_starts_its_fine_tuning_from_the_refit_if_that_is_better():
    train, validation = (X, X[:, :3].argmax(1)), (NEW, NEW[:, :3].argmax(1))
    gated = fastsb.convert(classifier(), X[:8], max_flops=0.05)
    fit(gated, CategoricalLikelihood(), *train, epochs=1, lr=1e-6, seed=0)
    options = {"budget": None, "timing": False, "lr": 1e-9, "epochs": 1, "seed": 0}
    alone = fastsb.compress(gated, validation, **options).report
    refitted = fastsb.compress(gated, validation, train=train, **options).report
    assert refitted.after.flops == alone.after.flops
    assert refitted.after.error < alone.after.error / 2
