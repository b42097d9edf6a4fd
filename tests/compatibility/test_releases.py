"""What each release stored still opens, and predicts as it did."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import fastsb
from fastsb.cli import main
from tests.compatibility import stored


@pytest.fixture(params=["d8bb1a7"])
def release(request):
    return Path(__file__).parent / request.param


def check(release, name, found):
    """To within the rounding of another instruction set."""
    with np.load(release / "expected.npz") as expected:
        assert_allclose(found, expected[name], rtol=1e-4, atol=1e-5, err_msg=name)


def check_network(release, name, model):
    shape = stored.IMAGE if name == "compressed" else stored.NETWORKS[name][1]
    check(release, name, stored.outputs(model, shape))


def test_a_model_file_of_networks(release):
    models = fastsb.load(release / "networks.fastsb")
    assert [*models] == [*stored.SAVED, "compressed"]
    for name, model in models.items():
        check_network(release, name, model)


@pytest.mark.parametrize("name", stored.NETWORKS)
def test_a_state_dict(release, name):
    model = stored.NETWORKS[name][0]()
    model.load_state_dict(torch.load(release / "state_dicts.pt")[name])
    check_network(release, name, model)


@pytest.mark.parametrize("name", [*stored.NETWORKS, "compressed"])
def test_a_pickled_network_predicts_and_trains_on(release, name):
    model = torch.load(release / "pickles.pt", weights_only=False)[name]
    check_network(release, name, model)
    x, y = stored.rows(stored.IMAGE if name in ("convnet", "lwta", "compressed") else stored.ROW)
    likelihood = fastsb.training.CategoricalLikelihood()
    losses = fastsb.training.fit(model, likelihood, x, y, epochs=30, num_samples=2).loss
    assert np.mean(losses[-5:]) < np.mean(losses[:5])


def test_other_pickled_objects(release):
    found = torch.load(release / "pickles.pt", weights_only=False)
    assert found["likelihood"].log_scale.exp().item() == pytest.approx(0.25)
    assert len(found["history"].loss) == 1
    assert str(found["summary"]) == str(fastsb.summary(found["mlp"]))
    assert "threshold 0.9489" in str(found["compressed"].report)


@pytest.mark.parametrize("state", ["finished", "unfinished"])
@pytest.mark.parametrize("name", stored.CHECKPOINTED)
def test_a_checkpoint_resumes(release, name, state, tmp_path):
    path = shutil.copy(release / f"{name}-{state}.checkpoint", tmp_path)
    # The fifth step would raise: at most the last four of the eight are left to take.
    model, losses = stored.train(name, path, stop_at_step=5 if state == "unfinished" else 1)
    check(release, f"{name}_losses", losses)
    check_network(release, name, model)


@pytest.mark.parametrize("suffix", ["fastsb", "pickle"])
@pytest.mark.parametrize("name", stored.ESTIMATORS)
def test_an_estimator_predicts_and_saves_again(release, name, suffix, tmp_path):
    path = release / f"{name}.{suffix}"
    estimator = fastsb.load(path) if suffix == "fastsb" else pickle.loads(path.read_bytes())
    check(release, name, stored.answers(estimator))
    fastsb.save(estimator, tmp_path / "again")
    check(release, name, stored.answers(fastsb.load(tmp_path / "again")))


def test_a_study_has_nothing_left_to_do_and_reports(release, tmp_path, capsys):
    study = shutil.copytree(release / "study", tmp_path / "study")
    assert main([*stored.STUDY, str(study)]) == 0
    assert "6 jobs, 0 to do" in capsys.readouterr().out
    assert "spirals" in (study / "report.html").read_text("utf-8").lower()
    assert (study / "summary.jsonl").read_bytes() == (release / "study/summary.jsonl").read_bytes()
