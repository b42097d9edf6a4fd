"""What any nn.Module can do."""

import copy
import io
import pickle

import pytest
import torch
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint

import fastsb
from tests.pytorch.nets import gradients, loss_of


def test_leading_axes_are_all_batch(case):
    net, x = case
    stack, h = net[1], net[0](x)

    def run(h, **options):
        torch.manual_seed(1)
        return stack(h, **options)

    folded = h.unflatten(0, (2, 2, 2))
    torch.testing.assert_close(run(folded).flatten(0, 2), run(h))
    torch.testing.assert_close(run(folded, num_samples=3).flatten(1, 3), run(h, num_samples=3))
    repeated = h[:, None].expand(8, 3, *h.shape[1:])
    torch.testing.assert_close(run(repeated, sample_dim=1).movedim(1, 0), run(h, num_samples=3))
    stack.eval()
    torch.testing.assert_close(stack(h[0]), stack(h)[0])
    assert stack(h[:0]).shape == h[:0].shape


def test_an_in_place_activation_may_follow(case):
    net, x = case
    x = x.to(memory_format=torch.channels_last) if x.dim() == 4 else x
    expected = gradients(net, x, lambda x: net[2](net[:2](x).relu()))
    torch.testing.assert_close(gradients(net, x, lambda x: net[2](net[:2](x).relu_())), expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.5}),
        ("Adam", {"foreach": True}),
        ("AdamW", {"fused": True}),
        ("RMSprop", {}),
        ("Adafactor", {"lr": 0.05}),
        ("LBFGS", {"lr": 0.1, "max_iter": 3}),
    ],
)
def test_any_optimiser(case, name, options):
    net, x = case
    optimizer = getattr(torch.optim, name)(net.parameters(), **{"lr": 0.01, **options})
    sticks = net[1].sticks.log_a.detach().clone()
    losses = [float(optimizer.step(lambda: gradients(net, x)[0])) for _ in range(40)]
    assert losses[-1] < 0.7 * losses[0]
    assert not torch.equal(net[1].sticks.log_a, sticks)


def through_state_dict(net):
    fresh, file = copy.deepcopy(net), io.BytesIO()
    torch.save(net.state_dict(), file)
    fresh.to("meta").load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=True)
    return fresh


def averaged(net):
    average = AveragedModel(net, use_buffers=True)
    for _ in range(2):
        average.update_parameters(net)
    return average


@pytest.mark.parametrize(
    "duplicate",
    [through_state_dict, copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net)), averaged],
    ids=["state_dict", "deepcopy", "pickle", "AveragedModel"],
)
def test_a_copy_after_forward_and_backward(case, duplicate):
    net, x = case
    gradients(net, x)
    pending = loss_of(net, x)
    twin = duplicate(net)
    draws = fastsb.sample(net, x, 4, seed=0)
    # A wrapper may be sampled layer by layer, which rounds otherwise than the network's kernel.
    torch.testing.assert_close(fastsb.sample(twin, x, 4, seed=0), draws)
    assert torch.equal(fastsb.sample(getattr(twin, "module", twin), x, 4, seed=0), draws)
    assert torch.equal(twin.eval()(x), net.eval()(x))
    assert torch.equal(fastsb.kl_loss(twin, 5), fastsb.kl_loss(net, 5))
    pending.backward()


def test_float64(case):
    net, x = case
    expected = gradients(net, x)
    found = gradients(net.to(torch.float64), x.double())
    assert {t.dtype for t in found} == {torch.float64}
    torch.testing.assert_close([t.float() for t in found], expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_and_autocast(case, dtype):
    net, x = case
    exact = torch.cat([t.flatten() for t in gradients(net, x)])
    mixed = gradients(net, x, lambda x: torch.autocast("cpu", dtype)(net)(x).float())
    assert {t.dtype for t in (*mixed, *net.buffers())} <= {torch.float32, torch.int64}
    halved = gradients(net.to(dtype), x.to(dtype))
    assert net(x.to(dtype)).dtype is dtype
    for found in (mixed, halved):
        error = torch.cat([t.flatten() for t in found]) - exact
        assert error.norm() < 10 * torch.finfo(dtype).eps * exact.norm()


def test_moving_to_another_device_and_memory_format(case):
    net, x = case
    expected = gradients(net, x)
    torch.testing.assert_close(gradients(net.to(memory_format=torch.channels_last), x), expected)
    loss = loss_of(net.to("meta"), x.to("meta"))
    loss.backward()
    assert loss.is_meta
    assert net[1].sticks.log_a.grad.is_meta


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_keeps_the_masks(case, backend, reentrant):
    net, x = case
    stack, h = net[1], net[0](x).detach()

    def run(call, seed):
        leaf = h.clone().requires_grad_()
        return *gradients(stack, leaf, call, seed), leaf.grad

    for seed in range(3):
        found = run(lambda h: checkpoint(stack, h, use_reentrant=reentrant), seed)
        torch.testing.assert_close(found, run(stack, seed), rtol=0, atol=0)
