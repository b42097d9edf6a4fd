"""Clusters on this machine's loopback address, reached as a user's would be."""

import subprocess
import sys

import pytest

from fastsb.cli import main
from fastsb.experiments.runner import Store, dask_pool, ray_pool
from tests.experiments.tasks import expected, make, run

RAY_HEAD = """
import sys, ray
with ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=80 << 20) as head:
    print(head.address_info["address"], flush=True)
    sys.stdin.read()
"""


def check(tmp_path, pool):
    store = run(tmp_path, make(tmp_path / "log", [None, "raise", None, None]), pool)
    totals = {record["seed"]: record["result"]["total"] for record in store.records.values()}
    assert totals == pytest.approx({seed: expected(seed) for seed in (0, 2, 3)}, rel=1e-5)
    assert [*store.failures.values()] == ["ValueError: bad <b>luck</b>"]


def check_command(tmp_path, *flag):
    assert main(["reproduce", "spirals", "--out", str(tmp_path / "study"), *flag]) == 0
    assert len(Store(tmp_path / "study").records) == 12


@pytest.mark.full
def test_dask_with_threads_in_its_worker(tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_port": 0}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=3, **options) as cluster:
        check(tmp_path, dask_pool(cluster.scheduler_address))
        check_command(tmp_path, "--dask", cluster.scheduler_address)


@pytest.mark.full
def test_ray(tmp_path, monkeypatch):
    # These keep Ray on loopback. Without the file it asks cloud metadata servers where it runs.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    pytest.importorskip("ray")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", RAY_HEAD], **pipes) as head:
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        check(tmp_path, ray_pool(address))
        check_command(tmp_path, "--ray", address)


def test_no_ray_is_started_for_the_user(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert main(["reproduce", "spirals", "--out", str(tmp_path), "--ray", "local"]) == 1
    assert "start Ray yourself" in capsys.readouterr().err


@pytest.mark.parametrize(("extra", "module"), [("dask", "distributed"), ("ray", "ray")])
def test_a_missing_library_names_its_extra(extra, module, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    assert main(["reproduce", "all", "--out", str(tmp_path), f"--{extra}", "127.0.0.1:1"]) == 1
    assert f"pip install 'fastsb[{extra}]'" in capsys.readouterr().err
