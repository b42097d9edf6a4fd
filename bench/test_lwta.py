"""A whole SB-LWTA training step: sample, loss, four KL terms, backward, Adam."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bench import contenders as pytorch
from bench import trained, workloads
from fastsb.functional import linear
from fastsb.nn import GatedLayer
from fastsb.training import CategoricalLikelihood, Run, Settings

BATCH, ROWS, KL_WEIGHT, LR, EULER = 250, 55_000, 0.2, 1e-7, 0.5772156649015329
SETTINGS = Settings(
    epochs=1,
    batch_size=BATCH,
    num_samples=1,
    lr=LR,
    kl_weight=KL_WEIGHT,
    kl_warmup=0.3,
    temperature=(1.0, 0.5),
)


@torch.library.custom_op("bench::linear", mutates_args=())
def same_library(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The product that fastsb's layers use, for compiled code too."""
    return linear(x, weight)


def _differentiate(ctx, grad):
    x, weight = ctx.saved_tensors
    grad_x = same_library(grad, weight.T) if ctx.needs_input_grad[0] else None
    return grad_x, same_library(grad.T, x.T)


same_library.register_fake(lambda x, weight: x.new_empty(len(x), len(weight)))
same_library.register_autograd(
    _differentiate, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


class Layer(nn.Module):
    """The layer in plain PyTorch. Its units are ordered competitor first, (U, K), so that each
    competitor is one slice, and a pair's softmax is a sigmoid."""

    def __init__(self, source, columns, product):
        super().__init__()
        self.size, self.product, gates = source.competitors, product, source.gate_logits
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

    def kl(self, std):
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

    def forward(self, x, temperature):
        std = self.log_std.exp()
        z = torch.sigmoid((self.logits + torch.rand_like(self.logits).logit(1e-7)) / temperature)
        weight = (torch.addcmul(self.mean, std, torch.randn_like(std)) * z).view(self.shape)
        if len(self.shape) == 2:
            h = self.product(x.flatten(1), weight) + self.bias.flatten()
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
    def __init__(self, model, product=F.linear):
        super().__init__()
        self.layers, columns = nn.ModuleList(), slice(None)
        for source in (layer for layer in model.layers if isinstance(layer, GatedLayer)):
            if self.layers and (pixels := source.weight.shape[1] // len(columns)) > 1:
                columns = (columns[:, None] * pixels + torch.arange(pixels)).flatten()
            self.layers.append(Layer(source, columns, product))
            columns = self.layers[-1].order

    def forward(self, x, y, temperature, kl_weight):
        total = 0
        for layer in self.layers:
            x, kl = layer(x, temperature)
            total = total + kl
        return F.cross_entropy(x, y) + kl_weight * total


def compiled(module):
    return pytorch.compiled(module, fullgraph=True)


def trainer(model, x, y, prepare=lambda module: module, product=F.linear):
    eager = Eager(model, product)
    loss_of, optimizer = prepare(eager), torch.optim.Adam(eager.parameters(), LR, fused=True)
    scalars = torch.tensor(0.5**0.5), torch.tensor(KL_WEIGHT / ROWS)

    def step(_):
        optimizer.zero_grad()
        loss = loss_of(x, y, *scalars)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def own_step(model, x, y):
    run = Run(copy.deepcopy(model), CategoricalLikelihood(), SETTINGS, rows=ROWS, seed=0)

    def step(_):
        run.annealing.set(0.5)
        loss = run.step(x, y, LR)
        return loss + KL_WEIGHT / ROWS * float(run.annealing.winner_kl())

    return step


@pytest.mark.parametrize(("name", "rounds"), [("LeNet-300-100", 41), ("LeNet-5", 15)])
def test_lwta_step(race, threads, name, rounds):
    model, (x, y) = trained.image_model(name).train(), (t[:BATCH] for t in trained.mnist())
    layouts = [x, x.to(memory_format=torch.channels_last)][: 1 + (name == "LeNet-5")]

    def best(prepare):
        forms = [
            trainer(model, images, y, prepare, product)
            for images in layouts
            for product in (F.linear, same_library)
        ]
        return pytorch.fastest(forms, None, calls=9)

    contenders = {"eager": best(lambda module: module), "compiled": best(compiled)}
    peak = {key: workloads.peak_bytes(step, 0) for key, step in contenders.items()}
    contenders["fastsb"] = own_step(model, x, y)
    peak["fastsb"] = workloads.peak_bytes(contenders["fastsb"], 0)

    # Each draws its own noise, so the losses agree in the mean, within four standard errors.
    losses = {k: torch.tensor([f(None) for _ in range(40)]).double() for k, f in contenders.items()}
    ours = losses.pop("fastsb")
    for theirs in losses.values():
        assert abs(ours.mean() - theirs.mean()) < 4 * ((ours.var() + theirs.var()) / 40).sqrt()
    race(f"SB-LWTA step, {name}", contenders, [range(5)] * rounds, peak_bytes=peak)
