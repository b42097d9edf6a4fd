import copy

import pytest
import torch
from torch import nn

import fastsb
from fastsb.kernels.cpu import Workspace
from fastsb.nn import AdaptiveDepthMLP
from fastsb.training._optimizer import LayerwiseOptimizer


def follow_torch(kind, device="cpu"):
    """torch's optimiser on separate layers, which have no gradient when they are not reached."""
    model = nn.ModuleDict({"stack": AdaptiveDepthMLP(131, 4), "head": nn.Linear(131, 3)})
    ours = LayerwiseOptimizer(model.to(device), kind, weight_decay=0.1, momentum=0.9)
    packed = list(model.stack.parameters(recurse=False))
    pieces = [(p, k) for p in packed for k in range(4)]
    pieces += [(p, ...) for p in (*model.head.parameters(), *model.stack.sticks.parameters())]
    twins = [nn.Parameter(p.detach()[k].clone()) for p, k in pieces]
    groups = [{"params": [t], "weight_decay": 0.1 * (t.dim() == 2)} for t in twins]
    theirs = torch.optim.AdamW(groups) if kind == "adamw" else torch.optim.SGD(groups, momentum=0.9)
    for step, depth in enumerate([2, 1, 3, 0, 2, 3]):
        for p in model.parameters():
            p.grad = torch.randn_like(p)
        for p in packed:
            p.grad[depth:] = 0
        for twin, (p, k) in zip(twins, pieces, strict=True):
            twin.grad = p.grad[k].clone() if k is ... or k < depth else None
        for group in theirs.param_groups:
            group["lr"] = 0.01 / (1 + step)
        ours.step(0.01 / (1 + step), torch.zeros((), device=device))
        theirs.step()
    for twin, (p, k) in zip(twins, pieces, strict=True):
        torch.testing.assert_close(p[k], twin, atol=3e-7, rtol=1e-6)
    assert ours.tensors()["stack.weight.0"].tolist() == [5, 4, 2, 0]


@pytest.mark.parametrize("kind", ["adamw", "sgd"])
def test_the_kernels_follow_torch(isa, kind):
    follow_torch(kind)


@pytest.mark.parametrize("kind", ["adamw", "sgd"])
def test_the_reference_follows_torch(kind):
    with fastsb.backend("reference"):
        follow_torch(kind)


@pytest.mark.parametrize("options", [{}, {"bias": False, "norm": False}])
def test_a_reused_gradient_buffer_holds_nothing_stale(poisoned, options):
    stack, x = AdaptiveDepthMLP(8, 30, **options), torch.randn(16, 8)
    optimizer, addresses = LayerwiseOptimizer(stack, "adamw", 0.1, 0.9), set()
    with Workspace():
        for step in range(20):
            twin = copy.deepcopy(stack)
            for module in (stack, twin):
                torch.manual_seed(step)
                for _ in range(1 + step % 2):
                    module(x).square().mean().backward()
            assert torch.equal(stack.weight.grad, twin.weight.grad)
            addresses.add(stack.weight.grad.data_ptr())
            optimizer.step(0.01, torch.zeros(()))
    assert len(addresses) == 1
    assert len(optimizer.tensors()["weight.0"].unique()) > 3


def test_frozen_parameters_stay():
    stack = AdaptiveDepthMLP(8)
    stack.weight.requires_grad_(False)
    before, optimizer = copy.deepcopy(stack), LayerwiseOptimizer(stack, "adamw", 0.1, 0.9)
    stack(torch.randn(16, 8)).square().mean().backward()
    optimizer.step(0.01, torch.zeros(()))
    assert torch.equal(stack.weight, before.weight)
    assert not torch.equal(stack.gain, before.gain)


def test_a_loss_that_is_not_finite_changes_nothing(backend):
    stack = AdaptiveDepthMLP(8)
    before, optimizer = copy.deepcopy(stack), LayerwiseOptimizer(stack, "adamw", 0.1, 0.9)
    stack(torch.randn(16, 8)).square().mean().backward()
    optimizer.step(0.01, torch.tensor(torch.inf))
    assert all(map(torch.equal, stack.parameters(), before.parameters()))
    assert not any(state.any() for state in optimizer.tensors().values())
