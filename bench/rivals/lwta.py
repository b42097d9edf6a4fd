"""SB-LWTA networks in plain PyTorch: the sample, the loss and the four KL terms."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastsb.experiments._products import linear
from fastsb.nn import GatedLayer

EULER = 0.5772156649015329


class Layer(nn.Module):
    """The layer in plain PyTorch. Its units are ordered competitor first, (U, K), so that each
    competitor is one slice, and a pair's softmax is a sigmoid."""

    def __init__(self, source: GatedLayer, columns: Tensor | slice) -> None:
        super().__init__()
        self.size, gates = source.competitors, source.gate_logits
        self.order = torch.arange(len(source.weight)).view(-1, self.size).T.flatten()
        self.shape, shape = source.weight.shape, (self.size, len(gates), -1)
        values = {
            "mean": source.weight[self.order][:, columns].view(shape),
            "log_std": source.log_std[self.order][:, columns].view(shape),
            "bias": source.bias[self.order].view(shape),
            "logits": gates[:, columns] if gates.dim() == 2 else gates[:, None],
            "log_a": source.log_a,
            "log_b": source.log_b,
        }
        for name, value in values.items():
            self.register_parameter(name, nn.Parameter(value.detach().clone()))

    def kl(self, std: Tensor) -> Tensor:
        a, b = self.log_a.exp(), self.log_b.exp()
        v = torch.rand_like(a).clamp(1e-7, 1 - 1e-7)
        on = (torch.log1p(-(v ** (1 / b)).clamp(max=1 - 1e-7)) / a).cumsum(0)
        off = torch.log(-torch.expm1(on.clamp(max=-1e-30)))
        sticks = (1 / a - 1) * (EULER + (b + 1).digamma()) + self.log_a + self.log_b + 1 / b - 1
        weights = (0.5 * (self.mean.square() + std.square() - 1) - self.log_std).sum(0)
        weights = weights if len(self.shape) == 2 else weights.sum(1, keepdim=True)
        # p ln p + (1 - p) ln(1 - p) = p logit - softplus(logit)
        gated = self.logits.sigmoid() * (self.logits - (on - off)[:, None] + weights)
        gates = (gated - F.softplus(self.logits)).sum() - self.logits.shape[1] * off.sum()
        return gates + sticks.sum()

    def forward(self, x: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
        std = self.log_std.exp()
        z = torch.sigmoid((self.logits + torch.rand_like(self.logits).logit(1e-7)) / temperature)
        weight = (torch.addcmul(self.mean, std, torch.randn_like(std)) * z).view(self.shape)
        if len(self.shape) == 2:
            h = linear(x.flatten(1), weight, self.bias.flatten())
        else:
            h = F.conv2d(x, weight, (self.bias * z).flatten())
        if self.size == 1:
            return h, self.kl(std)
        a, b = h.chunk(2, 1)
        lead = a - b
        xi = torch.sigmoid((lead + torch.rand_like(lead).logit(1e-7)) / temperature)
        winners = (lead.sigmoid() * lead - F.softplus(lead)).sum() / len(h)
        h = torch.cat([a * xi, b * (1 - xi)], 1)
        kl = self.kl(std) + winners + lead[0].numel() * math.log(2)
        return h if h.dim() == 2 else F.max_pool2d(h, 2), kl


class Eager(nn.Module):
    """A copy of a LeNet, whose call returns the negative ELBO of a batch."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.layers, columns = nn.ModuleList(), slice(None)
        for source in (layer for layer in model.layers if isinstance(layer, GatedLayer)):
            if self.layers and (pixels := source.weight.shape[1] // len(columns)) > 1:
                columns = (columns[:, None] * pixels + torch.arange(pixels)).flatten()
            self.layers.append(Layer(source, columns))
            columns = self.layers[-1].order

    def forward(self, x: Tensor, y: Tensor, temperature: Tensor, kl_weight: Tensor) -> Tensor:
        total = 0
        for layer in self.layers:
            x, kl = layer(x, temperature)
            total = total + kl
        return F.cross_entropy(x, y) + kl_weight * total


@torch.no_grad()
def predictor(model: nn.Module) -> Callable[[Tensor], Tensor]:
    """Return a LeNet's `eval()` call, with the gates' probabilities folded into its weights."""
    plain = Eager(model).layers
    weights = [(layer.mean * layer.logits.sigmoid()).view(layer.shape) for layer in plain]
    gates = [layer.logits.sigmoid() if len(layer.shape) == 4 else 1 for layer in plain]
    biases = [(layer.bias * gate).flatten() for layer, gate in zip(plain, gates, strict=True)]

    def run(h: Tensor) -> Tensor:
        h = h.to(memory_format=torch.channels_last)
        for layer, weight, bias in zip(plain, weights, biases, strict=True):
            h = (
                F.conv2d(h, weight, bias)
                if weight.dim() == 4
                else linear(h.flatten(1), weight, bias)
            )
            if layer.size == 2:
                first, second = h.chunk(2, 1)
                leads = first >= second
                h = torch.cat([first * leads, second * ~leads], 1)
            h = F.max_pool2d(h, 2) if h.dim() == 4 else h
        return h

    return run
