"""fastsb leaves the process, and its other threads, alone."""

import copy
import platform
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastsb
from fastsb.estimators import _cross_fitting
from fastsb.estimators._network import FittedEnsemble
from fastsb.estimators._torch_settings import on_cpu
from fastsb.kernels import _crowding, cpu, limit_torch_threads, threads_for_kernels
from fastsb.models import METHODS, LeNet300, create
from fastsb.nn import AdaptiveDepthMLP, LWTAConv2d, LWTALinear
from fastsb.training import CategoricalLikelihood, GaussianLikelihood, fit
from tests.helpers import python

X = np.random.default_rng(0).normal(size=(40, 4)).astype(np.float32)
LABELS = (X[:, 0] > 0).astype(int)


def regressor(**options):
    return fastsb.SBRegressor(steps=20, width=4, random_state=0, **options).fit(X, X[:, 0])


@contextmanager
def another_thread_drawing():
    """Yields its draws."""
    draws, stop = [], threading.Event()

    def draw():
        while not stop.wait(0.0002):
            draws.append(torch.rand((), dtype=torch.float64).item())

    with ThreadPoolExecutor(1) as pool:
        pool.submit(draw)
        try:
            yield draws
        finally:
            stop.set()


def undisturbed(draws, seed):
    generator = torch.Generator().manual_seed(seed)
    return draws == [torch.rand((), dtype=torch.float64, generator=generator).item() for _ in draws]


def trained(model, **options):
    model = copy.deepcopy(model)
    fit(model, CategoricalLikelihood(), X, LABELS, **{"epochs": 6, "seed": 0} | options)
    return model.state_dict()


def test_an_estimator_shares_no_generator_with_another_thread(tmp_path):
    alone = regressor().predict(X)
    torch.manual_seed(5)
    with another_thread_drawing() as draws:
        fastsb.save(regressor(), tmp_path / "model")
        assert np.array_equal(fastsb.load(tmp_path / "model").predict(X), alone)
    assert draws
    assert undisturbed(draws, 5)


MODELS = {
    **{name: lambda name=name: create(name, 4, 2, width=4, depth=2) for name in METHODS},
    **{name: lambda name=name: LeNet300(4, 2, method=name) for name in ("sb_lwta", "bc_ghs")},
    "conv": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 2, 2)), LWTAConv2d(1, 2, 2, norm=True), nn.Flatten()
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_nor_does_a_seeded_fit(name, tmp_path):
    model = MODELS[name]()
    alone = trained(model)
    torch.manual_seed(5)
    with another_thread_drawing() as draws:
        found = trained(model, checkpoint=tmp_path / "run", checkpoint_seconds=0)
    assert_close(found, alone, rtol=0, atol=0)
    assert draws
    assert undisturbed(draws, 5)


class Own(nn.Module):
    def __init__(self, before=None, reentrant=None):
        super().__init__()
        self.first, self.before, self.reentrant = nn.Linear(4, 4), before, reentrant
        self.layers = nn.Sequential(AdaptiveDepthMLP(4, 3), LWTALinear(4, 2))

    def forward(self, x):
        h = self.first(x if self.before is None else self.before(x))
        if self.reentrant is None or not self.training:
            return self.layers(h)
        return checkpoint(self.layers, h, use_reentrant=self.reentrant)


