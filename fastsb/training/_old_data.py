"""Brings checkpoints of formats 1 and 2 up to date. See docs/how-it-works/formats.md."""

from collections.abc import Iterable, Iterator, Sized
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fastsb._container import Header, Tensors, fingerprint
from fastsb.nn import AdaptiveDepth, find_variational, row_tensors
from fastsb.training._optimizer import MASTER_SUFFIX
from fastsb.training._reader import Reader, set_epoch
from fastsb.training._run import Run
from fastsb.training._sources import Source, data_identity
from fastsb.training._validation import Validation

_SAMPLED_ROWS = 32
_LOADER_OPTIONS = "collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context"


def _steady_tensors(reader: Reader, loader: Iterable[object]) -> list[Tensor]:
    """Return the first batch's inputs and targets, each if torch's seed alone fixes it."""
    readings = []
    for _ in range(2):
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            readings.append(map(row_tensors, reader.pair(next(iter(loader)))))
    parts = zip(*readings, strict=True)
    return [t for one, other in parts if fingerprint(*one) == fingerprint(*other) for t in one]


def _sampled_rows(reader: Reader) -> Iterable[object]:
    """Return the loader whose first batch format 2 knew the training data by."""
    loader, dataset = reader.data, reader.dataset
    if not isinstance(loader, DataLoader) or reader.declared_size() is None:
        return loader
    own = getattr(getattr(loader.batch_sampler, "sampler", None), "generator", None)
    generator = own if isinstance(own, torch.Generator) else torch.Generator()
    state = generator.get_state()
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        generator.manual_seed(0)
        keys = [key for batch in loader.batch_sampler or () for key in batch]
    generator.set_state(state)
    if not isinstance(dataset, Sized) or not isinstance(keys[0], int | np.integer | Tensor):
        return loader
    rows = sorted({int(key) % len(dataset) for key in keys})
    rows = rows[:: max(len(rows) // _SAMPLED_ROWS, 1)][:_SAMPLED_ROWS]
    options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
    return DataLoader(loader.dataset, batch_sampler=[rows], **options)


def _data_identity_of_format_2(source: Source, validation: Validation | None, rows: int) -> str:
    tensors = source.identity()
    for reader in filter(None, (source.reader, validation.reader if validation else None)):
        samplers = (getattr(reader.data, name, None) for name in ("sampler", "batch_sampler"))
        set_epoch(0, reader.data, reader.dataset, *samplers)
    if source.reader:
        tensors += _steady_tensors(source.reader, _sampled_rows(source.reader))
    if validation and validation.reader:
        tensors += _steady_tensors(validation.reader, validation.reader.data)
    elif validation:
        tensors += validation.identity
    return data_identity(tensors, source, rows)


@contextmanager
def old_stacks(header: Header, model: nn.Module) -> Iterator[None]:
    """Make the model's stacks compute as release 0.1.0 did, if that wrote the checkpoint.

    If the block raises an error, the stacks are put back as they were.
    """
    is_old = not any(name.endswith(".min_keep_rate") for name in header["attributes"])
    stacks = find_variational(model, AdaptiveDepth) if is_old else []
    with ExitStack() as undo:
        for stack in stacks:
            undo.callback(setattr, stack, "min_keep_rate", stack.min_keep_rate)
            stack._match_first_version()
        yield
        undo.pop_all()


def upgrade_checkpoint(
    header: Header,
    tensors: Tensors,
    *,
    run: Run,
    source: Source,
    validation: Validation | None,
    data: str,
    probe: str,
) -> None:
    """Complete an old checkpoint in place. `data` and `probe` are this run's own fingerprints."""
    # In several processes only the first is here, and it cannot repeat what all of them read.
    if (source.reader or (validation and validation.reader)) and (
        run.replicas.size > 1
        or header["run"].get("data") == _data_identity_of_format_2(source, validation, run.rows)
    ):
        header["run"]["data"] = data
    # A loader's outputs were recorded on rows that are no longer read together.
    header["probe"] = "" if source.reader else probe
    for name in run.tensors():
        parameter = name.removeprefix("optimizer.").removesuffix(MASTER_SUFFIX)
        if name.startswith("optimizer.") and name.endswith(MASTER_SUFFIX) and parameter in tensors:
            tensors[name] = tensors[parameter].float()
