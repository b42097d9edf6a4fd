"""Whole networks. Each maps (B, ...) to (B, outputs), or to (S, B, outputs) given `num_samples`."""

from fastsb import _pickles
from fastsb.models import baselines
from fastsb.models._compressed import CompressedModel
from fastsb.models._lwta import VGG, CifarNet, LeNet5, LeNet300, SequentialNetwork
from fastsb.models._network import MLP, ConvNet, ConvResidualNetwork, ResidualNetwork
from fastsb.models._zoo import DROPOUTS, METHODS, create

__all__ = [
    "METHODS",
    "MLP",
    "VGG",
    "CifarNet",
    "ConvNet",
    "ConvResidualNetwork",
    "LeNet5",
    "LeNet300",
    "ResidualNetwork",
    "baselines",
    "create",
]

_pickles.use_public_paths(__name__)
