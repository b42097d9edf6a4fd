"""`python -m bench.gpu`, as far as it can run without a GPU."""

import gc
import json
import os
import sys
from unittest import mock

import pytest
import torch

from bench.gpu import contenders, jobs, parity, report, tiles, timing
from bench.gpu.settings import REHEARSAL, Settings
from fastsb.experiments import _eager
from tests.helpers import ROOT, python
from tests.triton_backend import HAS_GPU, needs_triton

BARE_MACHINE = os.pathsep.join(map(str, (ROOT, ROOT / "tests/gpu/bare_machine")))
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark runs on Linux")


@pytest.mark.full
@pytest.mark.long
@on_linux
@needs_triton
@pytest.mark.parametrize("stage", ["jobs", "parity", "tiles"])
def test_a_rehearsal_passes_on_a_bare_machine(tmp_path, stage):
    arguments = [] if stage == "jobs" else [stage]
    printed = python(
        "-m", "bench.gpu", *arguments, "--rehearse", "--out", tmp_path, PYTHONPATH=BARE_MACHINE
    ).stdout
    results = json.loads((tmp_path / f"{stage}.json").read_text())
    assert "without the C++ kernels" in printed
    assert printed.endswith(report.render(stage, results) + "\n")
    findings = [f for name, f in results["findings"].items() if not name.startswith("first use")]
    assert findings
    assert all(finding["passed" if stage == "parity" else "seconds"] > 0 for finding in findings)


@pytest.mark.full
def test_a_bare_machine_fits_arrays_and_names_what_else_is_missing():
    program = """
import importlib.util, pytest, torch, fastsb
for name in "chardet clevercsv openpyxl pooch pebble hypothesis xdist psutil torch_pruning".split():
    assert importlib.util.find_spec(name) is None, name
x, y = fastsb.datasets.periodic(60)
fastsb.SBRegressor(steps=2).fit(x, y).predict(x)
fastsb.SBClassifier(steps=2).fit(x, (y > 0).flatten()).predict(x)
fastsb.save, fastsb.load, fastsb.compress
model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Linear(4, 2))
assert fastsb.convert(model, torch.randn(3, 2)).report.gated
"""
    python("-c", program, PYTHONPATH=BARE_MACHINE)


@pytest.mark.full
@on_linux
@pytest.mark.skipif(HAS_GPU, reason="there is a GPU")
def test_without_a_gpu_the_command_says_so(tmp_path):
    result = python("-m", "bench.gpu", "--out", tmp_path, check=False)
    assert result.returncode == 1
    assert "needs a GPU" in result.stderr


def test_fastsb_and_eager_pytorch_come_first_in_every_job():
    names = [task.name.split(" / ")[:2] for task in jobs.tasks(Settings())]
    order = [(job.name, column) for column in ("fastsb", "eager") for job in jobs.JOBS]
    assert list(dict.fromkeys(map(tuple, names)))[: len(order)] == order


@pytest.mark.parametrize(
    ("job", "owner", "name"),
    [
        (0, _eager, "block"),
        (1, _eager, "_conv_block"),
        (2, _eager, "_enter"),
        (3, jobs.lwta.Eager, "forward"),
    ],
)
def test_a_wrong_rival_gets_no_time(monkeypatch, job, owner, name):
    job, channel, right = jobs.JOBS[job], mock.Mock(), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: 1.5 * right(*arguments))
    monkeypatch.setattr(timing, "gc", mock.create_autospec(gc))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    with pytest.raises(timing.WrongResultError):
        timing.time_contender(
            lambda: job.build("eager", job.forms["eager"][0], REHEARSAL), REHEARSAL, channel
        )
    assert not any("seconds" in call.kwargs for call in channel.report.call_args_list)


