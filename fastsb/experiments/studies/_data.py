"""The studies' images and tables, each with a stand-in that needs no download."""

import numpy as np
import torch
from sklearn.datasets import load_diabetes, load_digits
from torch import Tensor

from fastsb import datasets
from fastsb.datasets import Split, load_uci
from fastsb.experiments.studies.fitting import TrainingSet

# These are scikit-learn's digits, enlarged to the shapes of MNIST and of CIFAR-10, and turned
# upside down.
DIGITS, COLOUR_DIGITS, TURNED_DIGITS = "digits", "colour_digits", "turned_digits"
_TRAINING_DIGITS, _TEST_DIGITS = 22, 10
# Efron, Hastie, Johnstone and Tibshirani's diabetes data come with scikit-learn, and need no
# download.
OFFLINE = "diabetes"


def _digits(name: str) -> Split:

    x, y = (part[: _TRAINING_DIGITS + _TEST_DIGITS] for part in load_digits(return_X_y=True))
    x = (x * (255 / 16)).astype(np.uint8).reshape(-1, 1, 8, 8).repeat(4, 2).repeat(4, 3)
    x = x.repeat(3, 1) if name == COLOUR_DIGITS else x[..., 2:-2, 2:-2]
    x = np.ascontiguousarray(x[:, :, ::-1] if name == TURNED_DIGITS else x)
    cut = _TRAINING_DIGITS
    return Split(x[:cut], y[:cut], x[cut:], y[cut:])


def load_images(name: str) -> Split:
    """Return a split whose images are uint8 (N, C, H, W)."""
    if name in (DIGITS, COLOUR_DIGITS, TURNED_DIGITS):
        return _digits(name)
    return getattr(datasets, f"load_{name}")()


class ImageSet(TrainingSet):
    """Training images with pixels from 0 to 255.

    Each channel is standardised, or else scaled to [0, 1].
    """

    def __init__(self, x: np.ndarray, y: np.ndarray, device: str, standardise: bool) -> None:
        self.device, self.classes, self.centre, self.scale = device, int(y.max()) + 1, 0.0, 1.0
        self._moments = torch.tensor(255.0), torch.tensor(0.0)
        if standardise:
            self._moments = torch.std_mean(torch.tensor(x).float(), (0, 2, 3), keepdim=True)
        self.x, self.y = self.inputs(x), self.targets(y)

    def inputs(self, x: np.ndarray) -> Tensor:
        scale, centre = self._moments
        return torch.tensor(x).float().sub_(centre).div_(scale).to(self.device)


def load_table(name: str, split: int) -> Split:
    if name != OFFLINE:
        return load_uci(name, split)
    x, y = load_diabetes(return_X_y=True)
    train, test = np.split(np.random.default_rng(split).permutation(len(x)), [len(x) * 9 // 10])
    return Split(x[train], y[train], x[test], y[test])
