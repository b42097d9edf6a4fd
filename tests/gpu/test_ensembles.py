"""On a GPU the members of an ensemble take each operation together, and learn as they do apart."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastsb
from fastsb.functional._stack_op import run_member_stacks
from fastsb.kernels import reference
from fastsb.kernels.arguments import StackOptions
from fastsb.models import MLP, create
from fastsb.nn import Ensemble, map_rows
from fastsb.training import GaussianLikelihood, Run, Settings, fit
from fastsb.training._cross_fit import CrossFitSource
from fastsb.training._replicas import Replicas
from fastsb.training._sources import PairChecker
from fastsb.training._stacked_members import StackedMembers
from tests.gpu.test_step_counts import ROWS, new_run, work_of_second_call
from tests.training.watching import before_each_step, interrupting_epoch

MEMBERS, LAYERS = 3, 3


def stacks(samples, rows, width):
    shape = MEMBERS, LAYERS, width
    masks = torch.rand(MEMBERS, samples, LAYERS, width).sub(0.2).relu()
    masks[0, :, 1:] = masks[1, 0, 2:] = 0  # The members and their samples differ in depth.
    weight = torch.randn(*shape, width) / width**0.5
    inputs = torch.randn(MEMBERS, samples, rows, width), masks, weight, *torch.randn(3, *shape)
    return inputs, (torch.randn(shape), torch.rand(shape) + 0.5, torch.randint(3, shape))


def one_by_one(inputs, stats, options, own_rows):
    outputs = inputs[0].clone()
    for g in range(MEMBERS):
        rows = slice(None) if own_rows is None else own_rows[g] != 0
        own = inputs[0][g][:, rows], *(tensor[g] for tensor in inputs[1:])
        outputs[g, :, rows] = reference.stack(own, tuple(t[g] for t in stats), options)
    return outputs


def results(function, case, own_rows, device, dtype):
    inputs = [tensor.to(device, dtype, copy=True).requires_grad_() for tensor in case[0]]
    stats = tuple(
        t.to(device, dtype if t.is_floating_point() else None, copy=True) for t in case[1]
    )
    own_rows = None if own_rows is None else own_rows.to(device, dtype)
    outputs = function(inputs, stats, StackOptions(True, False, 1e-4, 0.01), own_rows)
    weights = torch.arange(outputs.numel()).sin().view_as(outputs).to(outputs)
    gradients = torch.autograd.grad(outputs, inputs, weights)
    return [tensor.detach().cpu().double() for tensor in (outputs, *gradients, *stats)]


@pytest.mark.parametrize("has_own_rows", [False, True])
@pytest.mark.parametrize(
    "sizes", [(1, 20, 5), (2, 37, 19), pytest.param((1, 260, 4), marks=pytest.mark.full)], ids=str
)
@pytest.mark.long_grid
def test_values_gradients_and_statistics(device, sizes, has_own_rows):
    case = stacks(*sizes)
    own_rows = torch.rand(MEMBERS, sizes[1]).sub(0.3).relu() if has_own_rows else None
    expected = results(one_by_one, case, own_rows, "cpu", torch.float64)
    assert_close(results(reference.member_stacks, case, own_rows, "cpu", torch.float64), expected)
    found = results(run_member_stacks, case, own_rows, device, torch.float32)
    assert_close(found, expected, rtol=2e-3, atol=2e-3)


def small_mlp():
    net = MLP(3, width=6, max_depth=2, mask_input=True)
    net.stack.sticks.settle(2)
    net.stack.sticks.requires_grad_(False)
    return net


def plain_net():
    return nn.Sequential(nn.Linear(3, 5), nn.LayerNorm(5), nn.Tanh(), nn.Linear(5, 1))


def trained(model, device, **options):
    x = torch.randn(24, 3, generator=torch.Generator().manual_seed(0))
    model, likelihood = copy.deepcopy(model).to(device), GaussianLikelihood()
    options |= {"epochs": 2, "batch_size": 12, "optimizer": "sgd", "seed": 0}
    history = fit(model, likelihood, x, x[:, 0].sin(), **options)
    assert all(p.untyped_storage().nbytes() == p.nbytes for p in model.parameters())
    return history.loss, model.cpu().state_dict(), likelihood.cpu().state_dict()


@pytest.mark.parametrize("make", [pytest.param(small_mlp, marks=pytest.mark.full), plain_net])
def test_members_learn_as_they_do_on_a_cpu_and_resume(device, make, tmp_path):
    model, kinds = Ensemble(make, 2), set()
    with before_each_step(lambda run, *_: kinds.add(type(run.usual_step))):
        together = trained(model, device)
    assert kinds == {StackedMembers}
    with fastsb.backend("cpu"):
        assert_close(together, trained(model, "cpu"), rtol=1e-3, atol=1e-4)
    options = {"checkpoint": tmp_path / "run", "checkpoint_seconds": 0}
    with interrupting_epoch(1), pytest.raises(KeyboardInterrupt):
        trained(model, device, **options)
    assert_close(trained(model, device, **options), together, rtol=0, atol=0)


def test_each_member_updates_only_the_layers_that_it_reached(device):
    run = new_run(Ensemble(lambda: MLP(3, 2, width=4, max_depth=3), 2), device)
    run.choose_step((torch.randn(8, 3).to(device), torch.zeros(8).long().to(device)))
    optimizer, stacks = run.usual_step._parts.optimizer, [m.stack for m in run.model.members]
    before = [stack.weight.detach().clone() for stack in stacks]
    for parameter in (p for p in optimizer.parameters if p.shape[:2] == (2, 3)):
        parameter.grad = torch.ones_like(parameter)
        parameter.grad[0, 1:] = parameter.grad[1, 2:] = 0
    optimizer.step(0.1, torch.zeros((), device=device))
    moved = [
        (s.weight != old).flatten(1).any(1).tolist() for s, old in zip(stacks, before, strict=True)
    ]
    assert moved == [[True, False, False], [True, True, False]]


@pytest.mark.parametrize(
    "make",
    [
        lambda members: Ensemble(lambda: MLP(8, 3), members),
        lambda members: create("ensemble", 8, 3, members=members),
    ],
)
def test_the_launches_do_not_grow_with_the_members(stand_in, make):
    x, y = torch.empty(ROWS, 8).to(stand_in), torch.empty(ROWS).long().to(stand_in)
    runs = [new_run(make(members), stand_in) for members in (2, 9)]
    few, many = (work_of_second_call(lambda _, run=run: run.step_on(x, y, 1e-3)) for run in runs)
    assert (many.waits, many.uploads) == ([], [])
    assert len(few.launches) == len(many.launches)
    assert len(many.launches) <= 120


@pytest.mark.parametrize("rows", [300, 20_000])
def test_the_step_of_an_estimator_never_waits(stand_in, rows, monkeypatch):
    @torch.enable_grad()
    def first_steps(model, likelihood, data, batch_size, **_):
        settings = Settings(epochs=1, batch_size=batch_size, num_samples=1, lr=1e-2)
        source = CrossFitSource(data, PairChecker(model, likelihood), batch_size, Replicas())
        x, y = map_rows(lambda tensor: tensor[:batch_size].to(stand_in), source.example)
        run = Run(
            model.to(stand_in),
            likelihood.to(stand_in),
            settings,
            rows=rows,
            seed=0,
            cuda_graph=False,
            cross_fit=True,
        )
        works.append(work_of_second_call(lambda _: run.step_on(x, y, 1e-3)))
        raise KeyboardInterrupt

    works, x = [], torch.randn(rows, 4).numpy()
    monkeypatch.setattr("fastsb.estimators._cross_fitting.fit", first_steps)
    with pytest.raises(KeyboardInterrupt):
        fastsb.SBRegressor().fit(x, x[:, 0])
    assert (works[0].waits, works[0].uploads) == ([], [])
    assert "fastsb_update_apply" in works[0].launches
