"""A run's random numbers. Each epoch has its own seed, so a checkpoint holds no generator state."""

from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import nn

from fastsb import _compat
from fastsb.nn import drawing_from, is_builtin

_RANDOM_LAYERS = _compat.DropoutBase, nn.RReLU, nn.FractionalMaxPool2d, nn.FractionalMaxPool3d


def _may_draw_from_torch(module: nn.Module) -> bool:
    known = is_builtin(module) and type(module).__module__.startswith(("torch.", "fastsb."))
    random = isinstance(module, _RANDOM_LAYERS) or hasattr(module, "dropout")
    return random or not known or bool(_compat.eager_attributes(module))


def restoring_torch(root: nn.Module, device: torch.device) -> AbstractContextManager[None]:
    """Puts torch's generator back after the block, if the model might have drawn from it."""
    enabled = any(map(_may_draw_from_torch, root.modules()))
    return torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=enabled)


class Generators:
    """The batches and fastsb's layers draw from the run's own. Torch's generator is seeded too,
    only if the model has other random layers, or code that might draw."""

    def __init__(self, root: nn.Module, device: torch.device, seed: int) -> None:
        self._device, self.for_batches = device, torch.Generator()
        self.for_layers = self.for_batches if device.type == "cpu" else torch.Generator(device)
        self._seeds_torch = any(map(_may_draw_from_torch, root.modules()))
        self.for_layers.manual_seed(seed)

    def seed(self, *entropy: int) -> None:
        own, other = np.random.SeedSequence(entropy).generate_state(2, np.uint64).tolist()
        self.for_batches.manual_seed(own)
        self.for_layers.manual_seed(own)
        if self._seeds_torch:
            torch.default_generator.manual_seed(other)
            if self._device.type == "cuda":
                torch.cuda.default_generators[self._device.index].manual_seed(other)

    def passed_to_layers(self) -> AbstractContextManager[None]:
        return drawing_from(self.for_layers, torch_is_seeded=self._seeds_torch)
