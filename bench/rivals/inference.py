"""Prediction with a trained `MLP`, in plain PyTorch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.rivals import layers
from fastsb.experiments._products import linear
from fastsb.models import MLP

CHUNK_ROWS = 1024  # The activations of so many rows stay in the cache.


class Residual(nn.Sequential):
    def forward(self, h: Tensor) -> Tensor:
        return h + super().forward(h)


@torch.no_grad()
def _scales(model: MLP) -> tuple[Tensor, Tensor]:
    """Return each batch norm within the depth as a gain and a shift, (depth, M) each."""
    stack, depth = model.stack, len(layers.keep_rates(model.stack))
    gain = stack.gain * torch.rsqrt(stack.running_var + 1e-5)
    return gain[:depth], (stack.shift - gain * stack.running_mean)[:depth]


@torch.no_grad()
def modules(model: MLP) -> nn.Module:
    """Return the layers within the depth as torch's own modules, as most users would write them."""
    stack, blocks = model.stack, []
    for k, rate in enumerate(layers.keep_rates(stack)):
        width = stack.features
        product, norm = nn.Linear(width, width), nn.BatchNorm1d(width)
        pairs = [(product.weight, stack.weight[k]), (product.bias, stack.bias[k])]
        pairs += [(norm.weight, rate * stack.gain[k]), (norm.bias, rate * stack.shift[k])]
        pairs += [
            (norm.running_mean, stack.running_mean[k]),
            (norm.running_var, stack.running_var[k]),
        ]
        for target, source in pairs:
            target.copy_(source)
        blocks.append(Residual(product, nn.LeakyReLU(inplace=True), norm))
    return nn.Sequential(model.input, nn.LeakyReLU(inplace=True), *blocks, model.head).eval()


def tuned(model: MLP) -> Callable[[Tensor], Tensor]:
    """Return the same pass with folded batch norms, oneDNN's products, and the rows in blocks."""
    rates, stack = layers.keep_rates(model.stack)[:, None], model.stack
    gains, shifts = (rates * values for values in _scales(model))
    blocks = [*zip(stack.weight.detach(), stack.bias.detach(), gains, shifts, strict=False)]
    first, head = ([p.detach() for p in part.parameters()] for part in (model.input, model.head))

    def one_chunk(x: Tensor) -> Tensor:
        h = F.leaky_relu_(linear(x, *first))
        for weight, bias, gain, shift in blocks:
            h.addcmul_(F.leaky_relu_(linear(h, weight, bias)), gain).add_(shift)
        return F.linear(h, *head)

    def run(x: Tensor) -> Tensor:
        if len(x) <= CHUNK_ROWS:
            return one_chunk(x)
        return torch.cat([one_chunk(part) for part in x.split(CHUNK_ROWS)])

    return run


@torch.no_grad()
def sample(model: MLP, x: Tensor, samples: int) -> Tensor:
    """Return (S, B, outputs) under fresh hard masks. The samples share the first layer."""
    stack, (a, b) = model.stack, model.stack.sticks.concentrations()
    gains, shifts = _scales(model)
    rates = torch.distributions.Beta(a, b).sample((samples,)).cumprod(1)[:, : len(gains)]
    masks = torch.rand(len(gains), samples, 1, stack.features) < rates.T[..., None, None]
    gains, shifts = (values[:, None, None] * masks for values in (gains, shifts))
    outputs = []
    for part in x.split(max(4 * CHUNK_ROWS // samples, 16)):
        h = F.leaky_relu_(linear(part, model.input.weight, model.input.bias))
        for k, (gain, shift) in enumerate(zip(gains, shifts, strict=True)):
            features = F.leaky_relu_(linear(h, stack.weight[k], stack.bias[k]))
            h = (h.addcmul_(features, gain) if k else torch.addcmul(h, features, gain)).add_(shift)
        outputs.append(linear(h, model.head.weight, model.head.bias))
    return torch.cat(outputs, 1)