def test_a_replayed_function_is_captured_once_and_sees_each_input(monkeypatch):
    """The stand-ins for CUDA's classes have the signatures of the installed torch."""
    for name in ("CUDAGraph", "graph", "stream"):
        monkeypatch.setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name)))
    torch.cuda.stream.return_value = mock.MagicMock()
    for name in ("Stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    seen = []
    replayed = contenders.Replayed(lambda x: seen.append(x) or x)
    assert [float(replayed(torch.tensor(float(i)))) for i in range(6)] == list(range(6))
    assert len(seen) == contenders.WARM_UP_CALLS
    assert torch.cuda.graph.call_count == 1
    assert torch.cuda.CUDAGraph.return_value.replay.call_count == 3


@pytest.mark.full
def test_a_share_of_the_tests_counts_and_names_failures(tmp_path):
    (tmp_path / "test_some.py").write_text(
        "import pytest\n"
        "def test_good(): pass\ndef test_elsewhere(): assert False\n"
        "def test_bad(): assert 1 == 2\ndef test_elsewhere_too(): pass\n"
        "def test_other(): pytest.skip('no card')\n"
    )
    program = f"""
import json, types
from bench.gpu import parity
finding = {{}}
parity.run_share([{str(tmp_path)!r}], 0, 2, types.SimpleNamespace(report=finding.update))
print(json.dumps(finding))
"""
    finding = json.loads(python("-c", program, cwd=tmp_path).stdout.splitlines()[-1])
    assert (finding["selected"], finding["passed"], finding["skipped"]) == (3, 1, {"no card": 1})
    assert "1 == 2" in finding["failed"]["test_some.py::test_bad"]


def test_the_report_takes_whatever_results_exist(tmp_path):
    fit, sweep = jobs.JOBS[0].name, tiles.SWEEPS[0].name
    stages = {
        "jobs": {
            "first use / winners": {"finished": True},
            "first use / update": {},
            f"{fit} / fastsb": {"seconds": 0.2},
            f"{fit} / eager / cut off": {"seconds": 4.0},
            f"{fit} / eager / every layer that is drawn": {"seconds": 6.0},
            f"{fit} / graph / cut off": {"seconds": 0.9},
            f"{fit} / compiled graph / cut off": {"error": "it was\nwrong"},
        },
        "parity": {
            f"{parity.PREFIX}1": {"passed": 9, "failed": {"test_a": ""}, "finished": True},
            f"{parity.PREFIX}2": {"passed": 1, "error": "it died", "last_test": "test_b"},
        },
        "tiles": {
            f"{sweep} / present": {"tile": "warps 4", "seconds": 0.003},
            f"{sweep} / warps 8": {"tile": "warps 8", "seconds": 0.002},
            f"{sweep} / warps 2": {"tile": "warps 2", "error": "it is wrong"},
        },
    }
    for stage, findings in stages.items():
        results = {"date": "2024-01-01", "is_rehearsal": False, "machine": {}, "findings": findings}
        (tmp_path / f"{stage}.json").write_text(json.dumps(results))
    (page := tmp_path / "page.md").write_text("before\n<!-- gpu -->\nold\n<!-- /gpu -->\nafter\n")
    report.main([str(tmp_path), str(page)])
    text = page.read_text("utf-8")
    lines = text.splitlines()
    assert (lines[0], lines[-1], "old" in lines) == ("before", "after", False)
    assert f"| {fit} | 200 | 4,000 | 900 | failed | not timed | not timed | **4.5x**† |" in lines
    assert f"- {fit} / compiled graph / cut off: it was wrong" in lines
    assert "1 of 2 checks at first use passed" in text
    assert "10 passed, 1 failed and 0 were skipped. 1 of their 2 shares" in text
    assert "it died (last test: test_b)" in text
    assert "| warps 4 | 3.00 | warps 8 | 2.00 | 2 of 3 |" in text

    (tmp_path / "tiles.json").write_text(json.dumps(results | {"is_rehearsal": True}))
    with pytest.raises(SystemExit):
        report.main([str(tmp_path), str(page)])
    assert page.read_text("utf-8") == text
