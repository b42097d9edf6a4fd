import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastsb
from fastsb._structure import count_flops
from fastsb.compression import BudgetError
from fastsb.io import open_session
from fastsb.training import CategoricalLikelihood, fit
from tests.compression.coupled import NETWORKS, Block, Transformer, conv, pooled

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

X = torch.randn(512, 2, 6, 6, generator=torch.Generator().manual_seed(0))
Y = X.mean((2, 3)).argmax(1)
GATED = {
    "dense": {"the channels of 1": 40, "the channels of 4": 9},
    "flatten": {"the channels of 0.0": 6},
    "residual": {
        "the channels of 0.0": 8,
        "the channels of 2.branch.0.0": 6,
        "the blocks from 1": 3,
    },
    "attributes": {"the blocks from first": 2},
    "concatenation": {"the channels of a.0": 6, "the channels of b.0": 5, "the channels of c.0": 4},
    "grouped": {"the channels of 0.0": 4, "the channels of 1.0": 6},
    "depthwise": {"the channels of 0.0": 8, "the channels of 2.0": 5},
    "transposed": {"the channels of 0.0": 4, "the channels of 1": 3},
    "excitation": {"the channels of stem.0": 8, "the channels of squeeze.0": 4},
    "transformer": {
        "the channels of layers.1.mlp.1": 40,
        "the heads of layers.2.attention": 4,
        "the blocks from layers.0": 3,
    },
    "stock transformer": {
        "the channels of encoder.layers.0.linear1": 40,
        "the blocks from encoder.layers.0": 3,
    },
}


def network(kind):
    """With batch norms that shift and scale, so that a wrong slice of one shows."""
    model = NETWORKS[kind]()
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                values.data.uniform_(0.5, 1.5)
    return model.eval()


def train(model, epochs=5, **options):
    fit(model, CategoricalLikelihood(), X, Y, epochs=epochs, **{"lr": 1e-2, "seed": 0} | options)
    return model


