"""The long and gpu presets, the rows with fastsb's defaults, and studies that run in pieces."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest

from fastsb.cli import main
from fastsb.experiments import report, reproduce
from fastsb.experiments.findings import uci as uci_findings
from fastsb.experiments.runner import JobState, Store
from fastsb.experiments.studies import STUDIES, compression, continual, uci
from fastsb.experiments.studies._data import DIGITS, OFFLINE, load_table
from fastsb.experiments.studies.fitting import TrainingSet, train, with_overrides
from tests.experiments import tasks
from tests.training.watching import before_each_epoch


@pytest.mark.parametrize(("preset", "digest"), [("quick", "a90d6eaad201"), ("cpu", "0b8158628cd0")])
def test_the_presets_keep_the_jobs_of_the_first_release(preset, digest):
    plans = reproduce.plan([name for name in STUDIES if name not in ("mnist", "tradeoff")], preset)
    jobs = (job for jobs in plans.values() for job in jobs)
    names = {job.name for job in jobs if "squared_error" not in job.settings.get("recipe", {})}
    assert hashlib.sha256(" ".join(sorted(names)).encode()).hexdigest()[:12] == digest


def test_the_gpu_preset_starts_with_table_1():
    plans = reproduce.plan(["all"], "gpu")
    labels = [job.label for jobs in plans.values() for job in jobs]
    assert labels[:3] == ["VGG, sb_lwta_2", "VGG, sb_lwta_2", "VGG, vibnet"]
    assert [*dict.fromkeys(label.split(",")[0] for label in labels)] == ["VGG", "cifar10", "svhn"]
    with pytest.raises(ValueError, match=r"a study of the gpu preset must be.*got 'uci'"):
        reproduce.plan(["uci"], "gpu")


def test_table_1_is_judged_before_the_baselines_have_run(tmp_path):
    jobs, store = reproduce.plan(["compression"], "gpu")["compression"], Store(tmp_path)
    layers = [{"shape": [2, 2], "bits": 9, "precision": 5}]
    result = {"error": 0.085, "kept": 0.05, "mean_bits": 9, "layers": layers}
    result |= {"unpruned_error": 0.08, "kl_weight": 1}
    store.records = {job.name: {"result": result, "seconds": 1.0} for job in jobs[:2]}
    claims = report.section("compression", "gpu", jobs, store).main.claims
    assert [claim.outcome.verdict for claim in claims[:3]] == ["not run", "reproduced", "not run"]


def test_a_cut_fine_tuning_goes_on_from_its_checkpoint(tmp_path):
    settings = compression.jobs("quick")[0].settings | {"kl_weights": [0.2]}
    settings = with_overrides(settings, tuning={"epochs": 3, "checkpoint_seconds": 0})
    whole = compression.train_and_compress(settings, 0, JobState(tmp_path / "whole", "cpu"))
    done = []

    def cut_once(run):
        done.append((run.settings.epochs, len(run.history.loss)))
        if len(done) == 4:
            raise KeyboardInterrupt

    with before_each_epoch(cut_once):
        with pytest.raises(KeyboardInterrupt):
            compression.train_and_compress(settings, 0, JobState(tmp_path / "cut", "cpu"))
        resumed = compression.train_and_compress(settings, 0, JobState(tmp_path / "cut", "cpu"))
    assert resumed == whole
    assert done == [(2, 0), (2, 1), (3, 0), (3, 1), (3, 1), (3, 2)]


def test_a_time_limit_stops_a_study_without_failing_it(tmp_path, monkeypatch, capsys):
    jobs = [replace(job, task=tasks.never_ends) for job in reproduce.plan(["all"], "quick")["uci"]]
    monkeypatch.setattr(reproduce, "plan", lambda *_: {"uci": jobs})
    assert main(["reproduce", "uci", "--time-limit", "0.2", "--out", str(tmp_path)]) == 0
    assert f"time limit, with {len(jobs)} jobs to do" in capsys.readouterr().out
    assert not Store(tmp_path).failures


def test_a_dropout_rate_that_diverges_is_passed_over(tmp_path, monkeypatch):
    settings = next(job for job in continual.jobs("quick") if job.trials > 1).settings

    def too_fast_at_one_rate(train_set, config, *arguments, lr):
        return train(train_set, config, *arguments, lr=1e20 if config["model"]["p"] == 0.2 else lr)

    monkeypatch.setattr(continual, "train", too_fast_at_one_rate)
    result = continual.learn_in_turn(settings, 0, JobState(tmp_path, "cpu"))
    assert (result["chosen"], result["diverged"]) == ({"p": 0.3}, [{"p": 0.2}])
    alone = settings | {"candidates": [{"p": 0.2}]}
    with pytest.raises(FloatingPointError):
        continual.learn_in_turn(alone, 0, JobState(tmp_path, "cpu"))


def test_a_fitted_noise_scale_is_the_held_out_error_in_the_targets_units():
    x, y, x_held, y_held = load_table(OFFLINE, 0)
    config = {"method": "mc_dropout", "model": {"width": 4, "p": 0.0}, "fit": {"epochs": 2}}
    fitted = train(TrainingSet(x, y, "cpu"), config, 0)
    scale = fitted.noise_scale(x_held, y_held, 10)
    scores = fitted.with_noise_scale(scale).scores(x_held, y_held, 10)
    assert scale == pytest.approx(scores["rmse"], rel=1e-2)
    best = -np.log(scores["rmse"] * np.sqrt(2 * np.pi * np.e))
    assert scores["log_likelihood"] == pytest.approx(best, abs=1e-3)


@pytest.mark.parametrize(("longer_scores", "epochs"), [(-1.0, 2), (1.0, 6)])
def test_the_validation_rows_decide_whether_the_last_fit_is_longer(
    longer_scores, epochs, tmp_path, monkeypatch
):
    def validate(config, *_):
        score = longer_scores if config["fit"]["epochs"] == 6 else 0.0
        return {"noise_scale": 50.0, "log_likelihood": score}

    monkeypatch.setattr(uci, "_validate", validate)
    job = uci.jobs("long")[0]
    settings = job.settings | {"data": OFFLINE, "budgets": [2], "trials": 1}
    assert job.task(settings, 0, JobState(tmp_path, "cpu"))["epochs"] == epochs


def test_the_noise_scale_is_not_fitted_on_test_rows(tmp_path, monkeypatch):
    job, data = uci.jobs("quick")[1], load_table(OFFLINE, 0)
    monkeypatch.setattr(uci, "load_table", lambda *_: data._replace(y_test=data.y_test + 1e4))
    assert job.task(job.settings, 0, JobState(tmp_path, "cpu"))["fitted_noise"]["coverage"] == 0


WITHOUT_DEFAULTS = "compression", "tradeoff", "mnist"


def shrunk(job):
    """A job of the long preset, at the size of the quick one's."""
    settings = dict(job.settings)
    if "recipe" in settings:
        model = {"width": 4} if job.kind in ("images", "continual") else {}
        settings["recipe"] = with_overrides(settings["recipe"], model=model, fit={"epochs": 1})
    if job.kind in ("images", "continual"):
        settings |= {"data": DIGITS, "foreign": settings.get("foreign") and DIGITS}
    elif job.kind in ("uci", "sweep"):
        settings |= {"data": OFFLINE, "budgets": [1], "trials": 1, "steps": 2}
    return replace(job, settings=settings)


