"""Small models around each kind of stack, as a user would write them."""

import torch
from torch import nn

import fastsb
from fastsb.nn import AdaptiveDepth, AdaptiveDepthConv2d, AdaptiveDepthMLP

KINDS = ["dense", "conv", "blocks"]


def make(kind, depth=3):
    if kind == "conv":
        head = nn.Sequential(nn.Flatten(-3), nn.Linear(6 * 20, 2))
        net = nn.Sequential(nn.Conv2d(3, 6, 1), AdaptiveDepthConv2d(6, depth), head)
        return net, torch.randn(8, 3, 4, 5)
    stack = AdaptiveDepthMLP(6, depth)
    if kind == "blocks":
        stack = AdaptiveDepth(lambda: nn.Sequential(nn.Linear(6, 6), nn.Tanh()), 6, depth)
    return nn.Sequential(nn.Linear(3, 6), stack, nn.Linear(6, 2)), torch.randn(8, 3)


def loss_of(net, x, call=None):
    return (call or net)(x).square().mean() + fastsb.kl_loss(net, 100)


def gradients(net, x, call=None, seed=1):
    """The loss and every gradient; zeros stand for a block that did not run."""
    net.zero_grad()
    torch.manual_seed(seed)
    loss = loss_of(net, x, call)
    loss.backward()
    grads = [torch.zeros_like(p) if p.grad is None else p.grad.clone() for p in net.parameters()]
    return [loss.detach(), *grads]


@torch.no_grad()
def set_depth(stack, depth):
    """Every draw then keeps all of the first `depth` layers, and none of the others."""
    logits = torch.where(torch.arange(stack.max_depth) < depth, 4.0, -4.0)
    stack.sticks.log_a.copy_(logits)
    stack.sticks.log_b.copy_(-logits)
