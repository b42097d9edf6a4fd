"""The studies keep each tensor on the right device, as far as a stand-in for a GPU can show."""

import pytest
import torch

from fastsb.experiments import reproduce
from fastsb.experiments.runner import JobState
from fastsb.experiments.studies import STUDIES, compression, continual, inspection
from fastsb.experiments.studies._data import COLOUR_DIGITS, DIGITS
from fastsb.experiments.studies.fitting import with_overrides
from tests.experiments.other_device import OTHER, OtherDevice


@pytest.fixture
def run_there(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTSB_BACKEND", "reference")
    monkeypatch.setattr(inspection.torch.cuda, "synchronize", lambda _: None)

    def run(task, settings, name="job"):
        with OtherDevice():
            return task(settings, 0, JobState(tmp_path / name, str(OTHER)))

    return run


def test_the_stand_in_refuses_what_a_gpu_does():
    with OtherDevice():
        layer, x = torch.nn.Linear(2, 2).to(OTHER), torch.ones(1, 2)
        out = layer(x.to(OTHER)).detach()
        assert (out.device, out.cpu().device, x.device.index) == (OTHER, x.device, None)
        with pytest.raises(RuntimeError, match="both devices"):
            layer(x)
        with pytest.raises(TypeError, match="NumPy"):
            out.numpy()


@pytest.mark.full
@pytest.mark.parametrize("study", STUDIES)
def test_every_setting_of_a_study(study, run_there):
    jobs = [job for job in reproduce.plan([study], "quick")[study] if not job.seed]
    assert all(run_there(job.task, job.settings, job.name) for job in jobs)


@pytest.mark.full
@pytest.mark.parametrize("method", ["sb_lwta_2", "vibnet", "bc_gnj", "bc_ghs"])
def test_a_narrow_vgg_of_the_gpu_preset(method, run_there):
    jobs = reproduce.plan(["compression"], "gpu")["compression"]
    settings = next(job.settings for job in jobs if job.label == f"VGG, {method}")
    fit = {"epochs": [1, 1] if method == "sb_lwta_2" else 1}
    settings = with_overrides(settings, model={"width": 4}, fit=fit, tuning={"epochs": 1})
    settings |= {"data": COLOUR_DIGITS, "kl_weights": [1.0]}
    assert len(run_there(compression.train_and_compress, settings)["layers"]) == 15


@pytest.mark.full
@pytest.mark.parametrize("defaults", [False, True])
def test_the_gpu_presets_images(defaults, run_there):
    job = next(j for j in reproduce.plan(["images"], "gpu")["images"] if j.defaults is defaults)
    recipe = with_overrides(job.settings["recipe"], model={"width": 4}, fit={"epochs": 2})
    settings = job.settings | {"recipe": recipe, "data": DIGITS, "foreign": DIGITS}
    assert run_there(job.task, settings)["auroc"] == pytest.approx(0.5, abs=0.2)


def test_sticks_learned_through_a_softplus(run_there):
    settings = continual.jobs("long")[0].settings | {"data": DIGITS}
    settings["recipe"] = with_overrides(settings["recipe"], fit={"epochs": 1})
    assert len(run_there(continual.learn_in_turn, settings)["sizes"]) == continual.TASKS
