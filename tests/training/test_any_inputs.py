"""Tuples and mappings in and out of `sample`, `fit` and `predict`."""

from collections import UserDict

import numpy as np
import pytest
import torch
from torch import nn

import fastsb
from fastsb.models import MLP
from fastsb.training import CategoricalLikelihood, GaussianLikelihood, fit, predict
from tests.pytorch.graphs import Encoder, tokens


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = MLP(2, width=8)

    def forward(self, a, b, scale=1.0):
        out = self.net(torch.cat([a, b], 1)) * scale
        return out, [a + b, None]


def test_sample_keeps_the_structure_of_the_outputs_over_chunks():
    model, (x, _) = Encoder(), tokens(11)
    model.stack.sticks.open(1)
    whole = fastsb.sample(model, UserDict(x), 3, seed=0)
    assert (whole["logits"].shape, whole["pooled"].shape) == ((3, 11, 2), (3, 11, 8))
    assert whole["penalty"] is None
    torch.testing.assert_close(fastsb.sample(model, (*x.values(),), 3, seed=0, chunk_size=4), whole)
    other_padding = x | {"ids": torch.where(x["mask"], x["ids"], 0)}
    torch.testing.assert_close(fastsb.sample(model, other_padding, 3, seed=0), whole)


def test_constants_are_passed_on():
    model, (a, b) = Pair(), torch.randn(2, 5, 1)
    out, (total, nothing) = fastsb.sample(model, (a, b, 2.0), 3, seed=0, chunk_size=2)
    torch.testing.assert_close(out, 2 * fastsb.sample(model.net, torch.cat([a, b], 1), 3, seed=0))
    assert (nothing, torch.equal(total[2], a + b)) == (None, True)


def test_fit_scores_the_logits_of_a_mapping_and_resumes(tmp_path):
    model, likelihood, (x, y) = Encoder(), CategoricalLikelihood(), tokens(200)
    options = {"epochs": 12, "batch_size": 40, "validation": tokens(30), "seed": 0}
    history = fit(model, likelihood, x, y, checkpoint=tmp_path / "run", **options)
    arrays = {name: value.numpy() for name, value in x.items()}
    assert torch.equal(predict(model, likelihood, arrays, num_samples=4).probs.argmax(1), y)
    assert fit(Encoder(), likelihood, x, y, checkpoint=tmp_path / "run", **options) == history
    with pytest.raises(ValueError, match="another run: its data"):
        fit(
            model,
            likelihood,
            x | {"mask": ~x["mask"] | x["mask"]},
            y,
            checkpoint=tmp_path / "run",
            **options,
        )


def test_a_tuple_of_arrays_trains_as_their_concatenation():
    a, b = np.random.default_rng(0).normal(size=(2, 60, 1))
    models = Pair(), MLP(2, width=8)
    models[1].load_state_dict(models[0].net.state_dict())
    losses = [
        fit(model, GaussianLikelihood(), x, a * b, epochs=3, num_samples=1, seed=0).loss
        for model, x in zip(models, [(a, b), np.c_[a, b]], strict=True)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_a_tuple_of_rows_is_still_one_array(rows):
    model, likelihood, x = MLP(2, width=4), GaussianLikelihood(), torch.randn(rows, 2)
    for given in (tuple(x.numpy()), tuple(map(tuple, x.tolist()))):
        assert torch.equal(*(predict(model, likelihood, v).mean for v in (given, x)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"mask": torch.ones(3, 6).bool()},
            ValueError,
            r"x\['mask'\] must have the 4 rows of x\['ids'\]",
        ),
        ({"labels": torch.ones(4)}, TypeError, r"arguments of forward\(ids, mask, num_samples\)"),
        ({"mask": torch.full((4, 6), torch.nan)}, ValueError, r"x\['mask'\] must be finite"),
        ({"ids": [[1]], "mask": [[True]]}, TypeError, "return_tensors='pt'"),
    ],
)
def test_bad_inputs(change, error, message):
    x, y = tokens(4)
    with pytest.raises(error, match=message):
        fit(Encoder(), CategoricalLikelihood(), x | change, y)


@pytest.mark.parametrize("output", [None, "text", {"loss": torch.ones(())}, (None, 3)])
def test_an_output_without_a_tensor(output):
    model = nn.Linear(2, 2)
    model.forward = lambda x: output
    with pytest.raises(TypeError, match=r"output must be a torch\.Tensor, or a tuple or a mapping"):
        fastsb.sample(model, torch.ones(3, 2))
