"""Models and inputs as users write them: in place, with lists, a softmax or half precision."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import fastsb
from fastsb.nn import AdaptiveDepthMLP
from fastsb.training import (
    BernoulliLikelihood,
    CategoricalLikelihood,
    GaussianLikelihood,
    Likelihood,
    fit,
    predict,
)

X = torch.randn(120, 4, generator=torch.Generator().manual_seed(0))
LABELS = X[:, :3].argmax(1)


class Rescaling(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        torch.manual_seed(0)
        self.in_place = in_place
        self.layers = nn.Sequential(nn.Linear(4, 8), AdaptiveDepthMLP(8, 3), nn.Linear(8, 3))

    def forward(self, x, shift=None):
        if self.in_place:
            return self.layers(x.mul_(2).sub_(2 if shift is None else shift.add_(1)))
        return self.layers(x * 2 - (2 if shift is None else shift + 1))


@pytest.mark.parametrize("form", ["tensor", "array", "mapping", "batches"])
@pytest.mark.long_grid
def test_a_forward_in_place_trains_and_predicts_as_one_that_copies(form, tmp_path):
    results = []
    for in_place in (False, True):
        rows, shift, model = X.clone(), torch.tensor(0.5), Rescaling(in_place)
        x = {"array": rows.numpy(), "mapping": {"x": rows, "shift": shift}}.get(form, rows)
        batches = [*zip(rows.split(30), LABELS.split(30), strict=True)]
        data = [batches] if form == "batches" else [x, LABELS]
        options = {"epochs": 13, "batch_size": 30, "num_samples": 2, "seed": 0}
        options |= {"validation": (x, LABELS), "checkpoint": tmp_path / str(in_place)}
        history = fit(model, CategoricalLikelihood(), *data, **options)
        probs = predict(model, CategoricalLikelihood(), x, num_samples=3).probs
        results.append((history.validation_loss, probs, fastsb.sample(model, rows, 3, seed=0)))
        assert (torch.equal(rows, X), shift) == (True, 0.5)
    assert_close(*results, rtol=0, atol=0)


def test_a_likelihood_in_place_leaves_the_targets():
    class Shifted(Likelihood):
        def log_prob(self, outputs, y):
            return -((outputs[:, 0] - y.sub_(1)) ** 2)

    y = X[:, 0].clone()
    fit(nn.Linear(4, 1), Shifted(), X, y, epochs=2, validation=(X, y))
    assert torch.equal(y, X[:, 0])


class Labelled(nn.Module):
    """This model checks that each row arrives with its own item of `names`."""

    def __init__(self):
        super().__init__()
        self.net = fastsb.models.MLP(1, width=4, max_depth=2)

    def forward(self, x, names, sizes):
        names = names["of rows"] if isinstance(names, dict) else names
        assert [float(name[0] if isinstance(name, list) else name) for name in names] == [
            *x[:, 0].tolist()
        ]
        assert sizes == [3, 5]
        return self.net(x / 40)


NAMES = {
    "numbers": lambda rows: [*range(rows)],
    "text": lambda rows: tuple(map(str, range(rows))),
    "range": range,
    "ragged": lambda rows: [[row] * (1 + row % 3) for row in range(rows)],
    "nested": lambda rows: {"of rows": [*range(rows)]},
}


@pytest.mark.parametrize("kind", NAMES)
@settings(max_examples=3)
@given(rows=st.integers(12, 40), as_mapping=st.booleans())
@pytest.mark.long_grid
def test_a_list_with_an_item_for_each_row_stays_with_its_rows(kind, rows, as_mapping):
    x = {"x": torch.arange(float(rows))[:, None], "names": NAMES[kind](rows), "sizes": [3, 5]}
    y, model = x["x"] / rows, Labelled()
    x = x if as_mapping else (*x.values(),)
    options = {"epochs": 17, "batch_size": 5, "num_samples": 1, "validation": (x, y)}
    fit(model, GaussianLikelihood(), x, y, **options)
    assert fastsb.summary(model).stacks[0].trained
    assert_close(*(fastsb.sample(model, x, 2, seed=0, chunk_size=size) for size in (5, rows)))


def test_a_checkpoint_knows_the_lists(tmp_path):
    class Scaled(nn.Linear):
        def forward(self, x, scales):
            return super().forward(x) * torch.tensor(scales)[:, None]

    options = {"epochs": 1, "checkpoint": tmp_path / "run"}
    fit(Scaled(4, 1), GaussianLikelihood(), (X, [1.0] * 120), X[:, 0], **options)
    with pytest.raises(ValueError, match="another run: its data"):
        fit(Scaled(4, 1), GaussianLikelihood(), (X, [1.0] * 119 + [2.0]), X[:, 0], **options)


class EndingIn(nn.Linear):
    def __init__(self, function):
        super().__init__(4, 3)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


SQUASHED = {
    "softmax layer": (nn.Softmax(1), CategoricalLikelihood),
    "softmax in a mapping": (lambda h: {"logits": F.softmax(h, -1)}, CategoricalLikelihood),
    "written out": (lambda h: h.exp() / h.exp().sum(1, keepdim=True), CategoricalLikelihood),
    "averaged": (lambda h: (h.softmax(1) + (2 * h).softmax(1)) / 2, CategoricalLikelihood),
    "sigmoid layer": (nn.Sigmoid(), BernoulliLikelihood),
    "sigmoid reshaped": (lambda h: h.flatten().sigmoid().view(-1, 3), BernoulliLikelihood),
    "sigmoid of classes": (torch.special.expit, CategoricalLikelihood),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", SQUASHED)
def test_probabilities_are_refused_before_any_training(name, dtype):
    function, kind = SQUASHED[name]
    model, y = (
        EndingIn(function).to(dtype),
        LABELS if kind is CategoricalLikelihood else X[:, 1:] > 0,
    )
    before = copy.deepcopy(model.state_dict())
    for data in ([X, y], [DataLoader(TensorDataset(X, y), 16)]):
        with pytest.raises(ValueError, match=r"needs logits.*remove its final softmax or sigmoid"):
            fit(model, kind(), *data, epochs=1)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(ValueError, match="needs logits"):
        predict(model, kind(), X, num_samples=2)


def test_probabilities_are_refused_in_one_row_and_in_calibration():
    model, likelihood = EndingIn(nn.Softmax(1)), CategoricalLikelihood()
    with pytest.raises(ValueError, match="needs logits"):
        predict(model, likelihood, X[:1])
    with pytest.raises(ValueError, match="needs logits"):
        likelihood.calibrate(fastsb.sample(model, X, 2), LABELS)


@pytest.mark.parametrize(
    "function",
    [
        nn.LogSoftmax(1),
        lambda h: h * 0 + torch.tensor([0.2, 0.3, 0.5]),
        lambda h: 0.5 + 0.1 * h.softmax(1),
        lambda h: 0.5 * h.sigmoid(),
        lambda h: 0 * (1000 * h).softmax(1),
    ],
    ids=["log-softmax", "constant", "inner softmax", "inner sigmoid", "zeros"],
)
def test_logits_that_resemble_probabilities_are_accepted(function):
    model = EndingIn(function)
    assert_close(predict(model, CategoricalLikelihood(), X).probs, model(X).softmax(1).detach())


def test_a_likelihood_written_for_probabilities_takes_them():
    class OfProbabilities(CategoricalLikelihood):
        def log_prob(self, outputs, y):
            return -F.nll_loss(outputs.log(), y, reduction="none")

    losses = fit(EndingIn(nn.Softmax(1)), OfProbabilities(), X, LABELS, epochs=20).loss
    assert losses[-1] < losses[0] - 0.1


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_take_updates_smaller_than_their_rounding(dtype, optimizer):
    start, distances = nn.Linear(4, 1, bias=False), []
    nn.init.constant_(start.weight, 1.5)
    for model in (copy.deepcopy(start), copy.deepcopy(start).to(dtype)):
        lr = 2e-4 if optimizer == "adamw" else 2e-5
        options = {"epochs": 300, "num_samples": 1, "schedule": "constant", "seed": 0}
        fit(model, GaussianLikelihood(), X, X[:, 0], optimizer=optimizer, lr=lr, **options)
        distances.append((start.weight - model.weight).detach())
    assert model.weight.dtype is dtype
    assert distances[0].min() > 0.02
    assert_close(distances[1], distances[0], rtol=0, atol=0.008)


def test_a_half_precision_run_searches_and_resumes_exactly(tmp_path):
    def train(stop_at=None, **options):
        torch.manual_seed(0)
        model, likelihood, steps = fastsb.models.MLP(4, 3, width=8), CategoricalLikelihood(), []

        def count(*_):
            steps.append(None)
            if len(steps) == stop_at:
                raise KeyboardInterrupt

        likelihood.register_forward_hook(count)
        fit(model.bfloat16(), likelihood, X, LABELS, epochs=13, batch_size=30, seed=0, **options)
        return model

    options = {"checkpoint": tmp_path / "run", "checkpoint_seconds": 0}
    with pytest.raises(KeyboardInterrupt):
        train(stop_at=11, **options)
    whole = train()
    assert fastsb.summary(whole).stacks[0].trained
    assert_close(train(**options).state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_compress_scores_and_tunes_a_final_softmax_as_it_would_the_logits():
    layers = nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3)
    fit(nn.Sequential(*layers), CategoricalLikelihood(), X, LABELS, epochs=60, num_samples=1)
    reports = []
    for last in (nn.Identity(), nn.Softmax(1)):
        model = nn.Sequential(layers[0], AdaptiveDepthMLP(16, 2), *layers[1:], last).eval()
        options = {"train": (X, LABELS), "epochs": 2, "budget": None, "seed": 0}
        reports.append(fastsb.compress(model, (X, LABELS), **options).report)
    assert reports[1].before.ece == pytest.approx(reports[0].before.ece, abs=1e-4)
    assert reports[1].after.ece == pytest.approx(reports[0].after.ece, abs=0.01)


def test_compress_keeps_a_list_with_its_rows_and_export_refuses_one(tmp_path):
    x = torch.arange(300.0)[:, None], [*range(300)], [3, 5]
    small = fastsb.compress(
        Labelled(), (x, x[0] / 300), likelihood=GaussianLikelihood(), budget=None
    )
    assert small.report.after.error == pytest.approx(small.report.before.error, rel=0.01)
    with pytest.raises(TypeError, match="got a list with an item for each of its 300 rows"):
        fastsb.export_onnx(small, tmp_path / "net.onnx", x)
