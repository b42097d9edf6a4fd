"""Double backward and torch.func, which go through the reference."""

import pytest
import torch
from torch.func import functional_call, grad, jacfwd, jacrev, stack_module_state, vmap
from torch.fx.experimental.proxy_tensor import make_fx

import fastsb
import fastsb.functional as SF
from tests.pytorch.nets import KINDS, gradients, make


def test_a_gradient_penalty(case):
    net, x = case

    def penalty(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(net(x).square().sum(), x, create_graph=True)[0]

    found = gradients(net, x, penalty)
    with fastsb.backend("reference"):
        expected = gradients(net.double(), x.double(), penalty)
    torch.testing.assert_close(found, [t.float() for t in expected], rtol=1e-3, atol=1e-3)


def test_second_derivatives_of_the_sticks():
    """A draw at a fixed quantile u is F⁻¹(u; a, b), which SciPy gives for any a and b."""
    from scipy.special import betainc, betaincinv, expit, logit

    from fastsb.kernels.reference._beta import beta_logits

    point = torch.tensor([2.5, 0.7], dtype=torch.float64)

    def draw(p):
        return beta_logits(p[:1], p[1:], torch.tensor(3), 1)[0, 0]

    u, steps = betainc(*point.tolist(), expit(draw(point).item())), 1e-4 * torch.eye(2).double()

    def f(p):
        return logit(betaincinv(*p.tolist(), u))

    expected = [
        [f(point + d + e) - f(point + d - e) - f(point - d + e) + f(point - d - e) for e in steps]
        for d in steps
    ]
    for found in (torch.autograd.functional.hessian(draw, point), torch.func.hessian(draw)(point)):
        torch.testing.assert_close(found, torch.tensor(expected) / 4e-8, rtol=1e-4, atol=1e-5)


def test_a_hessian_vector_product_over_every_parameter(case):
    net, x = case

    def product(x):
        loss = net(x).square().mean() + fastsb.kl_loss(net, 10)
        grads = torch.autograd.grad(loss, net.parameters(), create_graph=True, allow_unused=True)
        return sum(g.sum() for g in grads if g is not None)

    found = gradients(net, x, product)
    with fastsb.backend("reference"):
        expected = gradients(net.double(), x.double(), product)
    torch.testing.assert_close(found, [t.float() for t in expected], rtol=1e-3, atol=1e-3)


def test_func_grad_in_training(case):
    net, x = case
    net.zero_grad()
    torch.manual_seed(1)
    net(x).square().mean().backward()
    before = [buffer.clone() for buffer in net.buffers()]
    torch.manual_seed(1)
    found = grad(lambda p: functional_call(net, p, x).square().mean())(dict(net.named_parameters()))
    for name, param in net.named_parameters():
        torch.testing.assert_close(found[name], param * 0 if param.grad is None else param.grad)
    assert all(map(torch.equal, net.buffers(), before))


def test_per_row_gradients_and_jacobians(case):
    net, x = case
    gradients(net, x)
    params = dict(net.eval().named_parameters())
    found = vmap(grad(lambda p, row: functional_call(net, p, row).sum()), (None, 0))(params, x)
    expected = torch.autograd.grad(net(x[2:3]).sum(), params.values(), materialize_grads=True)
    torch.testing.assert_close([g[2] for g in found.values()], list(expected))
    jacobian = torch.autograd.functional.jacobian(net, x[:2])
    torch.testing.assert_close(jacrev(net)(x[:2]), jacobian)
    torch.testing.assert_close(jacfwd(net)(x[:2]), jacobian)


@pytest.mark.parametrize("kind", KINDS)
def test_an_ensemble_under_vmap(kind):
    (first, x), (second, _) = make(kind), make(kind)

    def loss(params, buffers):
        return functional_call(first, (params, buffers), x).square().mean()

    state = stack_module_state([first, second])
    torch.manual_seed(1)
    found = vmap(grad(loss), randomness="same")(*state)
    torch.manual_seed(1)
    expected = grad(loss)(dict(second.named_parameters()), dict(second.named_buffers()))
    torch.testing.assert_close({name: g[1] for name, g in found.items()}, expected)


def test_make_fx_records_the_computation_and_not_a_kernels_empty_output():
    def residual(h):
        return SF.mask_residual(h.sin(), mask, h, 1, None)

    mask, h = torch.rand(6), torch.randn(5, 6)
    torch.testing.assert_close(make_fx(residual)(h)(2 * h), residual(2 * h))


def test_vmap_can_draw_differently_for_each_item():
    a = torch.full((2, 3), 2.0)
    masks = vmap(lambda a: SF.sample_structure(a, a, 8, 2).masks, randomness="different")(a)
    assert not torch.equal(masks[0], masks[1])
