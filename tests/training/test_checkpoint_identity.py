"""A checkpoint resumes only the model that wrote it, and only if it is whole."""

import pytest
import torch
from torch import nn

from fastsb.nn import AdaptiveDepthMLP, LWTALinear
from fastsb.training import GaussianLikelihood, fit

X = torch.linspace(-2, 2, 120).view(40, 3).sin() * 2


class Step(nn.Module):
    def __init__(self, function=torch.relu, gain=1.0):
        super().__init__()
        self.function, self.gain = function, gain

    def forward(self, h):
        return self.gain * self.function(h)


def make(activation=nn.ReLU, p=0.1, step=None, gated=None, **stack):
    return nn.Sequential(
        *(nn.Linear(3, 8), activation(), nn.Dropout(p), AdaptiveDepthMLP(8, 3, **stack)),
        *(Step(**step or {}), LWTALinear(8, 8, **gated or {}), nn.Linear(8, 1)),
    )


def train(model, path):
    return fit(model, GaussianLikelihood(), X, X[:, 0], epochs=3, checkpoint=path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"activation": nn.Sigmoid}, "ReLU"),
        ({"p": 0.5}, r"\.p is 0.1"),
        ({"prior": (9.0, 1.0)}, "prior"),
        ({"temperature": 0.7}, "temperature"),
        ({"negative_slope": 0.3}, "negative_slope"),
        ({"gated": {"alpha": 3.0}}, "alpha"),
        ({"step": {"gain": 2.0}}, "gain"),
        ({"step": {"function": torch.cos}}, "other outputs"),
    ],
)
def test_another_model_is_refused_and_nothing_changes(change, cause, tmp_path):
    history = train(make(), path := tmp_path / "run")
    other, stored = make(**change), path.read_bytes()
    before = {name: value.clone() for name, value in other.state_dict().items()}
    with pytest.raises(ValueError, match=f"belongs to another run.*{cause}"):
        train(other, path)
    torch.testing.assert_close(other.state_dict(), before, rtol=0, atol=0)
    assert path.read_bytes() == stored
    assert train(make(), path) == history


def test_a_changed_byte_is_noticed_wherever_it_is(tmp_path):
    history = train(make(), path := tmp_path / "run")
    data = path.read_bytes()
    tensors = 8 + int.from_bytes(data[:8], "little")
    loss = data.index(repr(history.loss[0])[:8].encode()) + 4
    for at in (loss, *range(tensors, len(data), 397), len(data) - 1):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        with pytest.raises(ValueError, match="damaged"):
            train(make(), path)
