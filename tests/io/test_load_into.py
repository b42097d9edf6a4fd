"""`load(into=)` gives a model that computes what the saved one did, or names a difference."""

import functools
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastsb
from fastsb.io import deserialise, serialise_any
from fastsb.nn import AdaptiveDepthMLP, LWTALinear
from tests.io.test_checksum import Skip


class Beside(nn.Module):
    """It branches, so its file holds no architecture."""

    def __init__(self, part):
        super().__init__()
        self.part, self.linear = part, nn.Linear(4, 4)

    def forward(self, x):
        return self.part(x) + self.linear(x)


class Pool(nn.Module):
    power = 1

    def __init__(self, p=3.0, mode="sum", sizes=(1, 2), gain=1, eps=0.1, function=torch.relu):
        super().__init__()
        self.p, self.mode, self.sizes, self._gain = p, mode, [*sizes], gain
        self.config, self.function = SimpleNamespace(eps=eps), function

    def _scaled(self, x):
        return self._gain * x + self.config.eps

    def forward(self, x):
        parts = []
        for size in self.sizes:
            parts.append(self.function(self._scaled(x)) ** self.p * size**self.power)
        return getattr(torch.stack(parts), self.mode)(0)


class Square(nn.Module):
    def forward(self, x):
        return x * x


class Cube(nn.Module):
    def forward(self, x):
        return x * x * x


def encoder(**options):
    return nn.TransformerEncoderLayer(4, **{"nhead": 2, "dim_feedforward": 4} | options)


def in_order(*names):
    return nn.Sequential(OrderedDict((name, getattr(nn, name)()) for name in names))


def leaky(slope):
    return Pool(function=functools.partial(F.leaky_relu, negative_slope=slope))


DIFFERENT = [
    ("num_heads", encoder, lambda: encoder(nhead=1)),
    ("norm_first", encoder, lambda: encoder(norm_first=True)),
    ("batch_first", encoder, lambda: encoder(batch_first=True)),
    ("activation_relu_or_gelu", encoder, lambda: encoder(activation="gelu")),
    ("mode", lambda: nn.Upsample(4), lambda: nn.Upsample(4, mode="linear")),
    ("mode", lambda: nn.RNN(4, 4), lambda: nn.RNN(4, 4, nonlinearity="relu")),
    ("beta", nn.Softplus, lambda: nn.Softplus(2)),
    ("norm", nn.PairwiseDistance, lambda: nn.PairwiseDistance(1)),
    ("eps", lambda: nn.RMSNorm(4), lambda: nn.RMSNorm(4, 0.1)),
    ("approximate", nn.GELU, lambda: nn.GELU("tanh")),
    ("dilation", lambda: nn.Conv1d(4, 4, 1), lambda: nn.LazyConv1d(4, 1, dilation=2)),
    ("threshold", lambda: LWTALinear(4, 4), lambda: LWTALinear(4, 4, threshold=0.3)),
    (
        "max_keep_rate",
        lambda: AdaptiveDepthMLP(4, 2),
        lambda: AdaptiveDepthMLP(4, 2, max_keep_rate=0.9),
    ),
    ("order of the layers", lambda: in_order("ELU", "Tanh"), lambda: in_order("Tanh", "ELU")),
    ("class", Square, Cube),
    ("p", Pool, lambda: Pool(p=2.0)),
    ("mode", Pool, lambda: Pool(mode="mean")),
    ("sizes", Pool, lambda: Pool(sizes=(1, 3))),
    ("sizes", lambda: Pool(sizes=range(100)), lambda: Pool(sizes=range(101))),
    ("_gain", Pool, lambda: Pool(gain=2)),
    ("config.eps", Pool, lambda: Pool(eps=0.2)),
    ("power", Pool, type("Pool", (Pool,), {"power": 2})),
    ("function", Pool, lambda: Pool(function=torch.tanh)),
    ("function", lambda: Pool(function=lambda x: x * 2), lambda: Pool(function=lambda x: x * 3)),
    ("function", lambda: leaky(0.1), lambda: leaky(0.2)),
]


@pytest.mark.parametrize("wrap", [Beside, nn.Sequential])
@pytest.mark.parametrize(("name", "make", "make_other"), DIFFERENT)
def test_another_setting_is_refused(name, make, make_other, wrap):
    data = serialise_any(wrap(make()))
    deserialise(data, into=wrap(make()))
    cause = "class" if wrap is nn.Sequential and name == "dilation" else name
    with pytest.raises(ValueError, match=f"({cause} at .* must be|one after another).*unchanged"):
        deserialise(data, into=wrap(make_other()))