def test_fastsbs_layers_in_a_users_class_do_not_follow_torchs_generator():
    model = Own(before=lambda x: x + 0 * torch.rand(1))
    expected = trained(model)
    model.before = lambda x: x + 0 * torch.rand(99)[0]
    assert_close(trained(model), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Dropout(), nn.Linear(4, 2)),
        lambda: nn.Sequential(nn.RReLU(), nn.Linear(4, 2)),
        lambda: Own(before=lambda x: x + torch.randn_like(x)),
    ],
    ids=["dropout", "rrelu", "own code"],
)
def test_the_seed_fixes_a_users_random_layers_and_puts_the_generator_back(make):
    model = make()
    expected = trained(model)
    state = torch.manual_seed(9).get_state()
    assert_close(trained(model), expected, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_within_fit_recomputes_the_same_draws(reentrant):
    model, states = Own(reentrant=reentrant), []
    model.layers[0].register_forward_hook(lambda _, __, out: states.append(out.detach()))
    fit(model, CategoricalLikelihood(), X, LABELS, epochs=1, num_samples=1, seed=0)
    _trial, first, second = states
    assert torch.equal(first, second)


def test_a_prediction_does_not_wait_for_another_estimators_fit(monkeypatch):
    model, started, finish = regressor(), threading.Event(), threading.Event()

    def paused(*args, **options):
        started.set()
        assert finish.wait(60)
        return fit(*args, **options)

    monkeypatch.setattr(_cross_fitting, "fit", paused)
    with ThreadPoolExecutor(1) as pool:
        fitting = pool.submit(regressor)
        assert started.wait(60)
        model.predict(X)
        finish.set()
        fitting.result()


def test_n_jobs_limits_this_thread_alone_and_never_adds_any(monkeypatch):
    seen = set()

    def counted(*args, **options):
        with ThreadPoolExecutor(1) as pool:
            seen.add((torch.get_num_threads(), pool.submit(torch.get_num_threads).result()))
        assert cpu.get_num_threads() == 1
        return fit(*args, **options)

    monkeypatch.setattr(_cross_fitting, "fit", counted)
    for threads, n_jobs in (2, 1), (1, 2):  # a forked child that took a second thread would hang
        seen.clear()
        torch.set_num_threads(threads)
        regressor(n_jobs=n_jobs)
        assert (seen, torch.get_num_threads()) == ({(1, threads)}, threads)


def torchs_thread_counts():
    """Those of its OpenMP, and of its MKL if it has one."""
    counts = re.findall(r"_get_max_threads\(\) : (\d+)", torch.__config__.parallel_info())
    return {int(count) for count in counts}


def other_thread_counts():
    """Those of NumPy's and SciPy's BLAS, and of scikit-learn's OpenMP."""
    return [pool["num_threads"] for pool in threadpool_info() if "torch" not in pool["filepath"]]


@pytest.mark.parametrize("limit", [lambda: on_cpu(n_jobs=1), threads_for_kernels])
def test_a_limit_reaches_mkl_in_this_thread_alone(limit):
    torch.set_num_threads(2)
    before = torchs_thread_counts()
    with ThreadPoolExecutor(1) as pool, fastsb.backend("cpu"), limit():
        assert torchs_thread_counts() == {1}
        assert pool.submit(torchs_thread_counts).result() == before
    assert torchs_thread_counts() == before


def test_a_limit_holds_in_a_thread_that_has_not_used_torch_yet():
    def limited():
        with limit_torch_threads(1):
            return torch.get_num_threads(), torchs_thread_counts()

    torch.set_num_threads(2)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(limited).result() == (1, {1})


@pytest.mark.parametrize("torch_threads", [1, 2])
def test_n_jobs_limits_numpy_scipy_and_scikit_learn(torch_threads):
    with threadpool_limits(2):
        torch.set_num_threads(torch_threads)
        before = other_thread_counts()
        with on_cpu(n_jobs=1):
            assert set(other_thread_counts()) == {1}
        with on_cpu(n_jobs=3):
            assert max(other_thread_counts()) <= 2
        assert other_thread_counts() == before


def test_limits_that_overlap_restore_the_blas():
    with threadpool_limits(3), ThreadPoolExecutor(1) as pool:
        before, first, second = other_thread_counts(), on_cpu(n_jobs=2), on_cpu(n_jobs=1)
        first.__enter__()
        pool.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        pool.submit(second.__exit__, None, None, None).result()
        assert other_thread_counts() == before


@pytest.mark.parametrize(("backend", "torch_threads"), [("cpu", 1), ("reference", 2)])
def test_an_estimators_threads_go_to_whatever_does_the_work(monkeypatch, backend, torch_threads):
    seen, outputs = set(), FittedEnsemble.outputs

    def counted(*args, **options):
        seen.add((cpu.get_num_threads(), torch.get_num_threads()))
        return outputs(*args, **options)

    monkeypatch.setattr(FittedEnsemble, "outputs", counted)
    torch.set_num_threads(2)
    with fastsb.backend(backend):
        regressor().predict(X)
    assert seen == {(2, torch_threads)}
    assert torch.get_num_threads() == 2
    torch.set_num_threads(1)
    assert cpu.get_num_threads() == 1


@pytest.mark.parametrize(
    ("width", "in_steps", "in_validation"), [(16, 1, 1), (128, 1, 2), (512, 2, 2)]
)
def test_fit_gives_torch_the_threads_that_pay(width, in_steps, in_validation):
    def note(module, x, _):
        seen.add((len(x[0]), cpu.get_num_threads(), torch.get_num_threads()))

    seen, x = set(), torch.randn(300, width)
    model = nn.Sequential(nn.Linear(width, width), nn.Linear(width, 1))
    model.register_forward_hook(note)
    torch.set_num_threads(2)
    fit(model, GaussianLikelihood(), x[:32], x[:32, 0], epochs=1, validation=(x, x[:, 0]))
    assert {entry for entry in seen if entry[0] > 2} == {(32, 2, in_steps), (300, 2, in_validation)}
    assert torch.get_num_threads() == 2


def test_a_small_model_learns_the_same_on_any_number_of_threads():
    """torch's batch norm and layer norm add their rows in an order that follows its threads."""
    x, histories = torch.randn(256, 8), []
    layers = nn.Linear(8, 64), nn.BatchNorm1d(64), nn.LayerNorm(64), nn.Linear(64, 1)
    for threads in (1, 2):
        model = copy.deepcopy(nn.Sequential(*layers))
        model.register_forward_hook(lambda *_: None)
        torch.set_num_threads(threads)
        histories.append(fit(model, GaussianLikelihood(), x, x[:, 0], epochs=3, seed=0))
    assert histories[0] == histories[1]


@pytest.mark.skipif(_crowding._team_starter() is None, reason="needs GCC's OpenMP on Linux")
def test_crowding_changes_no_result_and_leaves_no_thread(monkeypatch):
    def crowded_throughout(threads, cores, stop):
        yield True
        is_crowded.set()
        stop.wait()

    def trained():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1d(256), nn.Linear(256, 1))
        model.register_forward_hook(lambda *_: is_crowded.wait(60) and None)
        return fit(model, GaussianLikelihood(), x, x[:, 0], epochs=2, seed=0)

    x, is_crowded, before = torch.randn(128, 256), threading.Event(), threading.active_count()
    torch.set_num_threads(2)
    monkeypatch.setattr(_crowding, "_crowded_windows", crowded_throughout)
    crowded = trained()
    monkeypatch.setattr(_crowding, "_crowded_windows", lambda *_: iter(()))
    assert (trained(), threading.active_count()) == (crowded, before)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="asks glibc's allocator")
