"""A 1-D convolutional net that infers its depth: python examples/signals.py [--epochs N]

It tells a steady tone from a rising and a falling chirp, in noise. The signals are made as they are
read, so they need not fit in memory.
"""

import argparse
import math
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import fastsb
from fastsb.training import CategoricalLikelihood, expected_calibration_error, fit, predict

LENGTH, WIDTH = 128, 16


class Chirps(Dataset):
    def __init__(self, numbers: range) -> None:
        self.numbers = numbers

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        generator = torch.Generator().manual_seed(self.numbers[index])
        (pitch, phase), kind = torch.rand(2, generator=generator), index % 3
        time = torch.linspace(-1, 1, LENGTH)
        cycles = (10 + 4 * pitch) * time + 3 * (kind - 1) * time**2 + phase
        noise = 0.5 * torch.randn(LENGTH, generator=generator)
        return (torch.sin(2 * math.pi * cycles) + noise)[None], kind


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Conv1d(1, WIDTH, 9, stride=2, padding=4),
        fastsb.nn.AdaptiveDepthConv1d(WIDTH, kernel_size=5, activation="gelu"),
        nn.AdaptiveAvgPool1d(4),
        nn.Flatten(),
        nn.Linear(4 * WIDTH, 3),
    )
    likelihood, epochs = CategoricalLikelihood(), parser.parse_args().epochs
    fit(net, likelihood, Chirps(range(1920)), epochs=epochs, batch_size=32, num_samples=2)
    print(fastsb.summary(net))

    x, y = next(iter(DataLoader(Chirps(range(10_000, 10_600)), batch_size=600)))
    predicted = predict(net, likelihood, x, num_samples=16)
    print(f"test accuracy {(predicted.probs.argmax(1) == y).float().mean():.3f}")
    print(f"ECE {expected_calibration_error(predicted, y):.3f}")

    with tempfile.TemporaryDirectory() as folder:
        fastsb.save(net, path := Path(folder, "signals.fastsb"))
        print("reloaded: the same", torch.equal(fastsb.load(path)(x), net(x)))


if __name__ == "__main__":
    main()