class InUse(nn.Module):
    def __init__(self, run_name="first", sharpness=1.0):
        super().__init__()
        self.linear, self.run_name, self.sharpness = nn.Linear(4, 4), run_name, sharpness
        self.calls, self.rows, self.sizes, self.cached_rows, self.ones = 0, [], {}, 0, None
        self.temperature = 1.0
        self.epoch = None

    def sharpen(self):
        self.sharpness = 2 * self.sharpness

    def forward(self, x):
        self.calls += 1
        self.rows.append(len(x))
        self.sizes[len(x)] = True
        if len(x) > self.cached_rows:
            self.cached_rows, self.ones = len(x), torch.ones(len(x), 1)
        h = self.linear(x) * self.sharpness / self.temperature
        return h + self.ones[: len(x)] * self.calls


def test_state_that_changes_in_use_is_no_difference():
    saved, x = InUse(), torch.randn(5, 4)
    saved(x)
    saved.sharpen()
    saved.temperature, saved.epoch = 0.5, 3
    assert torch.equal(deserialise(serialise_any(saved), into=InUse("second"))(x), saved(x))


def test_a_refused_model_keeps_its_attributes():
    saved, other = nn.ModuleList([InUse(), nn.Softplus()]), nn.ModuleList([InUse(), nn.Softplus(2)])
    saved[0].temperature = 0.5
    with pytest.raises(ValueError, match="beta"):
        deserialise(serialise_any(saved), into=other)
    assert other[0].temperature == 1


@pytest.mark.parametrize("wrap", [Beside, nn.Sequential])
@pytest.mark.parametrize(
    ("make", "make_other"),
    [
        (nn.ReLU, lambda: nn.ReLU(inplace=True)),
        (nn.Dropout, lambda: nn.Dropout(0.1)),
        (encoder, lambda: encoder(dropout=0.0)),
        (lambda: nn.BatchNorm1d(4), lambda: nn.BatchNorm1d(4, momentum=0.5)),
        (lambda: LWTALinear(4, 4), lambda: LWTALinear(4, 4, temperature=0.1, gates=False)),
        (lambda: AdaptiveDepthMLP(4, 2), lambda: AdaptiveDepthMLP(4, 2, prior=(2.0, 2.0))),
        (lambda: Pool(p=3), lambda: Pool(p=3.0, function=F.relu)),
    ],
)
def test_what_does_not_change_the_outputs_may_differ(make, make_other, wrap):
    saved, x = wrap(make()).eval(), torch.randn(5, 4)
    assert torch.equal(deserialise(serialise_any(saved), into=wrap(make_other()))(x), saved(x))


@pytest.mark.parametrize("wrap", [Beside, nn.Sequential])
def test_a_residual_may_be_inferred_in_one_model_and_given_in_the_other(wrap):
    def make(adds_residual):
        return wrap(fastsb.nn.AdaptiveDepth([Skip()], 4, adds_residual=adds_residual)).eval()

    x = torch.randn(5, 4)
    for first, second in ((None, None), (None, True), (True, None)):
        saved = make(first)
        assert torch.equal(deserialise(serialise_any(saved), into=make(second))(x), saved(x))
    with pytest.raises(ValueError, match=r"adds_residual at .* must be true, and is false"):
        deserialise(serialise_any(make(None)), into=make(False))


def test_an_attribute_of_another_version_of_torch_is_skipped():
    saved, x = Beside(nn.Upsample(4)).eval(), torch.randn(2, 4, 4)
    expected = saved(x)
    del saved.part.recompute_scale_factor
    assert torch.equal(deserialise(serialise_any(saved), into=Beside(nn.Upsample(4)))(x), expected)


@pytest.mark.full
def test_a_hugging_face_model(tmp_path):
    transformers = pytest.importorskip("transformers")

    def bert(**options):
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 8, "vocab_size": 9}
        config = transformers.BertConfig(**sizes | {"num_attention_heads": 2} | options)
        return transformers.BertForSequenceClassification(config)

    bert().save_pretrained(tmp_path)
    saved = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    x = torch.randint(9, (2, 5))
    saved.gradient_checkpointing_enable()
    saved.config.use_cache = False
    saved(x, labels=torch.tensor([0, 1]), output_hidden_states=True)
    fastsb.save(saved, path := tmp_path / "model")
    loaded = fastsb.load(path, into=bert(hidden_dropout_prob=0.3))
    torch.testing.assert_close(loaded(x).logits, saved(x).logits)
    for options in ({"num_attention_heads": 4}, {"hidden_act": "gelu_new"}, {"is_decoder": True}):
        with pytest.raises(ValueError, match="into must be built as"):
            fastsb.load(path, into=bert(**options))