@pytest.mark.full
@pytest.mark.parametrize("study", [name for name in STUDIES if name not in WITHOUT_DEFAULTS])
def test_every_table_shows_the_defaults_and_no_verdict_rests_on_them(study, tmp_path, here):
    jobs = reproduce.plan([study], "long")[study]
    left_out = "fashion_mnist", "cifar10", *(name for name in uci.UCI_NAMES if name != "concrete")
    jobs = [j for j in jobs if j.seed < 2 and not j.follow_up and not j.label.startswith(left_out)]
    jobs, store = [*map(shrunk, jobs)], Store(tmp_path)
    store.run(jobs, here, "cpu", lambda _: None)
    assert not store.failures
    whole = report.section(study, "long", jobs, store).main
    for table in whole.tables.values():
        assert {*map(len, table.rows)} == {len(table.header)}
        assert "fastsb's defaults" in str([table.header, table.rows])
    without = report.section(study, "long", [job for job in jobs if not job.defaults], store).main
    assert whole.claims == without.claims


@pytest.mark.parametrize("name", ["boston", "concrete", "energy", "wine", "yacht"])
def test_the_small_sets_may_have_the_papers_epochs(name):
    long, paper = (uci._job(preset, "adaptive", name, 0).settings for preset in ("long", "paper"))
    assert long["budgets"][-1] * long["stretch"] == pytest.approx(paper["budgets"][-1], abs=2)


@pytest.mark.parametrize(
    ("name", "preset", "fitted", "verdict", "cause"),
    [
        ("energy", "long", -2.0, "not reproduced", "with fitted noise"),
        ("energy", "long", -0.4, "inconclusive", "turns on how the noise scale is set"),
        ("energy", "cpu", -2.0, "inconclusive", "turns on our shorter training"),
        ("naval", "long", -2.0, "inconclusive", "turns on our shorter training"),
    ],
)
def test_only_the_papers_own_settings_refute_table_7(name, preset, fitted, verdict, cause):
    run = {"gaussian_log_likelihood": -2.0, "fitted_noise": {"gaussian_log_likelihood": fitted}}
    runs = dict.fromkeys(range(20), run | {"preset": preset})
    outcome = uci_findings._reaches_likelihood({name: runs})
    assert outcome.verdict == verdict
    assert cause in outcome.number
