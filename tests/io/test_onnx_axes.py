"""An exported graph is right at every size that it declares, and says which axes it has fixed."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastsb
from fastsb.io import open_session
from fastsb.models import ConvNet
from tests.io.test_user_code import ReadsItsHook, chain

full = pytest.mark.full


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.gain = function, nn.Parameter(torch.ones(()))

    def forward(self, *tensors):
        return self.gain * self.function(*tensors)


@pytest.fixture
def export(tmp_path):
    def run(model, example, **options):
        """Return the inputs' shapes with None for a free axis, the warnings and the session."""
        with warnings.catch_warnings(record=True, action="always") as caught:
            fastsb.export_onnx(model, tmp_path / "model.onnx", example, **options)
        session = open_session((tmp_path / "model.onnx").read_bytes())
        shapes = [
            [n if isinstance(n, int) else None for n in i.shape] for i in session.get_inputs()
        ]
        messages = [str(w.message) for w in caught if "ONNX graph" in str(w.message)]
        return shapes, "".join(messages), session

    return run


def assert_same(session, model, *tensors):
    feed = {i.name: t.numpy() for i, t in zip(session.get_inputs(), tensors, strict=True)}
    got = torch.from_numpy(session.run(None, feed)[0])
    torch.testing.assert_close(got, model(*tensors), rtol=1e-4, atol=1e-4)


def branch(condition):
    return lambda x: -x if condition(x.shape[-1]) else x + 1


LENGTH_MATTERS = {
    "far threshold": branch(lambda n: n > 512),
    "adaptive pooling": lambda x: F.adaptive_avg_pool2d(x[:, None], (1, 2)),
    "too far to try": branch(lambda n: n // 3 > 1_000_000),
    "short": branch(lambda n: n < 4),
    "parity": branch(lambda n: n % 2),
    "modulo": branch(lambda n: n % 100 == 37),
    "one size": branch(lambda n: n == 777),
    "as a number": branch(lambda n: int(n) > 1000),
    "agrees where it starts": lambda x: (x[:, :700] if x.shape[1] > 512 else x).sum(1),
    "a loop": lambda x: sum(x[:, i] for i in range(x.shape[1])),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[full] * (i > 1)) for i, name in enumerate(LENGTH_MATTERS)]
)
def test_a_length_that_changes_the_computation_is_fixed(name, export):
    model = Function(LENGTH_MATTERS[name])
    shapes, message, session = export(model, torch.zeros(1, 16))
    assert shapes == [[None, 16]]
    assert "axis 1 of input is fixed at 16, because" in message
    assert_same(session, model, torch.randn(5, 16))


@full
@pytest.mark.parametrize("size", [(8, 8), (8, 6)])
def test_a_comparison_of_two_axes(size, export):
    model = Function(lambda x: x + 1 if x.shape[1] == x.shape[2] else -x)
    shapes, message, _ = export(model, torch.randn(2, *size))
    assert shapes == [[None, *size]]
    assert "axis 1 of input" in message


@full
def test_only_the_axis_at_fault_is_fixed(export):
    model = Function(branch(lambda n: n > 40))
    shapes, _, session = export(model, torch.randn(2, 8, 8))
    assert shapes == [[None, None, 8]]
    assert_same(session, model, torch.randn(1, 50, 8))


@full
def test_a_branch_that_needs_two_large_axes(export):
    model = Function(lambda x: -x if x.shape[1] > 90 and x.shape[2] > 90 else x + 1)
    assert export(model, torch.randn(2, 8, 6))[0] == [[None, 8, 6]]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: -x if x.shape[0] > 100 else x + 1,
        pytest.param(lambda x: -x if x.shape[0] == 1 else x + 1, marks=full),
        pytest.param(lambda x: -x if x.shape[0] < 5 else x + 1, marks=full),
        pytest.param(lambda x: -x if len(x) > 100 else x + 1, marks=full),
        pytest.param(lambda x: torch.stack([row + 1 for row in x]), marks=full),
    ],
)
def test_a_branch_on_the_number_of_rows_fixes_it_at_the_examples(function, export):
    shapes, message, session = export(model := Function(function), torch.randn(4, 6))
    assert shapes == [[4, None]]
    assert "the number of rows is fixed at 4" in message
    assert_same(session, model, torch.randn(4, 11))


