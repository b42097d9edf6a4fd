"""What each release stored still opens, and predicts as it did."""

import importlib
import io
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import fastsb
from fastsb import _pickles
from fastsb.cli import main
from tests.compatibility import stored
from tests.helpers import python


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
    options = {"epochs": 30, "num_samples": 2, "kl_weight": 1, "kl_warmup": 0}
    losses = fastsb.training.fit(model, likelihood, x, y, **options).loss
    assert np.mean(losses[-5:]) < np.mean(losses[:5])


def test_other_pickled_objects(release):
    found = torch.load(release / "pickles.pt", weights_only=False)
    assert found["likelihood"].log_scale.exp().item() == pytest.approx(0.25)
    assert len(found["history"].loss) == 1
    assert str(found["summary"]) == str(fastsb.summary(found["mlp"]))
    assert "threshold 0.9489" in str(found["compressed"].report)


def test_pickles_of_the_remaining_classes(release):
    found, expected = torch.load(release / "more_pickles.pt", weights_only=False)
    assert_allclose(stored.more_answers(found), expected, rtol=1e-4, atol=1e-5)
    assert (found["unfitted"].width, found["summary"].gated[0].blocks) == (3, 2)
    assert isinstance(found["error"], fastsb.compression.BudgetError)
    assert found["functions"][:3] == (fastsb.kl_loss, fastsb.compress, fastsb.load)


class Recording(pickle.Unpickler):
    def find_class(self, module, name):
        self.found.add((module, name))
        return super().find_class(module, name)


def test_new_pickles_name_public_classes_only(release):
    old = [torch.load(release / "pickles.pt", weights_only=False)]
    old += [pickle.loads((release / f"{name}.pickle").read_bytes()) for name in stored.ESTIMATORS]
    new = stored.more_objects() | {name: build() for name, (build, _) in stored.NETWORKS.items()}
    del new["functions"]
    reader = Recording(io.BytesIO(pickle.dumps([old, new, fastsb.models.LeNet300(3, 2)])))
    reader.found = set()
    reader.load()
    ours = {(module, name) for module, name in reader.found if module.startswith("fastsb")}
    assert len(ours) > 35
    for module, name in ours:
        assert "._" not in module
        assert name in sys.modules[module].__all__


@pytest.mark.parametrize("path", _pickles._MOVED)
def test_no_new_module_takes_the_path_of_a_released_one(path):
    assert not hasattr(importlib.import_module(f"fastsb.{path}"), "__file__")


@pytest.mark.full
def test_a_fresh_process_opens_a_pickle_without_importing_fastsb_first(release):
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).target_.name, '.')"
    assert python("-c", script, release / "regressor.pickle").stdout.endswith(".\n")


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


def test_a_study_keeps_its_results_and_runs_only_the_jobs_that_are_new(release, tmp_path, capsys):
    study = shutil.copytree(release / "study", tmp_path / "study")
    before = (study / "summary.jsonl").read_text("utf-8").splitlines()
    assert main([*stored.STUDY, str(study)]) == 0
    after = (study / "summary.jsonl").read_text("utf-8").splitlines()
    assert len(before) == 6
    assert set(before) <= set(after)
    assert f"{len(after)} jobs, {len(after) - 6} to do" in capsys.readouterr().out
    assert "spirals" in (study / "report.html").read_text("utf-8").lower()