def test_importing_leaves_the_allocator_as_it_was():
    """Freeing a larger mapped block would make glibc take one of 16 MiB from its heap."""
    script = """if True:
        import ctypes, torch, fastsb.training
        class Info(ctypes.Structure):
            _fields_ = [("counts", ctypes.c_int * 10)]
        (libc := ctypes.CDLL(None)).mallinfo.restype = Info
        before = libc.mallinfo().counts[3]  # mapped blocks
        block = torch.empty(4 << 20)
        print(libc.mallinfo().counts[3] - before)
    """
    assert python("-c", script).stdout == "1\n"


@pytest.mark.parametrize("flags", ["--help", "--version", "compress --help", "reproduce --help"])
def test_help_does_not_import_torch(flags):
    run = python("-X", "importtime", "-m", "fastsb", *flags.split())
    assert "fastsb" in run.stdout
    assert "| fastsb.cli" in run.stderr
    assert "torch" not in run.stderr


@pytest.mark.full
def test_load_and_predict_do_not_import_the_compiler(tmp_path):
    stack = fastsb.models.MLP(4, width=4)
    others = nn.Embedding(3, 2), nn.LayerNorm(2), nn.BatchNorm1d(2), fastsb.models.CifarNet()
    small = fastsb.compress(stack, (X, X[:, 0]))
    fastsb.save(nn.ModuleList([stack, small, fastsb.models.ConvNet(), *others]), tmp_path / "nets")
    fastsb.save(regressor(), tmp_path / "estimator")
    script = """if True:
        import sys, fastsb, torch
        fastsb.load("nets")[1](torch.zeros(1, 4))
        print("sklearn" in sys.modules)
        fastsb.load("estimator").predict([[0, 0, 0, 0]])
        print("torch._dynamo" in sys.modules)
    """
    assert python("-c", script, cwd=tmp_path).stdout == "False\nFalse\n"
