"""Dense models of many shapes, for the tests of lowering and of the fused step."""

import random

import torch
import torch.nn.functional as F
from torch import nn

from fastsb.nn import AdaptiveDepth, AdaptiveDepthMLP

WIDTH = 8


class Body(nn.Module):
    """It computes `function(self, h)`, and holds the parts that such a function may use."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.left, self.right = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.gate, self.merge = nn.Linear(WIDTH, 1), nn.Linear(2 * WIDTH, WIDTH)
        self.gain, self.alpha = nn.Parameter(torch.randn(WIDTH)), nn.Parameter(torch.tensor(0.5))
        self.register_buffer("mean", torch.randn(WIDTH))
        self.register_buffer("spread", torch.rand(1, WIDTH) + 0.5)

    def forward(self, h):
        return self.function(self, h)


def overwrite_an_alias(self, h):
    first = self.left(h)
    alias = nn.Identity()(first)
    F.relu(first, inplace=True)
    return alias + first


def overwrite_some_units(self, h):
    h = self.left(h)
    before = h.clone()
    h[:, 2:5].tanh_()
    return h - before + h


def add_in_place(self, h):
    out = self.left(h)
    out += h
    out *= 0.5
    return out


def swap_halves(self, h):
    _, units = h.shape
    first, second = h.split(units // 2, dim=-1)
    return torch.cat([second.sigmoid() * first, first], dim=1)


def ignore_a_branch(self, h):
    self.right(h).tanh()
    return self.left(h)


FUNCTIONS = {
    "residual": lambda self, h: h + self.right(F.gelu(self.left(h))),
    "gated": lambda self, h: self.left(h) * torch.sigmoid(self.right(h)),
    "one gate": lambda self, h: (g := self.gate(h).sigmoid()) * h + (1 - g) * self.left(h),
    "joined": lambda self, h: self.merge(torch.cat((h, self.left(h).relu()), -1)),
    "glu": lambda self, h: F.glu(torch.cat([self.left(h), self.right(h)], dim=1)),
    "tied": lambda self, h: self.left(self.left(h).tanh()),
    "standardised": lambda self, h: (h - self.mean) / self.spread,
    "per unit": lambda self, h: self.gain.view(1, -1) * h - self.gain,
    "rezero": lambda self, h: h + self.alpha * self.left(h),
    "computed gain": lambda self, h: h * self.gain.exp() / 2 + self.alpha.tanh(),
    "scalars": lambda self, h: 1 - torch.sub(-h, 2, alpha=0.5) * 0.25,
    "powers": lambda self, h: h.tanh() ** 3 + h.tanh().square() - h.abs(),
    "clamped": lambda self, h: h.clamp(-0.5, 0.7) + h.relu().clamp(min=0) + h.clamp_max(0),
    "centred": lambda self, h: h - h.mean(-1, keepdim=True) + h.sum(1)[:, None] / 8,
    "columns": lambda self, h: torch.cat([h[:, ::2], h[..., [1, 1, 0]], h[:, 7].unsqueeze(1)], 1),
    "transposed": lambda self, h: h @ self.left.weight.T,
    "reshaped": lambda self, h: h.view(-1, 2, 4).tanh().reshape(h.size(0), -1).float(),
    "branches on shapes": lambda self, h: h if h.dim() > 2 or h.size(1) > 9 else self.left(h),
    "sum of branches": lambda self, h: sum(part(h) for part in (self.left, self.right)),
    "mean of branches": lambda self, h: torch.stack([self.left(h), h], dim=-1).mean(2),
    "matrix of inputs by outputs": lambda self, h: h @ self.left.weight + h,
    "tied transpose": lambda self, h: F.linear(self.left(h).tanh(), self.left.weight.t()),
    "layer norm by hand": lambda self, h: (h - h.mean(-1, True)) / (h.std(-1, keepdim=True) + 0.1),
    "rms norm by hand": lambda self, h: h * torch.rsqrt(h.pow(2).mean((-1,), keepdim=True) + 0.1),
    "variance": lambda self, h: h / (h.var(1, unbiased=False, keepdim=True) + 0.1) ** 0.5,
    "normalised": lambda self, h: F.normalize(h) + h.norm(dim=-1, keepdim=True) / 4,
    "a norm of zero": lambda self, h: h + F.relu(h - 50).norm(2, 1, True),
    "temperature": lambda self, h: h / self.alpha.exp() + 1 / (2 + h.sigmoid()),
    "logarithm": lambda self, h: torch.log(F.softplus(h) + 0.1),
    "experts": lambda self, h: self.left(h).softmax(-1)[:, :1] * h + self.gate(h) * self.mean,
    "masked softmax": lambda self, h: torch.softmax(h - 1e9 * (self.mean > 0), dim=1),
    "in place on a view": lambda self, h: self.left(h).float().view(-1, 2, 4).relu_().flatten(1),
    "learned mixture": lambda self, h: (w := self.gain.softmax(0))[0] * h + self.gain[1] * w[None],
    "accumulated": lambda self, h: torch.zeros_like(h).add_(self.left(h)) + torch.ones_like(h),
    "alias": overwrite_an_alias,
    "some units": overwrite_some_units,
    "in place": add_in_place,
    "halves": swap_halves,
    "dead branch": ignore_a_branch,
}
ACTIVATIONS = {
    **{
        kind.__name__: kind
        for kind in (
            *(nn.ReLU, nn.ReLU6, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Tanh, nn.Sigmoid, nn.PReLU),
            *(nn.LogSigmoid, nn.Softsign, nn.Hardswish, nn.Hardsigmoid, nn.Tanhshrink, nn.Identity),
        )
    },
    "LeakyReLU": lambda: nn.LeakyReLU(0.2),
    "ELU": lambda: nn.ELU(0.7),
    "CELU": lambda: nn.CELU(0.7),
    "GELU by tanh": lambda: nn.GELU("tanh"),
    "Softplus": lambda: nn.Softplus(2.0, 1.5),
    "Hardtanh": lambda: nn.Hardtanh(-0.3, 0.6),
    "Softshrink": lambda: nn.Softshrink(0.2),
    "Threshold": lambda: nn.Threshold(0.1, 0.1),
    "Threshold with a jump": lambda: nn.Threshold(0.1, -0.3),
    "Hardshrink": lambda: nn.Hardshrink(0.2),
    "Softmax": lambda: nn.Softmax(1),
    "Softmin": lambda: nn.Softmin(-1),
    "LogSoftmax": lambda: nn.LogSoftmax(1),
    "Unflatten": lambda: nn.Sequential(nn.Unflatten(1, (2, 4)), nn.Tanh(), nn.Flatten()),
    "PReLU by unit": lambda: nn.PReLU(WIDTH),
    "SiLU in place": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU(inplace=True)),
}
NORMS = {
    "BatchNorm1d": lambda: nn.BatchNorm1d(WIDTH, eps=1e-2),
    "cumulative batch norm": lambda: nn.BatchNorm1d(WIDTH, 1e-2, momentum=None, affine=False),
    "LayerNorm": lambda: nn.LayerNorm(WIDTH, eps=1e-2),
    "LayerNorm without shift": lambda: nn.LayerNorm(WIDTH, eps=1e-2, bias=False),
    "RMSNorm": lambda: nn.RMSNorm(WIDTH, eps=1e-2),
    "GroupNorm": lambda: nn.GroupNorm(2, WIDTH, eps=1e-2),
}
PLAIN_LAYERS = ACTIVATIONS | NORMS | {k: lambda f=f: Body(f) for k, f in FUNCTIONS.items()}


def block():
    return nn.Sequential(nn.Linear(WIDTH, 12), nn.GELU(), nn.Linear(12, WIDTH))


class ScaledStack(AdaptiveDepthMLP):
    def forward(self, h):
        return 0.5 * super().forward(h.tanh())


def read_the_shape(self, h):
    return self.left(h.view(h.size(0), -1)) / h.shape[-1] ** 0.5


RANDOM_LAYERS = {
    "subclass of a stack": lambda: ScaledStack(WIDTH, 2),
    "blocks that read their shape": lambda: AdaptiveDepth(lambda: Body(read_the_shape), WIDTH, 2),
    "Dropout": lambda: nn.Dropout(0.2),
    "stack": lambda: AdaptiveDepthMLP(WIDTH, 3),
    "transformer's stack": lambda: AdaptiveDepthMLP(
        WIDTH, 3, activation="gelu", layer_norm=True, norm=False
    ),
    "capped stack": lambda: AdaptiveDepthMLP(WIDTH, 3, max_keep_rate=0.5, mask_input=True),
    "stack without cutoff": lambda: AdaptiveDepthMLP(WIDTH, 2, cutoff=None, activation="relu"),
    "blocks": lambda: AdaptiveDepth(block, WIDTH, 4),
    "residual blocks": lambda: AdaptiveDepth(lambda: Body(add_in_place), WIDTH, 3),
    "normalised blocks": lambda: AdaptiveDepth(
        lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH, 1e-2), nn.Tanh()),
        WIDTH,
        3,
    ),
}
LAYERS = PLAIN_LAYERS | RANDOM_LAYERS


class Branching(nn.Module):
    """Each layer reads an earlier value, and perhaps adds its result to the latest one."""

    def __init__(self, seed, inputs, outputs):
        super().__init__()
        choices = random.Random(seed)
        kinds = [choices.choice([PLAIN_LAYERS, PLAIN_LAYERS, RANDOM_LAYERS]) for _ in range(5)]
        self.names = [choices.choice([*kind]) for kind in kinds]
        self.sources = [choices.choice([i, choices.randint(0, i)]) for i in range(len(kinds))]
        self.first, self.head = nn.Linear(inputs, WIDTH), nn.Linear(WIDTH, outputs)
        self.layers = nn.ModuleList(LAYERS[name]() for name in self.names)

    def forward(self, x):
        values = [self.first(x)]
        for layer, source in zip(self.layers, self.sources, strict=True):
            result = layer(values[source])
            values.append(result if source == len(values) - 1 else result + values[-1])
        return self.head(values[-1])
