"""Brings checkpoints of formats 1 to 3 up to date. See docs/how-it-works/formats.md."""

import re
from collections.abc import Iterable, Iterator, Sized
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fastsb._container import Header, Tensors, fingerprint
from fastsb.nn import AdaptiveDepth, find_variational, members_of, row_tensors, searchable_sticks
from fastsb.training._optimizer import MASTER_SUFFIX
from fastsb.training._reader import Reader, set_epoch
from fastsb.training._regression import GaussianLikelihood
from fastsb.training._run import Run, is_temperature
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
    sampler_generator = getattr(getattr(loader.batch_sampler, "sampler", None), "generator", None)
    generator = (
        sampler_generator if isinstance(sampler_generator, torch.Generator) else torch.Generator()
    )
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


def predates_held_out_rows(header: Header, model: nn.Module) -> bool:
    """Return whether an old checkpoint's run held out no rows.

    Up to format 3, no rows were held out from a model without learning sticks.
    """
    return header["version"] < 4 and not searchable_sticks(model)


def _upgrade_search(header: Header, tensors: Tensors, run: Run, source: Source) -> None:
    """Migrate the state of an old checkpoint's search.

    Up to format 3, the held-out rows joined as the search ended, and the sticks then learned.
    """
    if not (run.course and (old := header["depth_search"])):
        return
    for name in [name for name in tensors if re.match(r"optimizer\..*sticks\.log_[ab]\.", name)]:
        del tensors[name]
    old_search, course = old["found"], run.course.state_dict()
    fallback = {
        "step": old_search["early_step"],
        "lr_scale": old_search["lr_scale"] if old_search["lr_scale"] < 1 else None,
    }
    course |= {"steps": old["steps"], "fallback": fallback | {"errors": old_search["early_losses"]}}
    is_searching = any(isinstance(stack, dict) for stack in old["stacks"])
    course["search"] = old if is_searching or old["steps"] else None
    if not is_searching:
        course["held_out_steps"] = old["steps"]
        if old_search["error"] is not None and isinstance(run.likelihood, GaussianLikelihood):
            log_scale = 0.5 * np.log(np.maximum(old_search["error"], 1e-24))
            course["spread"] = {"held_out": log_scale.tolist()}
    header["course"] = course


def _upgrade_members(header: Header, tensors: Tensors, run: Run) -> None:
    """Migrate an old checkpoint of an ensemble.

    Up to format 3, the members of an ensemble shared one likelihood, and drew no samples.
    """
    if len(members_of(run.model)) > 1:
        header["run"]["num_samples"] = run.settings.num_samples
    for name in run.tensors().keys() - tensors.keys():
        shared = re.sub(r"^(optimizer\.)?likelihood\d+\.", r"\1likelihood.", name)
        if shared in tensors:
            tensors[name] = tensors[shared]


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
    _upgrade_search(header, tensors, run, source)
    _upgrade_members(header, tensors, run)
    for name in [*filter(is_temperature, tensors)]:
        del tensors[name]
    if header["version"] == 3:
        return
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
