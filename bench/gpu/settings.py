"""The sizes of the workloads, and the state of torch in which a task runs them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

import fastsb


@dataclass(frozen=True)
class Settings:
    """The defaults are those of a real run, and follow the CPU's table of whole jobs.

    Attributes:
        depth: The layers that a trained `ConvNet` uses, and at which the rivals are cut off.
        steps: The training steps in one timed run of a job that is a step.
        timing_seconds: A contender's runs are repeated until they have taken this long.
        fit_tolerance: How many times the data's noise the error of a fit may be.
    """

    device: str = "cuda"
    width: int = 100
    channels: int = 64
    max_depth: int = 16
    depth: int = 3
    batch: int = 128
    samples: int = 5
    image_size: int = 28
    fit_batches: int = 57
    fit_epochs: int = 53
    fine_tuning_epochs: int = 5
    structures: int = 32
    estimator_rows: int = 1000
    estimator_steps: int = 150
    steps: int = 20
    timing_seconds: float = 1.0
    fit_tolerance: float = 1.5

    @property
    def is_rehearsal(self) -> bool:
        return self.device == "cpu"


# A few steps learn nothing, so the error of these fits is only held to be bounded.
REHEARSAL = Settings(
    device="cpu",
    width=8,
    channels=4,
    max_depth=3,
    depth=2,
    batch=16,
    samples=2,
    image_size=4,
    fit_batches=1,
    fit_epochs=1,
    fine_tuning_epochs=2,
    structures=2,
    estimator_rows=40,
    estimator_steps=1,
    steps=1,
    timing_seconds=0.0,
    fit_tolerance=30.0,
)


@contextmanager
def on_kernels(settings: Settings) -> Iterator[None]:
    """Run fastsb on its Triton kernels, and raise where it would fall back to the reference."""
    torch.manual_seed(0)
    backend = "triton" if settings.is_rehearsal else "auto"
    with warnings.catch_warnings(), fastsb.backend(backend):
        # The C++ kernels need not be built: only an estimator's predictions would use them.
        warnings.filterwarnings("error", r"fastsb is running its slow [^:]*: (?!the C\+\+)")
        yield


def synchronise(settings: Settings) -> None:
    if not settings.is_rehearsal:
        torch.cuda.synchronize()
