"""What one training step of each model asks of a GPU: its launches, and no upload or wait."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn

import fastsb
from fastsb.models import METHODS, MLP, CifarNet, LeNet5, LeNet300, baselines, create
from fastsb.training import CategoricalLikelihood, Run, Settings
from tests.gpu.counting import device_work

ROWS, IMAGE = 128, (3, 32, 32)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 40), nn.ReLU(), nn.Linear(40, 16))

    def forward(self, h):
        return h + self.body(h)


@functools.cache
def _converted():
    model = nn.Sequential(nn.Linear(8, 16), Block(), Block(), nn.Linear(16, 3))
    return fastsb.convert(model, torch.randn(4, 8), max_flops=0.5)


def converted():
    return copy.deepcopy(_converted()).train()


def of_method(method, shape, launches):
    return lambda: create(method, shape, 3), shape, 5, launches


# How to build it, the shape of a row, the samples of a step, and the most launches.
MODELS = {
    "MLP": of_method("adaptive", (8,), 34),
    "MLP, wide": (lambda: MLP(8, 3, width=300), (8,), 5, 91),
    "ConvNet": of_method("adaptive", IMAGE, 102),
    "mc_dropout": of_method("mc_dropout", (8,), 82),
    "mc_dropout, images": of_method("mc_dropout", IMAGE, 91),
    "concrete_dropout": of_method("concrete_dropout", (8,), 133),
    "concrete_dropout, images": of_method("concrete_dropout", IMAGE, 142),
    "ibp_dropout": of_method("ibp_dropout", (8,), 148),
    "ibp_dropout, images": of_method("ibp_dropout", IMAGE, 157),
    "stochastic_depth": of_method("stochastic_depth", (8,), 37),
    "stochastic_depth, images": of_method("stochastic_depth", IMAGE, 90),
    "bal": of_method("bal", (8,), 63),
    "bal, images": of_method("bal", IMAGE, 116),
    "dun": of_method("dun", (8,), 108),
    "dun, images": of_method("dun", IMAGE, 179),
    "ensemble": of_method("ensemble", (8,), 150),
    "ensemble, images": of_method("ensemble", IMAGE, 422),
    "LeNet300": (LeNet300, (784,), 1, 104),
    "LeNet5": (LeNet5, (1, 28, 28), 1, 154),
    "CifarNet": (CifarNet, IMAGE, 1, 235),
    "vibnet": (lambda: LeNet5(method="vibnet"), (1, 28, 28), 1, 171),
    "bc_gnj": (lambda: LeNet5(method="bc_gnj"), (1, 28, 28), 1, 327),
    "bc_ghs": (lambda: LeNet5(method="bc_ghs"), (1, 28, 28), 1, 399),
    "converted": (converted, (8,), 1, 188),
}


def new_run(model, device, samples=1, cuda_graph=False):
    settings = Settings(
        epochs=10, batch_size=ROWS, num_samples=samples, lr=1e-3, temperature=(1.0, 0.5)
    )
    parts = model.to(device), CategoricalLikelihood().to(device), settings
    return Run(*parts, rows=1000, seed=0, cuda_graph=cuda_graph)


def work_of_second_call(function):
    for call in range(2):
        with device_work() as work:
            function(call)
    return work


def test_the_table_has_every_method():
    assert {*METHODS, *baselines.SCALES} - {"adaptive"} <= MODELS.keys()


@pytest.mark.parametrize("name", MODELS)
def test_a_step_only_launches(stand_in, name):
    build, shape, samples, most_launches = MODELS[name]
    run = new_run(build(), stand_in, samples)
    x, y = torch.empty(ROWS, *shape).to(stand_in), torch.empty(ROWS).long().to(stand_in)

    def step(count):
        run.annealing.set(0.02 + count / 1000)  # A converted model stays in its first stage.
        run.step_on(x, y, 1e-3)

    work = work_of_second_call(step)
    print(f"\n{name}: {len(work.launches)} launches")
    assert (work.waits, work.uploads) == ([], [])
    assert len(work.launches) <= most_launches
    assert "fastsb_update_apply" in work.launches


@pytest.mark.parametrize("training", [True, False])
def test_a_converted_model_only_launches_in_a_loop_of_ones_own(stand_in, training):
    model, x = converted().to(stand_in).train(training), torch.empty(ROWS, 8, device=stand_in)
    work = work_of_second_call(lambda _: (model(x).sum() + fastsb.kl_loss(model, 100)).backward())
    assert (work.waits, work.uploads) == ([], [])
    assert work.launches


def test_a_converted_model_takes_nothing_from_the_device_into_its_copies(stand_in):
    model = converted().to(stand_in).eval()
    with device_work():
        model(torch.empty(ROWS, 8, device=stand_in))
    assert b"meta" not in pickle.dumps(model.to_empty(device="cpu"))


def test_a_converted_model_is_not_captured(stand_in):
    """Its gates stop being drawn part of the way through a run, which a replay would miss."""
    with pytest.raises(ValueError, match=r"not from fastsb\.convert"):
        new_run(converted(), stand_in, cuda_graph=True)


@pytest.mark.parametrize(
    ("code", "uploads", "waits"),
    [
        (lambda t: t.sum().item(), 0, 1),
        (lambda t: bool(t[0] > 0), 0, 1),
        (lambda t: t.tolist(), 0, 1),
        (lambda t: torch.ones(3).to(t.device), 1, 1),
        (lambda t: t.copy_(torch.ones(3), non_blocking=True), 1, 0),
        (lambda t: t.new_tensor([1.0]), 1, 1),
        (lambda t: t[torch.arange(2)], 1, 1),
        (lambda t: t * torch.tensor(2.0) + torch.ones(3).sum().item(), 0, 0),
    ],
)
def test_the_counter_sees_each_kind_of_transfer(stand_in, code, uploads, waits):
    values = torch.empty(3, device=stand_in)
    with device_work() as work:
        code(values)
    assert (len(work.uploads), len(work.waits)) == (uploads, waits)
