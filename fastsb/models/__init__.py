"""Whole networks. Each maps (B, ...) to (B, outputs), or to (S, B, outputs) given `num_samples`."""

from fastsb.models._convnet import ConvNet
from fastsb.models._lwta import VGG, CifarNet, LeNet5, LeNet300
from fastsb.models._mlp import MLP
from fastsb.models._zoo import METHODS, create

__all__ = ["METHODS", "MLP", "VGG", "CifarNet", "ConvNet", "LeNet5", "LeNet300", "create"]
