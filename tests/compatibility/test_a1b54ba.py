"""What release 0.2.0 stored still opens, predicts as it did, and resumes."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.utils.data import DataLoader, TensorDataset

import fastsb
from fastsb.training import CategoricalLikelihood, fit
from tests.compatibility import stored_a1b54ba as stored
from tests.compatibility import stored_gates
from tests.compatibility.stored import IMAGE, answers, outputs, rows
from tests.compatibility.test_releases import check
from tests.compression.coupled import StockTransformer, Transformer

RELEASE = Path(__file__).parent / "a1b54ba"
pytestmark = pytest.mark.filterwarnings("ignore:these weights were trained with the blocks'")


def pickled(name):
    return torch.load(RELEASE / "pickles.pt", weights_only=False)[name]


def from_state_dict(name, model):
    model.load_state_dict(torch.load(RELEASE / "state_dicts.pt")[name])
    return model


@pytest.mark.parametrize("name", stored.NETWORKS)
def test_a_network_in_each_form(name):
    (build, shape), path = stored.NETWORKS[name], RELEASE / f"{name}.fastsb"
    models = [fastsb.load(path, into=build()), from_state_dict(name, build()), pickled(name)]
    models += [fastsb.load(path)] if name in stored.WITH_ARCHITECTURE else []
    for model in models:
        check(RELEASE, name, outputs(model, shape))


@pytest.mark.parametrize("name", stored.NETWORKS)
def test_a_pickled_network_is_saved_again_and_trains_on(name, tmp_path):
    model, (build, shape) = pickled(name), stored.NETWORKS[name]
    fastsb.save(model, tmp_path / "again")
    check(RELEASE, name, outputs(fastsb.load(tmp_path / "again", into=build()), shape))
    options = {"epochs": 30, "num_samples": 2, "kl_weight": 1, "kl_warmup": 0}
    losses = fit(model, CategoricalLikelihood(), *rows(shape), **options).loss
    assert np.mean(losses[-5:]) < np.mean(losses[:5])


def test_a_converted_model_is_compressed_as_it_was():
    for gated in (pickled("gated"), from_state_dict("gated", stored.converted())):
        check(RELEASE, "gated", stored.plain_outputs(gated))
        small = fastsb.compress(gated, rows(IMAGE), budget=None, round_weights=True)
        check(RELEASE, "small", stored.plain_outputs(small))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_converted_transformers_in_which_the_release_found_other_groups(tmp_path):
    found, x = torch.load(RELEASE / "transformers.pt", weights_only=False), stored_gates.X
    loaded = fastsb.convert(StockTransformer(), x, max_flops=0.6).eval()
    assert len(loaded.gates.scores) > len(found["state"]["gates.scores"])
    loaded.load_state_dict(found["state"])
    path = shutil.copy(RELEASE / "stock.checkpoint", tmp_path)
    resumed = stored_gates.trained(StockTransformer(), checkpoint=path)
    stock, own, small = found["outputs"]
    for gated, expected in ((loaded, stock), (resumed, stock), (found["pickle"], own)):
        for model in (gated, fastsb.compress(gated)):
            torch.testing.assert_close(model(x), expected, rtol=1e-4, atol=1e-5)
    model = fastsb.load(RELEASE / "fewer_heads.fastsb", into=Transformer())
    assert any(layer.attention.num_heads < 4 for layer in model.layers)
    torch.testing.assert_close(model(x), small, rtol=1e-4, atol=1e-5)


def test_a_compressed_converted_model():
    path = RELEASE / "small.fastsb"
    for small in (pickled("small"), fastsb.load(path), fastsb.load(path, into=stored.original())):
        check(RELEASE, "small", stored.plain_outputs(small))


def test_likelihoods_and_a_predictive_distribution():
    loaded = fastsb.load(RELEASE / "likelihoods.fastsb")
    rebuilt = from_state_dict("likelihoods", stored.likelihoods())
    for likelihoods in (loaded, rebuilt, pickled("likelihoods")):
        check(RELEASE, "likelihoods", stored.entropies(likelihoods))
    check(RELEASE, "bernoulli", pickled("bernoulli").probs)


@pytest.mark.parametrize("name", stored.CHECKPOINTED)
def test_a_checkpoint_resumes_within_the_search(name, tmp_path):
    path = shutil.copy(RELEASE / f"{name}-searching.checkpoint", tmp_path)
    model, losses, steps = stored.search(name, path)
    assert (len(losses), steps) == (20, 3 * (20 - stored.EPOCHS_DONE))
    assert fastsb.summary(model).stacks[0].trained
    with np.load(RELEASE / "expected.npz") as expected:
        unbroken = expected[f"{name}_losses"]
    assert_allclose(losses[: stored.EPOCHS_DONE], unbroken[: stored.EPOCHS_DONE], rtol=1e-3)
    # The rest of the search has another schedule than in the release. A loader's batches may also
    # be drawn in another order.
    if name in ("arrays", "dataset"):
        assert_allclose(losses[:8], unbroken[:8], rtol=0.02)
    assert losses[-1] < losses[0]
    assert stored.search(name, path)[1:] == (losses, 0)


@pytest.mark.parametrize("name", stored.LATE)
def test_a_checkpoint_resumes_after_the_search(name, tmp_path):
    path = shutil.copy(RELEASE / f"{name}-late.checkpoint", tmp_path)
    losses = stored.late_run(name, path)[2]
    with np.load(RELEASE / "late.npz") as expected:
        assert_allclose(losses[:15], expected[name][:15], rtol=1e-5)
        # The release added the sticks' KL term, and gave an ensemble's members the same batches.
        assert losses[-1] < expected[name][-1] + 0.03
        assert losses[-1] > expected[name][-1] - 0.3
    assert stored.late_run(name, path)[2] == losses


@pytest.mark.parametrize("name", ["dataset", "loader", "stream"])
def test_a_checkpoint_of_a_loader_is_refused_for_other_rows(name, tmp_path):
    path = shutil.copy(RELEASE / f"{name}-searching.checkpoint", tmp_path)
    other = TensorDataset(torch.randn(60, 1), torch.randn(60))
    data = {"dataset": other, "loader": DataLoader(other, 20), "stream": [*DataLoader(other, 20)]}
    with pytest.raises(ValueError, match="another run: its data"):
        stored.search(name, path, data=[data[name]])


def test_a_checkpoint_in_half_precision_gains_its_master_weights(tmp_path):
    path = shutil.copy(RELEASE / "bfloat16.checkpoint", tmp_path)
    # A fifth step would raise, so only the last four of the eight are left to take.
    assert_allclose(stored.in_bfloat16(path, stop_at_step=5), stored.in_bfloat16(None), rtol=0.03)


def test_a_scheduler_goes_on_from_within_its_search():
    state = torch.load(RELEASE / "scheduler.pt")
    assert state["scheduler"]["steps"] < state["scheduler"]["search_steps"]
    check(RELEASE, "scheduler", stored.own_loop(state)["model"]["stack.sticks.log_a"])


@pytest.mark.parametrize("suffix", ["fastsb", "pickle"])
@pytest.mark.parametrize("name", stored.ESTIMATORS)
def test_an_estimator_predicts_and_saves_again(name, suffix, tmp_path):
    path = RELEASE / f"{name}.{suffix}"
    estimator = fastsb.load(path) if suffix == "fastsb" else pickle.loads(path.read_bytes())
    check(RELEASE, name, stored.estimator_answers(estimator))
    fastsb.save(estimator, tmp_path / "again")
    check(RELEASE, name, stored.estimator_answers(fastsb.load(tmp_path / "again")))


def test_an_estimator_of_format_3():
    found = answers(fastsb.load(RELEASE / "format-3.fastsb"))
    assert_allclose(found, np.load(RELEASE / "format-3.npy"), rtol=1e-4, atol=1e-5)


def test_a_pickled_distribution_and_evaluation():
    distribution, evaluation = pickle.loads((RELEASE / "results.pickle").read_bytes())
    check(RELEASE, "results", [*distribution.ppf(0.9), *evaluation.scores["fastsb"].values()])
