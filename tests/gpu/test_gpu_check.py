"""`make gpu-check`, as far as it can run without a GPU."""

import functools
import json

import psutil
import pytest
import torch

from bench.gpu import __main__ as command
from bench.gpu import driver, races, report, stages, timing
from tests.gpu import stand_ins
from tests.triton_backend import DEVICE, needs_triton

MACHINE = {"hardware": "a card", "software": "torch", "date": "2024-01-01"}


def read(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def test_each_stage_keeps_its_findings_and_survives_the_others(tmp_path):
    chosen = {name: getattr(stand_ins, name) for name in ("raising", "dying", "passing")}
    assert not driver.run(chosen, tmp_path, machine=MACHINE)
    results = {name: read(tmp_path, name) for name in chosen}
    assert [result["status"] for result in results.values()] == ["failed", "failed", "passed"]
    assert all(result["findings"]["first"] == {"value": 1} for result in results.values())
    assert "the card is full" in results["raising"]["findings"]["stage"]["error"]
    assert "exit code 7" in results["dying"]["findings"]["stage"]["error"]


@pytest.mark.full
def test_a_stage_that_hangs_is_stopped_with_its_workers(tmp_path):
    stage = functools.partial(stand_ins.hanging, tmp_path / "slow.json")
    assert not driver.run({"slow": stage}, tmp_path, machine=MACHINE, seconds=20)
    findings = read(tmp_path, "slow")["findings"]
    assert json.loads(findings["second"]["on disk"])["status"] == "unfinished"
    assert findings["stage"] == {"error": "it was stopped after 20 s"}
    pid = findings["first"]["worker"]
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.full
def test_a_race_is_timed_although_others_fail_or_never_compile():
    chosen = {name: getattr(stand_ins, name) for name in ("slow_race", "wrong_race", "race")}
    found = dict(timing.run_races(chosen, measure=stand_ins.measure, compile_seconds=45))
    assert "still compiling" in found["slow_race"]["error"]
    assert "batched differs" in found["wrong_race"]["error"]
    assert found["race"] == {"us": {"fastsb": 1.0}}


@pytest.mark.full
@needs_triton
def test_the_first_use_stage_runs():
    assert dict(stages.first_use(str(DEVICE), ("winners", "beta_kl"))) == {
        "winners": {},
        "beta_kl": {},
    }


@pytest.mark.full
def test_a_test_stage_counts_and_names_failures(tmp_path):
    (tmp_path / "test_some.py").write_text(
        "import pytest\npytestmark = pytest.mark.triton\n"
        "def test_good(): pass\ndef test_bad(): assert 1 == 2\ndef test_other(): pytest.skip()\n"
    )
    found = dict(stages.run_tests(str(tmp_path), f"--rootdir={tmp_path}"))["tests"]
    assert (found["passed"], found["skipped"], found["error"]) == (1, 1, "the tests failed")
    assert "1 == 2" in found["failed"]["test_some.test_bad"]


def test_stages_are_chosen_by_name_and_every_race_has_one(tmp_path, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        command.main(["--out", str(tmp_path), "headlines"])
    assert "first-use, headline" in capsys.readouterr().err
    timed = [
        s.args[0] for s in stages.STAGES.values() if getattr(s, "func", None) is timing.run_races
    ]
    assert sorted(name for stage in timed for name in stage) == sorted(races.RACES)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(command, "machine", lambda: MACHINE)
    monkeypatch.setattr(command._gpu, "unavailable", lambda _: "")
    monkeypatch.setattr(command._gpu, "kernels", type("Compiled", (), {"INTERPRETED": False}))
    monkeypatch.setitem(stages.STAGES, "widths", stand_ins.passing)
    assert command.main(["--out", str(tmp_path), "widths"]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["widths.json"]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.full] * ("100, 128" not in name))
        for name in races.RACES
    ],
)
def test_the_contenders_of_each_race_agree_on_the_cpu(name, monkeypatch):
    """Building a race compares them."""
    for owner in (torch.Tensor, torch.nn.Module):
        monkeypatch.setattr(owner, "cuda", lambda self: self)
    monkeypatch.setattr(races, "graphed", lambda function, *_: function)
    monkeypatch.setattr(races, "_compile", lambda function: function)
    run = races.Run
    monkeypatch.setattr(races, "Run", lambda *a, cuda_graph, **k: run(*a, **k))
    for optimiser in ("Adam", "AdamW"):
        kind = getattr(torch.optim, optimiser)
        monkeypatch.setattr(
            torch.optim, optimiser, lambda *a, kind=kind, capturable=False, **k: kind(*a, **k)
        )
    race = races.RACES[name]()
    for contender in race.contenders.values():
        contender(race.inputs[0])
    assert {form.partition(":")[0] for form in race.contenders} >= {
        *report.OURS,
        "batched",
        "graph",
    }


def test_the_report_takes_whatever_results_exist(tmp_path):
    us = {
        "loop": 900,
        "batched": 400,
        "graph: a": 120,
        "graph: b": 90,
        "fastsb": 60,
        "fastsb, graph": 30,
    }
    race = {
        "us": us,
        "kernels": {"fastsb": {"a": [10, 1.0]}, "batched": {"a": [70, 1], "b": [5, 1]}},
    }
    for name, findings in {
        "headline": {"uci step": race, "conv": {"error": "a long traceback"}},
        "training": {"tests": {"passed": 9, "skipped": 1, "failed": {"a": ""}, "error": "failed"}},
    }.items():
        result = {"status": "failed", "machine": MACHINE, "findings": findings}
        (tmp_path / f"{name}.json").write_text(json.dumps(result))
    (page := tmp_path / "page.md").write_text("before\n<!-- gpu -->\nold\n<!-- /gpu -->\nafter\n")
    report.main([str(tmp_path), str(page)])
    lines = page.read_text().splitlines()
    assert (lines[0], lines[-1], "old" in lines) == ("before", "after", False)
    assert "| uci step | 900 | 400 |  | 90 | 60 | 30 | **3.0x** | 10 / 75 |" in lines
    assert "| first-use | not run |  |" in lines
    assert "| headline | failed: conv | a card; torch; 2024-01-01 |" in lines
    assert "failed: 9 passed, 1 failed, 1 skipped" in page.read_text()