@pytest.mark.parametrize("kind", NETWORKS)
@torch.no_grad()
def test_it_computes_the_same_and_removal_computes_what_closed_gates_did(kind):
    model = network(kind)
    state, expected = copy.deepcopy(model.state_dict()), model(X[:9])
    gated = fastsb.convert(model, X)
    assert gated.report.gated.items() >= GATED[kind].items()
    torch.testing.assert_close(gated(X[:9]), expected)
    gates = gated.gates
    gates.evidence.uniform_(), gates.seen.fill_(1), gates.total.fill_(1)
    gates.scores.copy_(gates._scores())
    thresholds = gates.scores.unique().tolist()
    for threshold in thresholds[1 :: max(len(thresholds) // 4, 1)] + thresholds[-1:]:
        gates.threshold.fill_(threshold)
        small = gated._plain_module(None)
        torch.testing.assert_close(small(X[:9]), gated(X[:9]), rtol=1e-4, atol=1e-4)
        share = count_flops(small, X[:3]) / count_flops(model, X[:3])
        assert share == pytest.approx(gated.flops_kept)
        assert share < 1
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(model(X[:9]), expected)


@pytest.mark.parametrize("kind", ["residual", "attributes", "grouped", "depthwise", "transformer"])
def test_the_whole_job(kind, tmp_path):
    gated = train(fastsb.convert(model := network(kind), X, max_flops=0.4))
    small = fastsb.compress(gated, (X, Y), budget=None)
    assert type(small) is type(model)
    assert small.report.flops_kept == pytest.approx(gated.flops_kept)
    assert small.report.flops_kept <= 0.4
    assert small.report.before.flops == count_flops(model, X[:3])
    assert "FLOPs" in str(small.report)
    fastsb.save(small, path := tmp_path / "small")
    assert path.stat().st_size == small.report.after.bytes
    again = fastsb.load(path, into=network(kind))
    assert torch.equal(again(X), small(X))
    assert torch.equal(fastsb.load(path, into=again)(X), small(X))


def test_the_result_runs_without_fastsb_and_in_onnxruntime(tmp_path):
    gated = train(fastsb.convert(network("residual"), X, max_flops=0.3))
    small = fastsb.compress(gated, (X, Y), budget=None)
    assert b"fastsb." not in (data := pickle.dumps(small))
    assert pickle.loads(data).report == str(small.report)
    fastsb.export_onnx(small, tmp_path / "small.onnx", X[:4])
    session = open_session((tmp_path / "small.onnx").read_bytes())
    (got,) = session.run(None, {"input": X[:7].numpy()})
    torch.testing.assert_close(torch.from_numpy(got), small(X[:7]), rtol=1e-4, atol=1e-4)


def test_a_result_can_be_converted_again_and_still_loads_into_the_first_model(tmp_path):
    small = network("transformer")
    for _ in range(2):
        gated = train(fastsb.convert(small, X, max_flops=0.6), 2)
        small = fastsb.compress(gated, (X, Y), budget=None)
    fastsb.save(small, tmp_path / "small")
    assert torch.equal(fastsb.load(tmp_path / "small", into=Transformer())(X), small(X))


def test_an_into_that_does_not_match_keeps_its_shapes(tmp_path):
    gated = train(fastsb.convert(network("transformer"), X, max_flops=0.3), 2)
    fastsb.save(fastsb.compress(gated, (X, Y), budget=None), tmp_path / "small")
    other = Transformer()
    other.head = nn.Linear(12, 5)
    state = copy.deepcopy(other.state_dict())
    for into in (other, network("dense")):
        with pytest.raises(ValueError, match="it is unchanged"):
            fastsb.load(tmp_path / "small", into=into)
    torch.testing.assert_close(other.state_dict(), state, rtol=0, atol=0)


def padded():
    """A trained network, with 24 more hidden units and a last block that do nearly nothing."""
    torch.manual_seed(0)
    core = train(nn.Sequential(nn.Flatten(), nn.Linear(72, 8), nn.Tanh(), nn.Linear(8, 3)), 20)
    wide = nn.Sequential(nn.Flatten(), nn.Linear(72, 32), nn.Tanh(), nn.Linear(32, 3))
    with torch.no_grad():
        wide[3].weight.mul_(1e-3)
        wide[1].weight[5:13], wide[1].bias[5:13] = core[1].weight, core[1].bias
        wide[3].weight[:, 5:13], wide[3].bias[:] = core[3].weight, core[3].bias
    return wide.eval()


def test_the_idle_units_go_without_being_asked_for_a_share():
    gated = train(fastsb.convert(padded(), X), lr=1e-4)
    assert gated.gates.kept().nonzero()[:, 0].tolist() == [*range(5, 13)]
    small = fastsb.compress(gated, (X, Y))
    assert small[1].out_features == 8
    assert small.report.after.error <= small.report.before.error + 0.002


def test_an_idle_block_goes_and_a_needed_one_stays():
    model = nn.Sequential(conv(2, 8), Block(8), Block(8), pooled(8))
    model[2].branch[2].weight.data.zero_(), model[2].requires_grad_(False)
    gated = fastsb.convert(train(model), X, width=False, max_flops=0.7)
    small = fastsb.compress(train(gated, lr=1e-4), (X, Y), budget=None)
    assert [type(part) for part in small] == [nn.Sequential, Block, nn.Sequential]


def test_a_missed_budget_is_measured_from_the_original():
    model = train(network("flatten"), 10)
    gated = train(fastsb.convert(model, X, max_flops=0.2), 1, lr=1e-6)
    with pytest.raises(BudgetError, match="raise budget or max_flops") as caught:
        fastsb.compress(gated, (X, Y))
    error = float((model(X).argmax(1) != Y).double().mean())
    assert caught.value.model.report.before.error == pytest.approx(error)


@pytest.mark.parametrize(("labels", "distils"), [(Y, True), (1 - Y, False)])
def test_only_an_original_that_is_better_is_distilled(labels, distils):
    """The rows to fine-tune on have useless labels, so whatever is regained is the teacher's."""
    model = train(nn.Sequential(nn.Flatten(), nn.Linear(72, 32), nn.Tanh(), nn.Linear(32, 2)), 20)
    gated = fastsb.convert(model, X, max_flops=0.3)
    fit(gated, CategoricalLikelihood(), X, labels, epochs=5, seed=0, lr=1e-2)
    with torch.no_grad():
        gated.model[1].weight += 0.2 * torch.randn(32, 72)
    options = {"budget": None, "lr": 0.02, "seed": 0}
    plain = fastsb.compress(gated, (X, labels), **options).report.after.error
    tuned = fastsb.compress(gated, (X, labels), train=(X, 0 * Y), **options).report.after.error
    assert (tuned < plain / 2) == distils


def loop(model, steps, scheduler=None):
    optimizer = torch.optim.Adam(model.train().parameters(), lr=1e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        (F.cross_entropy(model(X[:64]), Y[:64]) + fastsb.kl_loss(model, len(X))).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return model.eval()


def test_a_loop_of_ones_own_reaches_the_share_with_or_without_a_scheduler():
    gated = fastsb.convert(network("dense"), X, max_flops=0.5)
    assert 0.5 < loop(gated, 20).flops_kept <= 1
    assert loop(gated, 290).flops_kept <= 0.5
    assert gated.gates.log_b.any()
    gated = fastsb.convert(network("dense"), X, max_flops=0.5)
    scheduler = fastsb.DepthScheduler(gated, total_steps=20, dataset_size=len(X))
    assert loop(gated, 20, scheduler).flops_kept <= 0.5


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    class Stopping(CategoricalLikelihood):
        left = -1

        def forward(self, *args):
            Stopping.left -= 1
            if Stopping.left == 0:
                raise KeyboardInterrupt
            return super().forward(*args)

    model = network("residual")
    options = {"epochs": 5, "seed": 0, "checkpoint_seconds": 0}
    whole, first, second = (fastsb.convert(model, X, max_flops=0.5) for _ in range(3))
    fit(whole, Stopping(), X, Y, **options)
    Stopping.left = 7
    with pytest.raises(KeyboardInterrupt):
        fit(first, Stopping(), X, Y, checkpoint=tmp_path / "run", **options)
    fit(second, Stopping(), X, Y, checkpoint=tmp_path / "run", **options)
    torch.testing.assert_close(second.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_early_stopping_does_not_go_back_to_the_unpruned_model():
    gated = fastsb.convert(train(network("flatten"), 10), X, max_flops=0.2)
    assert train(gated, 10, validation=(X, Y), patience=1, lr=1e-5).flops_kept <= 0.2


def test_a_gated_model_is_copied_pickled_and_saved_whole(tmp_path):
    model = network("residual")
    gated = fastsb.convert(model, X, max_flops=0.5)
    loop(gated, 100)
    assert gated.flops_kept < 1
    fastsb.save(gated, tmp_path / "gated")
    loaded = fastsb.load(tmp_path / "gated", into=fastsb.convert(model, X, max_flops=0.5))
    for other in (copy.deepcopy(gated), pickle.loads(pickle.dumps(gated)), loaded):
        assert torch.equal(other(X), gated(X))
        assert torch.equal(fastsb.sample(other, X, 2)[1], gated(X))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_it_trains_in_the_models_precision(dtype):
    gated = train(fastsb.convert(network("residual").to(dtype), X, max_flops=0.5), 2)
    assert gated(X.to(dtype)).dtype is dtype
    assert fastsb.compress(gated, (X, Y), budget=None).report.flops_kept <= 0.5


def test_a_hugging_face_encoder_loses_heads_units_and_layers(tmp_path):
    from transformers import BertConfig, BertForSequenceClassification

    def build():
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4}
        return BertForSequenceClassification(BertConfig(vocab_size=9, num_hidden_layers=3, **sizes))

    ids = torch.randint(9, (128, 7))
    x, y = (
        {"input_ids": ids, "attention_mask": (torch.arange(7) <= ids[:, :1]).long()},
        ids[:, 0] % 2,
    )
    gated = fastsb.convert(build(), x, max_flops=0.2)
    assert gated.report.gated["the heads of bert.encoder.layer.1.attention.self"] == 4
    assert gated.report.gated["the channels of bert.encoder.layer.0.intermediate.dense"] == 32
    assert gated.report.gated["the blocks from bert.encoder.layer.0"] == 3
    assert gated.config.num_hidden_layers == 3
    fit(gated, CategoricalLikelihood(), x, y, epochs=3, batch_size=32)
    small = fastsb.compress(gated, (x, y), budget=None)
    assert small.config.num_hidden_layers == len(small.bert.encoder.layer)
    assert small.report.flops_kept <= 0.2
    fastsb.save(small, tmp_path / "small")
    assert torch.equal(fastsb.load(tmp_path / "small", into=build())(**x).logits, small(**x).logits)


class FixedWidth(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.a, self.b, self.c, self.step = nn.Linear(72, 8), nn.Linear(8, 8), nn.Linear(8, 3), step

    def forward(self, x):
        return self.c(self.b(self.step(self.a(x.flatten(1)))).relu())


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda h: h.view(len(h), 8), "does not run without some"),
        (lambda h: h.softmax(1), "mixes them in softmax"),
        (lambda h: h.roll(1, 1), "not those of closed gates"),
        (lambda h: h.roll(-1, 1), "not those of closed gates"),
        (nn.LayerNorm(8), "the LayerNorm at step normalises over them"),
    ],
)
def test_it_says_what_it_left_alone(step, reason):
    report = fastsb.convert(FixedWidth(step), X).report
    assert report.gated == {"the channels of b": 8}
    assert reason in report.left_alone["the channels of a"]
    assert reason in str(report)


def test_skip_width_and_depth():
    model = network("residual")
    report = fastsb.convert(model, X, skip=[model[2], "4"]).report
    assert [label for label in report.gated if "channels" in label] == [
        f"the channels of {k}.branch.0.0" for k in (1, 3)
    ]
    assert (report.gated["the blocks from 1"], report.gated["the blocks from 3"]) == (1, 1)
    assert "is in skip" in report.left_alone["the channels of 0.0"]
    assert [*fastsb.convert(model, X, width=False).report.gated] == ["the blocks from 1"]
    assert "the blocks from 1" not in fastsb.convert(model, X, depth=False).report.gated


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("build", "options", "kind", "message"),
    [
        (lambda: nn.Linear(6, 3), {}, ValueError, "(?s)the Linear has nothing to gate.*outputs"),
        (lambda: nn.Sequential(conv(3, 4)), {}, ValueError, "the Conv2d at 0.0 raises"),
        (lambda: nn.Sequential(torch.jit.script(conv(2, 4))), {}, TypeError, "at 0 is TorchScript"),
        (lambda: fastsb.models.LeNet300(72), {}, TypeError, "has the LWTALinear at layers.1"),
        (lambda: FixedWidth(lambda h: F.dropout(h)), {}, ValueError, "same finite outputs twice"),
        (NETWORKS["dense"], {"skip": ["head"]}, ValueError, "got 'head', which is neither"),
        (NETWORKS["dense"], {"max_flops": 50}, ValueError, "must be a share"),
        (NETWORKS["dense"], {"max_flops": 0.01}, ValueError, "must be at least 0.1"),
    ],
)
def test_errors(build, options, kind, message):
    with pytest.raises(kind, match=message):
        fastsb.convert(build(), X, **options)


def test_compress_needs_the_whole_model_trained():
    gated = fastsb.convert(network("dense"), X)
    with pytest.raises(ValueError, match="must be trained before"):
        fastsb.compress(gated, (X, Y))
    with pytest.raises(TypeError, match="holds it at 0"):
        fastsb.compress(nn.Sequential(gated), (X, Y))
