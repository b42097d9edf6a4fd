"""Batch norm on batches whose statistics do not stand for those of the data.

A batch of very few rows, or of neighbours in sorted data, is normalised quite unlike the rows of a
prediction, and it spoils the running statistics too. Such a batch takes the running statistics in
place of its own, and leaves them as they are.
"""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from fastsb.functional import at_least_float32
from fastsb.nn import BatchNormalised, Inputs, copy_inputs, inference, run_samples
from fastsb.training._sources import Source

_TORCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
FEWEST_ROWS = 4  # The statistics of fewer rows are mostly noise.
_FEWEST_IMAGES = 2  # A norm of images also averages over the pixels.
_ENOUGH_ROWS = 32  # A batch of this many rows is never too small, however large the others are.
_ESTIMATION_BATCHES, _ESTIMATION_ROUNDS = 16, 3


def batch_norms(model: nn.Module) -> list[nn.Module]:
    """Return the modules that keep running statistics."""
    kinds = (*_TORCH_NORMS, BatchNormalised)
    return [m for m in model.modules() if isinstance(m, kinds) and m.running_mean is not None]


def small_batch_limit(typical_rows: float) -> float:
    """Return the number of rows below which a batch counts as small, as the last of an epoch may
    be.
    """
    return min(typical_rows / 2, _ENOUGH_ROWS)


def norms_without_usable_batches(model: nn.Module, source: Source) -> list[nn.Module]:
    """Return the norms that must take their running statistics in every step."""
    if source.typical_rows >= source.rows:
        return []

    def fewest_rows(norm: nn.Module) -> int:
        if isinstance(norm, nn.SyncBatchNorm):
            return 1  # This norm pools the batches of all the processes.
        return _FEWEST_IMAGES if isinstance(norm, nn.BatchNorm2d | nn.BatchNorm3d) else FEWEST_ROWS

    rows = round(source.typical_rows)
    return [m for m in batch_norms(model) if not source.is_mixed or rows < fewest_rows(m)]


@contextmanager
def running_statistics(norms: Iterable[nn.Module]) -> Iterator[None]:
    """Within the block the norms use their running statistics, and all else trains as before."""
    with ExitStack() as restore:
        for norm in norms:
            is_ours = isinstance(norm, BatchNormalised)
            name, value = ("_statistics_are_fixed", True) if is_ours else ("training", False)
            restore.callback(setattr, norm, name, getattr(norm, name))
            setattr(norm, name, value)
        yield


def _track_pooled_moments(norm: nn.BatchNorm1d, inputs: tuple[Tensor, ...]) -> None:
    """Update a norm's running statistics with a batch.

    Unlike torch's own estimate, this variance includes the spread between the batches.
    """
    mean, variance, count = norm.running_mean, norm.running_var, norm.num_batches_tracked
    if mean is None or variance is None or count is None:
        return
    values = at_least_float32(inputs[0]).transpose(0, 1).flatten(1)
    rate = 1 / min(int(count.add_(1)), _ESTIMATION_BATCHES)
    shift = values.mean(1) - mean
    variance.copy_((1 - rate) * (variance + rate * shift**2) + rate * values.var(1, correction=0))
    mean.add_(rate * shift)


def start_running_statistics(norms: list[nn.Module], model: nn.Module, source: Source) -> None:
    """Give running statistics to those of the norms that have seen no batch yet.

    fastsb's layers are initialised to train without normalisation. One of torch's may stand in
    front of raw features, so it gets the moments of its inputs over the data.
    """
    for norm in norms:
        if isinstance(norm, BatchNormalised):
            norm._accept_initial_statistics()
    new = [m for m in norms if isinstance(m, _TORCH_NORMS) and not m.num_batches_tracked]
    if not new:
        return
    # Every stride-th batch is kept, and the stride doubles whenever there are too many.
    sample: list[Inputs] = []
    stride = 1
    for position, (x, _) in enumerate(source.surveyed_batches()):
        sample += [copy_inputs(x)] if position % stride == 0 else []
        if len(sample) == 2 * _ESTIMATION_BATCHES:
            sample, stride = sample[::2], 2 * stride
    generator = np.random.default_rng(0)
    rounds = (generator.permutation(len(sample)) for _ in range(_ESTIMATION_ROUNDS))
    with ExitStack() as hooks, inference(model, torch.Generator().manual_seed(0)):
        for norm in new:
            hooks.enter_context(norm.register_forward_pre_hook(_track_pooled_moments))
        for index in itertools.chain(*rounds):
            run_samples(model, sample[index], 1)
