"""The headline's data, and its trained image models. Those are kept in build/trained."""

import functools
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from fastsb._files import write_atomically
from fastsb.datasets import load_mnist, load_uci
from fastsb.models import ConvNet, LeNet5, LeNet300
from fastsb.training import CategoricalLikelihood, fit

FOLDER = Path(__file__).parent.parent / "build" / "trained"
IMAGES = 48_000
# The default 3,000 steps, on smaller batches for the ConvNet so that it takes minutes.
RECIPES = {
    "ConvNet": (ConvNet, {"batch_size": 32}),
    "LeNet-300-100": (LeNet300, {}),
    "LeNet-5": (LeNet5, {}),
}


@functools.cache
def kin8nm() -> tuple[Tensor, Tensor]:
    x, y = (torch.as_tensor((v - v.mean(0)) / v.std(0)).float() for v in load_uci("kin8nm")[:2])
    return x, y[:, None]


@functools.cache
def mnist() -> tuple[Tensor, Tensor]:
    x, y = (torch.as_tensor(values[:IMAGES]) for values in load_mnist()[:2])
    std, mean = torch.std_mean(x.float())
    return (x - mean) / std, y.long()


def image_model(name: str) -> nn.Module:
    build, options = RECIPES[name]
    torch.manual_seed(0)
    model, path = build(), FOLDER / f"{name}.safetensors"
    if not path.exists():
        fit(model, CategoricalLikelihood(), *mnist(), seed=0, **options)
        FOLDER.mkdir(parents=True, exist_ok=True)
        write_atomically(path, save(model.state_dict()))
    model.load_state_dict(load_file(path))
    return model
