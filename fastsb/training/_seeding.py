"""A run's random numbers: its own generators, and the global ones of torch, NumPy and Python."""

import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager

import numpy as np
import torch
from numpy.random import mtrand
from torch import nn

from fastsb import _compat
from fastsb._types import Json
from fastsb.nn import drawing_from, may_draw_from_torch, runs_user_code
from fastsb.training._epoch_seeds import seed_pairs

_SEEDS_AT_ONCE = 512


def draw_seed(generator: torch.Generator) -> int:
    return int(torch.randint(2**62, (), generator=generator, device="cpu"))


@contextmanager
def restoring_generators(root: nn.Module, device: torch.device) -> Iterator[None]:
    """Put back each global generator that the model might draw from within the block."""
    with ExitStack() as restore:
        if any(map(may_draw_from_torch, root.modules())):
            restore.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        if any(map(runs_user_code, root.modules())):
            restore.callback(np.random.set_state, np.random.get_state(legacy=False))
            restore.callback(random.setstate, random.getstate())
        yield


class PrivateRandomness:
    """A stream of random numbers that stands in for the global ones within a `with` block.

    Each block goes on where the last one ended, whatever was drawn in between. The stream covers
    the generators of torch's CPU, NumPy and Python, and any further `generators`.
    """

    def __init__(self, seed: int, generators: Iterable[torch.Generator] = ()) -> None:
        self._generators = [torch.default_generator, *generators]
        seeds = np.random.SeedSequence(seed).generate_state(len(self._generators)).tolist()
        self._torch_states = [
            torch.Generator(generator.device).manual_seed(generator_seed).get_state()
            for generator, generator_seed in zip(self._generators, seeds, strict=True)
        ]
        self._numpy_generator: np.random.BitGenerator = np.random.MT19937(seed)
        self._python_state = random.Random(seed).getstate()

    def _swap(self) -> None:
        """Exchange the kept states with the live ones."""
        live = [generator.get_state() for generator in self._generators]
        for generator, state in zip(self._generators, self._torch_states, strict=True):
            generator.set_state(state)
        self._torch_states = live
        # This runs twice for each batch, and copying NumPy's state would take far longer.
        numpy_generator, python_state = mtrand.get_bit_generator(), random.getstate()
        mtrand.set_bit_generator(self._numpy_generator)
        random.setstate(self._python_state)
        self._numpy_generator, self._python_state = numpy_generator, python_state

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()


class Generators:
    """The batches and fastsb's layers draw from generators that belong to the run.

    A global generator is seeded too, but only if the model has layers or code that might use it.
    """

    def __init__(self, root: nn.Module, device: torch.device, seed: int) -> None:
        self.for_batches = torch.Generator()
        self.for_layers = self.for_batches if device.type == "cpu" else torch.Generator(device)
        self.for_layers.manual_seed(seed)
        self._seeds_numpy_and_python = any(map(runs_user_code, root.modules()))
        self._global: dict[str, torch.Generator] = {}
        if any(map(may_draw_from_torch, root.modules())):
            self._global["torch.cpu"] = torch.default_generator
            if device.type == "cuda":
                self._global["torch.cuda"] = torch.cuda.default_generators[device.index]
        self._of_steps = {f"layers.{device.type}": self.for_layers, **self._global}
        self._seed_group: tuple[tuple[int, ...], int] | None = None

    def seed(self, *entropy: int, for_user_code: bool = True) -> None:
        """Seed the generators from some numbers, of which the last counts epochs or steps.

        NumPy's and Python's are slow to seed, and are left alone without `for_user_code`.
        """
        group, position = divmod(entropy[-1], _SEEDS_AT_ONCE)
        if self._seed_group != (key := (entropy[:-1], group)):
            numbers = range(group * _SEEDS_AT_ONCE, (group + 1) * _SEEDS_AT_ONCE)
            self._seed_group, self._seed_pairs = key, seed_pairs(entropy[:-1], numbers)
        run_seed, global_seed = self._seed_pairs[position]
        self.for_batches.manual_seed(run_seed)
        if self.for_layers is not self.for_batches:
            self.for_layers.manual_seed(run_seed)
        for generator in self._global.values():
            generator.manual_seed(global_seed)
        if for_user_code and self._seeds_numpy_and_python:
            np.random.seed(global_seed >> 32)  # torch uses the other 32 bits.
            random.seed(global_seed)

    def state_dict(self) -> dict[str, object]:
        """Return the state of every generator that a step draws from, as JSON can hold it."""
        states: dict[str, object] = {
            name: generator.get_state().numpy().tobytes().hex()
            for name, generator in self._of_steps.items()
        }
        if self._seeds_numpy_and_python:
            numpy_state = np.random.get_state(legacy=False)
            states["numpy"] = _compat.tree_map(lambda v: np.asarray(v).tolist(), numpy_state)
            states["python"] = random.getstate()
        return states

    def load_state_dict(self, states: Mapping[str, Json]) -> None:
        """Restore the generators.

        One that has no stored state, as after a change of device, keeps its seed.
        """
        for name, generator in self._of_steps.items():
            if name in states:
                generator.set_state(
                    torch.frombuffer(bytearray.fromhex(states[name]), dtype=torch.uint8)
                )
        if self._seeds_numpy_and_python and "numpy" in states:
            np.random.set_state(states["numpy"])
            version, words, next_gaussian = states["python"]
            random.setstate((version, tuple(words), next_gaussian))

    def passed_to_layers(self) -> AbstractContextManager[None]:
        return drawing_from(self.for_layers, torch_is_seeded=bool(self._global))
