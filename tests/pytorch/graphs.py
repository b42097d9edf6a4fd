"""Models that branch, take several inputs or return several outputs."""

import torch
from torch import nn

from fastsb.nn import AdaptiveDepth, AdaptiveDepthMLP, LWTALinear


class Branching(nn.Module):
    def __init__(self, width=8, **options):
        super().__init__()
        self.stem, self.skip = nn.Linear(3, width), LWTALinear(3, width)
        self.stack, self.head = AdaptiveDepthMLP(width, 12, **options), nn.Linear(width, 2)

    def forward(self, x):
        return self.head(self.stack(self.stem(x)) + self.skip(x))


class Encoder(nn.Module):
    """Tokens and their mask in; a mapping out, whose first entry is not the logits."""

    def __init__(self, layers=2):
        super().__init__()
        self.embed, self.head = nn.Embedding(10, 8), nn.Linear(8, 2)
        blocks = [
            nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True) for _ in range(layers)
        ]
        self.stack = AdaptiveDepth(blocks, 8)

    def forward(self, ids, mask, num_samples=None):
        h = self.stack(self.embed(ids), num_samples, src_key_padding_mask=~mask)
        pooled = (h * mask[..., None]).sum(-2) / mask.sum(-1, keepdim=True)
        return {"pooled": pooled, "logits": self.head(pooled), "penalty": h.square().mean()}


def tokens(rows, length=6):
    """The class is whether the first token is large. Padding holds other tokens."""
    ids = torch.randint(10, (rows, length))
    mask = torch.arange(length) < torch.randint(1, 3, (rows, 1))
    ids[:, 1] = ids[:, 0]
    return {"ids": ids, "mask": mask}, (ids[:, 0] > 4).long()