@full
def test_inputs_that_share_a_length(export):
    example = torch.randn(2, 6), torch.ones(2, 6)
    model = Function(lambda x, mask: (x * mask).sum(1))
    shapes, message, session = export(model, example)
    assert (shapes, message) == ([[None, None]] * 2, "")
    assert_same(session, model, torch.randn(3, 40), torch.rand(3, 40))
    with pytest.raises(Exception, match="Reshape"):
        assert_same(session, model, torch.randn(3, 40), torch.rand(3, 1))
    model = Function(lambda x, mask: x * mask if mask.shape[1] < 300 else x)
    assert export(model, example)[0] == [[None, 6]] * 2


@full
def test_lengths_that_are_right_only_when_equal_must_stay_equal(export):
    model = Function(lambda x, y: x.sum(1) + y.sum(1) if x.shape[1] <= y.shape[1] else x.sum(1))
    shapes, message, session = export(model, (torch.randn(2, 6), torch.randn(2, 6)))
    assert (shapes, message) == ([[None, None]] * 2, "")
    assert_same(session, model, torch.randn(3, 40), torch.randn(3, 40))
    with pytest.raises(Exception, match="Reshape"):
        assert_same(session, model, torch.randn(3, 40), torch.randn(3, 20))


@full
def test_stored_draws(export):
    class Signals(nn.Module):
        def __init__(self, longest):
            super().__init__()
            self.stack, self.longest = fastsb.nn.AdaptiveDepthConv1d(4, 2), longest

        def forward(self, x):
            return self.stack(
                F.avg_pool1d(x, 2) if self.longest and x.shape[2] > self.longest else x
            )

    x, model = torch.randn(2, 4, 16), Signals(None).eval()
    shapes, message, session = export(model, x, num_samples=2)
    assert (shapes, message) == ([[None, 4, None]], "")
    assert_same(session, lambda x: fastsb.sample(model, x, 2, seed=0), torch.randn(3, 4, 41))
    assert export(Signals(100), x, num_samples=2)[0] == [[None, 4, 16]]


@full
def test_a_convolutional_network_keeps_its_free_axes(export):
    shapes, message, session = export(model := ConvNet(width=4).eval(), torch.randn(1, 1, 12, 12))
    assert (shapes, message) == ([[None, 1, None, None]], "")
    assert_same(session, model, torch.randn(2, 1, 31, 18))


@full
@pytest.mark.parametrize("longest", [64, 5000])
def test_a_transformer_keeps_its_free_length(longest, export):
    class Transformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.positions = nn.Embedding(20, 8), nn.Parameter(torch.randn(longest, 8))
            self.layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)

        def forward(self, ids, padding):
            h = self.words(ids) + self.positions[: ids.shape[1]]
            return self.layer(h, src_key_padding_mask=padding)[:, -1]

    def batch(length):
        return torch.randint(20, (3, length)), (torch.arange(length) < 2).repeat(3, 1)

    shapes, message, session = export(model := Transformer().eval(), batch(7))
    assert (shapes, message) == ([[None, None]] * 2, "")
    assert_same(session, model, *batch(64))


@full
@pytest.mark.parametrize("kind", [nn.LSTM, nn.RNN])
def test_a_recurrent_layer_has_a_free_length_unless_it_is_unrolled(kind, export):
    model = nn.Sequential(kind(3, 4, batch_first=True), Function(lambda outputs: outputs[0][:, -1]))
    shapes, message, session = export(model, torch.randn(2, 7, 3))
    if shapes == [[None, 7, 3]]:
        assert kind is nn.RNN
        assert "axis 1 of input is fixed at 7" in message
    assert_same(session, model, torch.randn(3, shapes[0][1] or 20, 3))


@full
def test_plain_layers_that_were_fitted_to_one_size_take_no_other(export):
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(32, 2)).eval()
    model[2].weight.data[:, ::3] = 0  # The graph then picks the other inputs by their positions.
    assert export(model, torch.randn(2, 1, 6, 6))[:2] == ([[None, 1, 6, 6]], "")


def test_hooks_that_watch_see_no_tensor_of_the_export(export):
    model, x, seen = chain(), torch.randn(2, 4), []
    model[0].register_forward_hook(lambda m, inputs, output: seen.append(output.max().item()))
    shapes, message, session = export(model, None)
    assert (shapes, message, seen) == ([[None, 4]], "", [])
    assert_same(session, model, x)


@full
def test_a_hook_that_the_model_reads_is_exported(export):
    (model := ReadsItsHook().eval())(x := torch.randn(2, 4))
    assert_same(export(model, x)[2], model, torch.randn(5, 4))
