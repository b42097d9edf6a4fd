"""Gates on a dense SB-LWTA layer's whole units, and `fit`'s schedules in a loop of one's own."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import fastsb
from fastsb.nn import LWTALinear
from fastsb.training import CategoricalLikelihood, fit


def network(inputs=20, classes=3, **options):
    return nn.Sequential(LWTALinear(inputs, 64, **options), LWTALinear(64, classes, 1, **options))


def test_a_state_without_them_loads_and_predicts_the_same():
    old, new, x = network().eval(), network(unit_gates=True).eval(), torch.randn(5, 20)
    new[0].units.logits.data.normal_()
    new.load_state_dict(old.state_dict())
    assert torch.equal(new(x), old(x))


def test_closed_units_leave_the_matrices_and_the_file_keeps_the_gates(tmp_path):
    net, x = network(unit_gates=True).eval(), torch.randn(200, 20)
    net[0].bias.data.normal_()
    net[0].units.logits.data[[0, 1, 2, 20, 23]] = -30.0
    net[0].units.logits.data[[5, 25]] = 0.0
    small = fastsb.compress(net, (x, net(x).argmax(1)), budget=None, max_kept=0.9)
    assert [layer.shape for layer in small.report.layers] == [(60, 17), (3, 60)]
    assert small.report.after.error == 0
    assert fastsb.summary(net).gated[0].live_blocks == 30
    fastsb.save(net, tmp_path / "net")
    assert torch.equal(fastsb.load(tmp_path / "net")(x), net(x))
    assert fastsb.sample(net, x, 2).shape == (2, 200, 3)


def largest_of_three():
    x = torch.randn(6000, 20)
    return x, x[:, :3].argmax(1), [2000, 500, 3500]


def digits():
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(x))
    return x[order].float() / 16, y[order], [1000, 297, 500]


@pytest.mark.full
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("task", "most_units"), [(largest_of_three, 32), (digits, 40)])
def test_far_fewer_units_are_left_at_no_real_cost_in_accuracy(task, most_units, seed):
    """The yardstick is the same network without unit gates, unpruned, on rows that nothing saw."""
    torch.manual_seed(seed)
    x, y, sizes = task()
    train, held_out, test = zip(x.split(sizes), y.split(sizes), strict=True)
    options = {"epochs": 200_000 // sizes[0], "lr": 0.01, "kl_weight": 0.2, "kl_warmup": 0.3}

    def trained(unit_gates):
        net = network(x.shape[1], int(y.max()) + 1, unit_gates=unit_gates)
        fit(net, CategoricalLikelihood(), *train, **options)
        return net

    def error(model):
        return float((model.eval()(test[0]).argmax(1) != test[1]).float().mean())

    small = fastsb.compress(trained(unit_gates=True), held_out, train=train, budget=0.01)
    units, inputs = small.report.layers[0].shape
    assert units <= most_units
    assert error(small) <= error(trained(unit_gates=False)) + 0.02
    if task is largest_of_three:
        assert inputs == 3


def test_the_scheduler_weighs_and_anneals_as_fit_does_and_resumes():
    net = network()
    options = {"total_steps": 100, "dataset_size": 50, "kl_weight": 0.5, "kl_warmup": 0.4}

    def kl():
        torch.manual_seed(0)
        return fastsb.kl_loss(net, 50).item()

    whole, scheduler = kl(), fastsb.DepthScheduler(net, **options)
    for _ in range(10):
        scheduler.step()
    state = scheduler.state_dict()
    fastsb.DepthScheduler(net, **options).load_state_dict(state)
    assert kl() == pytest.approx(whole * 0.5 / 4)
    assert net[0].winner_kl_weight == pytest.approx(0.5 / 4 / 50)
    assert net[0].temperature == pytest.approx(0.5**0.1)
    fit(net, CategoricalLikelihood(), torch.randn(9, 20), torch.arange(9) % 3, epochs=1, lr=1e-9)
    assert kl() == pytest.approx(whole, rel=1e-3)


def test_with_the_scheduler_a_plain_loop_keeps_up_with_relu_on_digits():
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x, steps = x.float() / 16, 1000

    def accuracy(net, scheduler=None):
        optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)
        for rows in torch.randint(1200, (steps, 64)):
            optimizer.zero_grad()
            (F.cross_entropy(net(x[rows]), y[rows]) + fastsb.kl_loss(net, 1200)).backward()
            optimizer.step()
            if scheduler:
                scheduler.step()
        return float((net.eval()(x[1200:]).argmax(1) == y[1200:]).float().mean())

    relu = accuracy(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)))
    net = network(64, 10)
    assert (
        accuracy(net, fastsb.DepthScheduler(net, total_steps=steps, dataset_size=1200))
        > relu - 0.02
    )
