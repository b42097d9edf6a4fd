import base64
import re
import shutil
import socket
from dataclasses import replace

import pytest
import torch

from fastsb.cli import main
from fastsb.datasets import UCI_NAMES, spirals
from fastsb.experiments import reproduce, runner
from fastsb.experiments.runner import JobState, Store
from fastsb.experiments.studies import STUDIES
from fastsb.experiments.studies._data import OFFLINE
from fastsb.models import METHODS


@pytest.mark.long
@pytest.mark.full
def test_every_study_runs_offline_at_the_quick_preset(tmp_path, here, monkeypatch, capsys):
    monkeypatch.delenv("FASTSB_DATA", raising=False)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))
    monkeypatch.setattr(runner, "local_pool", lambda *_, **__: here)
    monkeypatch.chdir(tmp_path)
    assert main(["reproduce", "all"]) == 0
    out = tmp_path / "fastsb-results/quick"
    page = (out / "report.html").read_text()
    assert all(f'<h2 id="{name}">' in page for name in STUDIES)
    images = re.findall(r'<img src="data:image/png;base64,([^"]+)"', page)
    assert len(images) >= len(STUDIES)
    assert all(base64.b64decode(image).startswith(b"\x89PNG") for image in images)
    assert "main texts were not available for comparison" in page
    assert not re.search(r'<script|<link|(src|href)="(?!#|data:)', page)
    assert set(re.findall(r'class="verdict \w+">([^<]+)', page)) == {"not run"}

    shutil.rmtree(out / "jobs")
    capsys.readouterr()
    assert main(["reproduce", "all", "--dry-run"]) == 0
    assert " 0 to do" in capsys.readouterr().out


@pytest.mark.full
def test_the_command_runs_on_local_processes_and_a_job_repeats_exactly(tmp_path, here):
    assert main(["reproduce", "samples", "--out", str(tmp_path), "--workers", "2"]) == 0
    job = reproduce.plan(["samples"], "quick")["samples"][-1]
    ((_, again),) = here([job], tmp_path / "again", "cpu")
    assert again["result"] == Store(tmp_path).records[job.name]["result"]


def test_failures_are_counted_and_shown_as_text(tmp_path, here, monkeypatch, capsys):
    def fail(*_):
        raise ValueError("<script>alert(1)</script>")

    def pool(jobs, work, device):
        return here([replace(jobs[0], task=fail), *jobs[1:]], work, device)

    monkeypatch.setattr(runner, "local_pool", lambda *_, **__: pool)
    assert main(["reproduce", "spirals", "--out", str(tmp_path)]) == 1
    assert "1 of 12 jobs failed, most often with ValueError" in capsys.readouterr().err
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert "5 of 6 jobs finished" in page


def test_a_dry_run_lists_epochs_and_trials_and_writes_nothing(tmp_path, capsys):
    out = tmp_path / "out"
    assert main(["reproduce", "uci", "--preset", "paper", "--dry-run", "--out", str(out)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"uci +boston, adaptive +0 +222/666/2000, .* 2000 +100 +to do", lines[1])
    assert lines[-1].startswith(f"{165 * 10 + 10} jobs, {165 * 10 + 10} to do")
    assert not out.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["svhn"], "study must be one of 'periodic'.*got 'svhn'"),
        (["uci", "--device", "gpu"], "--device must be cpu, cuda or cuda:N, got 'gpu'"),
        (["uci", "--device", "cuda:99"], "needs that GPU.*--device cpu"),
        (["uci", "--ray", ""], "address must not be empty"),
        (["uci", "--workers", "0"], "--workers must be at least 1, got 0"),
        (["uci", "--time-limit", "0"], "--time-limit must be"),
        (["uci", "--time-limit", "9", "--ray", "local"], "--time-limit is for local processes"),
        (["uci", "--out", __file__], "--out must be in a folder"),
    ],
)
def test_bad_arguments(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["reproduce", *arguments]) == 1
    assert re.search(message, capsys.readouterr().err)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("preset", ["cpu", "long", "paper"])
def test_every_method_has_the_same_tuning_budget(preset):
    jobs = [job for job in reproduce.plan(["uci"], preset)["uci"] if not job.defaults]
    for name in UCI_NAMES:
        own = [job for job in jobs if job.settings["data"] == name and not job.follow_up]
        keys = "budgets", "trials", "pruner", "patience", "stretch"
        assert len({str([job.settings[key] for key in keys]) for job in own}) == 1
        for method in METHODS:
            splits = [job.seed for job in own if job.settings["recipe"]["method"] == method]
            every = name != "protein" and (method == "adaptive" or preset == "paper")
            few = 3 if preset == "long" and method != "adaptive" else 5
            assert splits == [*range(20 if every else few)]


@pytest.mark.parametrize("index", range(len(METHODS)), ids=METHODS)
def test_the_paper_presets_search_runs_with_sgd_and_early_stopping(index, tmp_path):
    job = reproduce.plan(["uci"], "paper")["uci"][index]
    settings = job.settings | {"data": OFFLINE, "budgets": [1, 3], "trials": 2, "patience": 1}
    result = job.task(settings, 0, JobState(tmp_path, "cpu"))
    assert "momentum" in result["search"]["values"]
    assert 1 <= result["epochs"] <= 3
    assert 30 < result["rmse"] < 150


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_every_study_runs_on_a_gpu(tmp_path):
    assert main(["reproduce", "all", "--device", "cuda", "--out", str(tmp_path)]) == 0
    devices = {record["hardware"]["device"] for record in Store(tmp_path).records.values()}
    assert all(device.startswith(torch.cuda.get_device_name()) for device in devices)


def test_spirals_follow_their_formula():
    x, y = map(torch.tensor, spirals(4000, 720, seed=1))
    centred = (x - 0.075) * (1 - 2 * y)[:, None]  # the second arm is the first turned by π
    assert y.float().mean() == 0.5
    t = torch.linspace(0, 4 * torch.pi, 4000, dtype=torch.float64)
    curve = t[:, None] * torch.stack([t.cos(), t.sin()], 1)
    gaps = torch.cdist(centred, curve, p=torch.inf).amin(1)
    assert gaps.max() < 0.075 + 0.02
    assert (centred.norm(dim=1) / (4 * torch.pi)).square().mean() == pytest.approx(0.5, abs=0.02)
