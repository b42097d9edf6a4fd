"""A transformer that infers how many feed-forward blocks it needs: python examples/own_block.py

It reads each 8 x 8 digit as a sequence of eight lines.
"""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import fastsb
from fastsb.training import CategoricalLikelihood, fit, predict

WIDTH = 32


def feed_forward() -> nn.Module:
    """It has no residual of its own, and its output starts at zero."""
    expand, project = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH, bias=False)
    nn.init.zeros_(project.weight)
    return nn.Sequential(nn.LayerNorm(WIDTH), expand, nn.GELU(), project)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(8, WIDTH)
        self.positions = nn.Parameter(0.3 * torch.randn(8, WIDTH))
        self.attention = nn.MultiheadAttention(WIDTH, num_heads=4, batch_first=True)
        self.blocks = fastsb.nn.AdaptiveDepth(feed_forward, WIDTH, max_depth=8)
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, x: Tensor, num_samples: int | None = None) -> Tensor:
        """Passing `num_samples` on lets the samples share all that comes before the blocks."""
        h = self.embed(x) + self.positions
        h = h + self.attention(h, h, h, need_weights=False)[0]
        return self.head(self.blocks(h, num_samples).mean(-2))


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    x, y = torch.tensor(digits.images / 8 - 1), torch.tensor(digits.target)
    train, test = torch.randperm(len(x)).split([len(x) - 400, 400])

    net, likelihood = Transformer(), CategoricalLikelihood()
    fit(net, likelihood, x[train], y[train], epochs=20, batch_size=64, num_samples=2)
    probabilities = predict(net, likelihood, x[test], num_samples=16).probs
    print(fastsb.summary(net))
    print(f"test accuracy {(probabilities.argmax(1) == y[test]).float().mean():.3f}")


if __name__ == "__main__":
    main()
