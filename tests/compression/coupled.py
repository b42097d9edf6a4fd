"""Small networks, each with one way of coupling channels. They import nothing of fastsb's."""

import torch
import torch.nn.functional as F
from torch import nn


def conv(inputs, outputs, **options):
    layer = nn.Conv2d(inputs, outputs, 3, padding=1, **options)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU())


def pooled(width):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 3))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.branch = nn.Sequential(conv(width, 6), nn.Conv2d(6, width, 1), nn.BatchNorm2d(width))

    def forward(self, h):
        return F.relu(h + self.branch(h))


class Attributes(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.first, self.second, self.head = conv(2, 8), Block(8), Block(8), pooled(8)

    def forward(self, x):
        return self.head(self.second(self.first(self.stem(x))))


class Concatenation(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.norm = conv(2, 6), conv(6, 5), nn.BatchNorm2d(13)
        self.c, self.head = conv(13, 4), pooled(10)

    def forward(self, x):
        a = self.a(x)
        c = self.c(self.norm(torch.cat([x, a, self.b(a)], 1)))
        return self.head(torch.cat([c, a], 1))


class Excitation(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = conv(2, 8), pooled(8)
        self.squeeze = nn.Sequential(nn.Conv2d(8, 4, 1), nn.SiLU(), nn.Conv2d(4, 8, 1))

    def forward(self, x):
        h = self.stem(x)
        return self.head(h * self.squeeze(h.mean((2, 3), keepdim=True)).sigmoid())


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_heads, self.head_dim = 4, 3
        self.qkv, self.proj = nn.Linear(12, 36), nn.Linear(12, 12)

    def forward(self, h):
        parts = self.qkv(h).unflatten(-1, (3, self.num_heads, self.head_dim)).permute(2, 0, 3, 1, 4)
        return self.proj(F.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(12), Attention()
        self.mlp = nn.Sequential(nn.LayerNorm(12), nn.Linear(12, 40), nn.GELU(), nn.Linear(40, 12))

    def forward(self, h):
        h = h + self.attention(self.norm(h))
        return h + self.mlp(h)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head, self.num_layers = nn.Linear(12, 12), nn.Linear(12, 3), 3
        self.layers = nn.ModuleList(Layer() for _ in range(3))

    def forward(self, x):
        h = self.embed(x.reshape(-1, 6, 12))
        for k in range(self.num_layers):
            h = self.layers[k](h)
        return self.head(h.mean(1))


class StockTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(12, 2, 40, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 3), nn.Linear(12, 3)

    def forward(self, x):
        h = x.reshape(-1, 6, 12)
        padding = (torch.arange(6) >= 5).expand(len(h), 6)
        return self.head(self.encoder(h, src_key_padding_mask=padding)[:, 0])


def dense():
    hidden = nn.Linear(72, 40), nn.BatchNorm1d(40), nn.PReLU(40), nn.Linear(40, 9), nn.Sigmoid()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(9, 3))


# Each takes (rows, 2, 6, 6).
NETWORKS = {
    "dense": dense,
    "flatten": lambda: nn.Sequential(conv(2, 6), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(54, 3)),
    "residual": lambda: nn.Sequential(conv(2, 8), Block(8), Block(8), Block(8), pooled(8)),
    "attributes": Attributes,
    "concatenation": Concatenation,
    "grouped": lambda: nn.Sequential(conv(2, 8), conv(8, 12, groups=2), pooled(12)),
    "depthwise": lambda: nn.Sequential(conv(2, 8), conv(8, 8, groups=8), conv(8, 5), pooled(5)),
    "transposed": lambda: nn.Sequential(
        conv(2, 8), nn.ConvTranspose2d(8, 6, 2, groups=2), pooled(6)
    ),
    "excitation": Excitation,
    "transformer": Transformer,
    "stock transformer": StockTransformer,
}
