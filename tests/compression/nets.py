"""Small models with made-up posteriors, and a small trained one."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

import fastsb
from fastsb.models import MLP, VGG, ConvNet
from fastsb.nn import AdaptiveDepth, AnnealedModule, LWTAConv2d, LWTALinear, find_variational
from fastsb.training import CategoricalLikelihood, fit


class Handwritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.hidden = LWTAConv2d(2, 8, 3), LWTALinear(72, 12, 3)
        self.out = nn.Linear(12, 3)

    def forward(self, x, verbose=False):
        x = F.max_pool2d(self.conv(x), 2)
        x = F.dropout(self.hidden(x.view(x.size(0), -1)), 0.2, self.training)
        return F.log_softmax(self.out(x.tanh()), dim=1)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = LWTALinear(6, 6)

    def forward(self, x):
        return x + self.layer(x)


def _dense():
    middle = nn.BatchNorm1d(24), nn.Dropout(), LWTALinear(24, 9, 1, relu=True, bias=False)
    return nn.Sequential(LWTALinear(10, 24, 3), *middle, LWTALinear(9, 3, 1))


def _conv():
    return nn.Sequential(
        *(LWTAConv2d(2, 12, 3, padding=1), nn.MaxPool2d(2), nn.LocalResponseNorm(4, alpha=2.0)),
        *(LWTAConv2d(12, 8, 3, pooled=True, padding="same"), nn.BatchNorm2d(8), nn.Sigmoid()),
        *(LWTAConv2d(8, 8, 1), nn.BatchNorm2d(8), LWTAConv2d(8, 6, 3, 1, relu=True, padding=1)),
        *(nn.Flatten(), LWTALinear(96, 3, 1)),
    )


def _blocks():
    stack = AdaptiveDepth(lambda: nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 6)), 6, 5)
    return nn.Sequential(nn.Linear(4, 6), stack, nn.Linear(6, 3))


KINDS = {
    "dense": (_dense, (10,)),
    "conv": (_conv, (2, 8, 8)),
    "vgg": (lambda: VGG(out_features=3, width=4), (3, 32, 32)),
    "handwritten": (Handwritten, (2, 8, 8)),
    "mlp": (lambda: MLP(4, 3, width=12, max_depth=8), (4,)),
    "masked-mlp": (lambda: MLP(4, 3, width=12, max_depth=8, mask_input=True), (4,)),
    "bare-mlp": (lambda: MLP(4, 3, width=12, max_depth=4, norm=False, bias=False), (4,)),
    "convnet": (lambda: ConvNet(1, 3, width=6, max_depth=5), (1, 6, 6)),
    "blocks": (_blocks, (4,)),
}


@torch.no_grad()
def make(kind):
    """A model in eval() with statistics, biases and many closed gates, and a batch for it."""
    build, shape = KINDS[kind]
    model, x = build(), torch.randn(16, *shape)
    for name, param in model.named_parameters():
        if name.endswith(("bias", "shift", "gain")):
            param.normal_(0.2, 0.5)
    for layer in find_variational(model, AnnealedModule):
        logits = layer.gate_logits.normal_(2, 1)
        logits[torch.rand_like(logits) < 0.2] = -20
        logits[1::3] = -20
        logits[..., 2::5] = -20
    for _ in range(3):
        model(x)
    return model.eval(), x


def rows(count, seed):
    """Only the first three of twenty features say anything about the class."""
    x = torch.randn(count, 20, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :3].argmax(1)


@functools.cache
def trained():
    torch.manual_seed(0)
    model = nn.Sequential(LWTALinear(20, 64), LWTALinear(64, 32), LWTALinear(32, 3, 1))
    options = {"epochs": 25, "lr": 1e-2, "kl_weight": 0.1, "kl_warmup": 0.3, "seed": 0}
    fit(model, CategoricalLikelihood(), *rows(1500, 0), **options)
    return model


def compressed(model, x, **options):
    """With the model's own predictions as the labels."""
    return fastsb.compress(model, (x, model(x).argmax(1)), **options)
