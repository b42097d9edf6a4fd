"""A layer, a loss term and a scheduler in an ordinary classifier: python examples/own_model.py"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import fastsb


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(1, 16, 3, padding=1)
        self.body = fastsb.nn.AdaptiveDepthConv2d(channels=16, max_depth=10)  # the layer
        self.head = nn.Linear(16 * 4 * 4, 10)

    def forward(self, x: Tensor) -> Tensor:
        h = self.body(F.relu(self.stem(x)))
        return self.head(F.avg_pool2d(h, 2).flatten(1))


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    x, y = torch.tensor(digits.images / 16).float()[:, None], torch.tensor(digits.target)
    train, val, test = torch.randperm(len(x)).split([len(x) - 600, 200, 400])

    net = Classifier()
    optimizer = torch.optim.Adam(net.parameters(), lr=5e-3)
    loader = DataLoader(TensorDataset(x[train], y[train]), batch_size=64, shuffle=True)
    depth = fastsb.DepthScheduler(  # the scheduler
        net,
        lambda: F.cross_entropy(net(x[val]), y[val], reduction="none"),
        total_steps=20 * len(loader),
        dataset_size=len(train),
    )
    for _ in range(20):
        for images, labels in loader:
            loss = F.cross_entropy(net(images), labels)
            loss = loss + fastsb.kl_loss(net, dataset_size=len(train))  # the loss term
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            depth.step()

    probabilities = fastsb.sample(net, x[test], num_samples=16, seed=0).softmax(-1).mean(0)
    print(fastsb.summary(net))
    print(f"test accuracy {(probabilities.argmax(1) == y[test]).float().mean():.3f}")


if __name__ == "__main__":
    main()
