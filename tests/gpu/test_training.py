"""Training on the Triton kernels."""

import copy

import pytest
import torch
from torch import nn

import fastsb
from fastsb.models import MLP
from fastsb.nn import AdaptiveDepthMLP, LWTALinear
from fastsb.training import CategoricalLikelihood, GaussianLikelihood, fit
from fastsb.training._optimizer import LayerwiseOptimizer
from tests.training.test_optimizer import follow_torch


@pytest.mark.parametrize("kind", ["adamw", "sgd"])
@pytest.mark.full
def test_the_optimiser_follows_torch(device, kind):
    follow_torch(kind, device)


def test_the_optimiser_takes_any_mix_of_parameters(device):
    """More than fit in a launch; one without a gradient, one strided, one stack without biases."""
    stacks = AdaptiveDepthMLP(3, 3, bias=False, norm=False), AdaptiveDepthMLP(3, 2)
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(7)), LWTALinear(3, 2), *stacks).to(
        device
    )
    model[0].weight.data = model[0].weight.data.T.contiguous().T
    twin = copy.deepcopy(model)
    grads = {name: torch.randn_like(p) for name, p in model.named_parameters()}
    grads["8.weight"][2], grads["3.bias"] = 0, None
    ours = LayerwiseOptimizer(model, "adamw", 0.1, 0.9)
    with fastsb.backend("reference"):
        theirs = LayerwiseOptimizer(twin, "adamw", 0.1, 0.9)
    for root, optimizer in ((model, ours), (twin, theirs)):
        for name, p in root.named_parameters():
            p.grad = grads[name]
        optimizer.step(0.01, torch.zeros((), device=device))
    assert not ours.on_device
    assert ours.tensors()["8.weight.0"].tolist() == [1, 1, 0]
    torch.testing.assert_close(ours.tensors(), theirs.tensors())
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("method", ["depth", "lwta"])
@pytest.mark.full
def test_a_short_fit_follows_the_reference(device, method):
    x = torch.randn(48, 4)
    if method == "depth":
        start, likelihood, y = MLP(4, width=14, max_depth=4), GaussianLikelihood(), x[:, 0].sin()
    else:
        start = nn.Sequential(LWTALinear(4, 8), LWTALinear(8, 2, 1))
        likelihood, y = CategoricalLikelihood(), (x[:, 0] > 0).long()
    runs, options = [], {"epochs": 4, "batch_size": 24, "kl_weight": 1, "kl_warmup": 0}
    for backend in ("triton", "reference"):
        model, own = copy.deepcopy((start.to(device), likelihood))
        with fastsb.backend(backend):
            history = fit(model, own, x, y, num_samples=2, seed=0, **options)
        # In train(): Adam moves a bias that batch norm cancels by the sign of rounding errors.
        torch.manual_seed(0)
        with fastsb.backend("reference"):
            runs.append((torch.tensor(history.loss), model.train()(x.to(device)).detach()))
    assert runs[0][0][-1] < runs[0][0][0]
    torch.testing.assert_close(*runs, rtol=1e-3, atol=1e-4)


def test_a_loss_that_is_not_finite_changes_no_weight_and_stops_the_fit(device):
    model, x = MLP(2, width=4, max_depth=2).to(device), torch.randn(8, 2)
    before = [p.detach().clone() for p in model.parameters()]
    with pytest.raises(FloatingPointError, match="epoch 1: the loss is inf"):
        fit(model, GaussianLikelihood(1e-30), x, x[:, 0], epochs=3, num_samples=1)
    assert all(map(torch.equal, model.parameters(), before))


def test_invalid_sticks_give_nan_without_waiting(device):
    a, b = torch.tensor([[1.0, -1.0], [1.0, 1.0]], device=device)
    masks = fastsb.functional.sample_structure(a, b, 3, 1).masks
    assert masks.isnan().all(2).tolist() == [[False, True]]
    assert fastsb.functional.beta_kl(a, b, 1, 1).isnan().tolist() == [False, True]


def test_the_sticks_of_a_search_draw_the_same_prefixes_as_the_reference(device):
    sticks, found = AdaptiveDepthMLP(5, 6).to(device).sticks, []
    sticks.draw_prefixes(1, 4)
    for backend in ("triton", "reference"):
        torch.manual_seed(0)
        with fastsb.backend(backend):
            masks = sticks(16)
        found.append((masks, torch.autograd.grad(masks.sum(), [*sticks.parameters()])))
    torch.testing.assert_close(*found)
    assert {*masks.sum((1, 2)).tolist()} == {5, 10, 15, 20}


def test_cuda_graph_is_checked():
    x = torch.randn(8, 2)
    with pytest.raises(ValueError, match="cuda_graph=True needs"), fastsb.backend("reference"):
        fit(MLP(2), GaussianLikelihood(), x, x[:, 0], cuda_graph=True)
    with pytest.raises(TypeError, match="cuda_graph must be"), fastsb.backend("reference"):
        fit(MLP(2), GaussianLikelihood(), x, x[:, 0], cuda_graph="yes")
