"""Loaders as users write them, and a model that notes which rows it is given.

A row's first feature is its number over 100. No augmentation or padding here changes that.
"""

import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

import fastsb
from fastsb.training import CategoricalLikelihood, fit

ROWS = 100
X = torch.randn(ROWS, 3, generator=torch.Generator().manual_seed(0))
X[:, 0] = torch.randperm(ROWS, generator=torch.Generator().manual_seed(1)) / ROWS
Y = (X[:, 1] > 0).long()


def numbers(x):
    return (x[:, 0] * ROWS).round().long().tolist()


class Rows(Dataset):
    """`noise` draws an augmentation. The keys are row numbers plus `offset`, or text."""

    def __init__(self, y=Y, noise=None, offset=0):
        self.y, self.noise, self.offset = y, noise, offset

    def __len__(self):
        return ROWS

    def __getitem__(self, key):
        row = int(key) - self.offset
        assert 0 <= row < ROWS
        shift = torch.tensor([0, 0, 0.01 * float(self.noise()) if self.noise else 0])
        return X[row] + shift, self.y[row]


class Stream(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return self.make()


class PrivateShuffle:
    """No seed reaches this sampler's generator."""

    def __init__(self):
        self._random = random.Random(0)

    def __len__(self):
        return ROWS

    def __iter__(self):
        return iter(self._random.sample(range(ROWS), ROWS))


class CountingEpochs(PrivateShuffle):
    """This sampler moves on to its next order only once a pass has ended."""

    passes = 0

    def __iter__(self):
        yield from random.Random(self.passes).sample(range(ROWS), ROWS)
        self.passes += 1


def shuffle_buffer(rows):
    waiting = []
    for row in range(ROWS):
        waiting.append(rows[row])
        if len(waiting) == 30:
            yield waiting.pop(random.randrange(30))
    yield from waiting


def padded(rows):
    """Pad with ones, to a width that depends on the batch."""
    x, y = torch.utils.data.default_collate(rows)
    return nn.functional.pad(x, (0, max(numbers(x)) % 4), value=1.0), y


def torch_noise():
    return torch.randn(())


# A seed fixes every pass of these. Each function takes the labels.
SEEDED = {
    "dataset": lambda y: Rows(y, np.random.randn),
    "in order": lambda y: DataLoader(Rows(y), 10),
    "shuffled": lambda y: DataLoader(Rows(y), 10, shuffle=True),
    "own generator": lambda y: DataLoader(Rows(y), 10, True, generator=torch.Generator()),
    "other keys": lambda y: DataLoader(
        Rows(y, offset=500), 10, sampler=SubsetRandomSampler(range(500, 600))
    ),
    "text keys": lambda y: DataLoader(Rows(y), 10, sampler=[*map(str, range(ROWS))]),
    "drop last": lambda y: DataLoader(Rows(y), 11, shuffle=True, drop_last=True),
    "with replacement": lambda y: DataLoader(
        Rows(y), 10, sampler=WeightedRandomSampler(1 + 3 * Y, ROWS)
    ),
    "torch noise": lambda y: DataLoader(Rows(y, torch_noise), 10, shuffle=True),
    "numpy noise": lambda y: DataLoader(Rows(y, np.random.randn), 10, shuffle=True),
    "python noise": lambda y: DataLoader(Rows(y, random.random), 10, shuffle=True),
    "padded": lambda y: DataLoader(Rows(y), 10, shuffle=True, collate_fn=padded),
    "list of batches": lambda y: [*DataLoader(Rows(y), 10)],
    "shuffle buffer": lambda y: Stream(lambda: shuffle_buffer(Rows(y))),
    "noisy shuffle buffer": lambda y: Stream(lambda: shuffle_buffer(Rows(y, torch_noise))),
}
UNSEEDED = {
    "private order": lambda y: DataLoader(Rows(y), 10, sampler=PrivateShuffle()),
    "private noise": lambda y: DataLoader(Rows(y, np.random.default_rng().normal), 10, True),
    "private order, noisy": lambda y: DataLoader(
        Rows(y, torch_noise), 10, sampler=PrivateShuffle()
    ),
    "out of order": lambda y: DataLoader(Rows(y, torch_noise), 10, True, in_order=False),
    "counted epochs, noisy": lambda y: DataLoader(
        Rows(y, torch_noise), 10, sampler=CountingEpochs()
    ),
}
LOADERS = SEEDED | UNSEEDED


class Noting(nn.Module):
    """It notes the inputs of each step, and raises KeyboardInterrupt at step `stop_at`."""

    def __init__(self, stop_at=None):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.dropout = fastsb.models.MLP(3, 2, width=8, max_depth=2), nn.Dropout(0.1)
        self._steps, self._scored, self._stop_at = [], [], stop_at

    def forward(self, x, num_samples=None):
        if self.training:
            self._steps.append(x)
            if len(self._steps) == self._stop_at:
                raise KeyboardInterrupt
        elif self._steps:
            self._scored += numbers(x)
        scale = 1 + 0.01 * self.training * (random.random() + np.random.rand())
        return self.net(self.dropout(x[:, :3]) * scale, num_samples)

    def rows_of(self, steps):
        return [row for x in self._steps[steps] for row in numbers(x)]


def train(data, model=None, **options):
    """Take six epochs, of which 80% hold rows out."""
    model, options = model or Noting(), {"epochs": 6, "num_samples": 1, "seed": 0} | options
    options |= {} if isinstance(data, DataLoader) else {"batch_size": 10}
    return model, fit(model, CategoricalLikelihood(), data, **options)
