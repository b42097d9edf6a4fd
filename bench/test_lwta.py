"""A whole SB-LWTA training step on LeNet-300-100: sample, loss, four KL terms, backward, Adam."""

import math

import torch
import torch.nn.functional as F
from torch import nn

import fastsb
from fastsb.training import CategoricalLikelihood
from fastsb.training._run import Run
from fastsb.training._settings import Settings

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


class Layer(nn.Module):
    """The layer in plain PyTorch. Its units are ordered competitor first, (U, K), as torch's
    softmax is several times slower along a short last axis."""

    def __init__(self, source, columns):
        super().__init__()
        self.size = source.competitors
        self.order = torch.arange(source.out_features).view(-1, self.size).T.flatten()
        shape = self.size, -1, source.in_features
        values = {
            "mean": source.weight[self.order][:, columns].view(shape),
            "log_std": source.log_std[self.order][:, columns].view(shape),
            "bias": source.bias[self.order],
            "logits": source.gate_logits[:, columns],
            "log_a": source.log_a,
            "log_b": source.log_b,
        }
        for name, value in values.items():
            self.register_parameter(name, nn.Parameter(value.detach().clone()))

    def forward(self, x, temperature):
        std = self.log_std.exp()
        z = torch.sigmoid((self.logits + torch.rand_like(self.logits).logit(1e-7)) / temperature)
        weight = torch.addcmul(self.mean, std, torch.randn_like(std)) * z
        h = F.linear(x, weight.flatten(0, 1), self.bias)

        a, b = self.log_a.exp(), self.log_b.exp()
        v = torch.rand_like(a).clamp(1e-7, 1 - 1e-7)
        on = (torch.log1p(-(v ** (1 / b))) / a).cumsum(0)
        off = torch.log(-torch.expm1(on))
        sticks = (1 / a - 1) * (EULER + (b + 1).digamma()) + self.log_a + self.log_b + 1 / b - 1
        weights = (0.5 * (self.mean.square() + std.square() - 1) - self.log_std).sum(0)
        # p ln p + (1 - p) ln(1 - p) = p logit - softplus(logit)
        gated = self.logits.sigmoid() * (self.logits - (on - off)[:, None] + weights)
        kl = (gated - F.softplus(self.logits)).sum() - x.shape[1] * off.sum() + sticks.sum()
        if self.size == 1:
            return h, kl
        h = h.view(len(h), self.size, -1)
        noise = torch.rand_like(h).clamp_(min=1e-7).log_().neg_().log_()
        log_q = h.log_softmax(1)
        winners = (log_q.exp() * log_q).sum() / len(h) + h.shape[2] * math.log(self.size)
        return (((h - noise) / temperature).softmax(1) * h).flatten(1), kl + winners


class Eager(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.layers, columns = nn.ModuleList(), slice(None)
        for source in model.layers[1:]:
            self.layers.append(Layer(source, columns))
            columns = self.layers[-1].order

    def forward(self, x, y, temperature, kl_weight):
        total = 0
        for layer in self.layers:
            x, kl = layer(x, temperature)
            total = total + kl
        return F.cross_entropy(x, y) + kl_weight * total


def compiled(module):
    """With torch's own samplers: on a CPU, the ones that the compiler writes are far slower."""
    return torch.compile(module, fullgraph=True, dynamic=False, options={"fallback_random": True})


def trainer(model, x, y, prepare=lambda module: module):
    eager = Eager(model)
    loss_of, optimizer = prepare(eager), torch.optim.Adam(eager.parameters(), LR, fused=True)
    scalars = torch.tensor(0.5**0.5), torch.tensor(KL_WEIGHT / ROWS)

    def step(_):
        optimizer.zero_grad()
        loss = loss_of(x, y, *scalars)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def test_lwta_step(race, threads):
    model, x, y = fastsb.models.LeNet300(), torch.rand(BATCH, 784), torch.randint(10, (BATCH,))
    for layer in model.layers[1:]:  # as halfway through training
        layer.gate_logits.data.normal_(0, 2)
        layer.log_std.data.normal_(-3, 0.5)
    contenders = {
        "eager": trainer(model, x, y),
        "compiled": trainer(model, x, y, compiled),
    }
    run = Run(model, CategoricalLikelihood(), SETTINGS, rows=ROWS, seed=0)

    def step(_):
        run.annealing.set(0.5)
        loss = run.step(x, y, LR)
        run.annealing.observe()
        return loss

    contenders["fastsb"] = step

    # Each draws its own noise, so the losses agree in the mean, within four standard errors.
    losses = {k: torch.tensor([f(None) for _ in range(40)]).double() for k, f in contenders.items()}
    ours = losses.pop("fastsb") + KL_WEIGHT / ROWS * run.annealing.take_winner_kl()[0]
    for theirs in losses.values():
        assert abs(ours.mean() - theirs.mean()) < 4 * ((ours.var() + theirs.var()) / 40).sqrt()
    race("SB-LWTA step", contenders, [range(5)] * 41)
