"""Saves a run, and resumes it only with the same settings, data and model.

docs/how-it-works/formats.md gives the format.
"""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastsb import _checks
from fastsb._container import FileFormat, Header, Tensors
from fastsb._files import check_replaceable, write_atomically
from fastsb.nn import AdaptiveDepth, Inputs, find_variational, row_tensors
from fastsb.training import _model_identity
from fastsb.training._run import History, Run, shapes_and_dtypes
from fastsb.training._seeding import restoring_generators
from fastsb.training._sources import fingerprint

_CURVES = "loss", "validation_loss", "winner_kl"
REMEDY = "pass another checkpoint path, or delete the file to start again"


def _checksum(header: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    layout = {name: [str(t.dtype), *t.shape] for name, t in tensors.items()}
    contents = fingerprint(*(tensors[name] for name in sorted(tensors)))
    text = json.dumps([header, layout, contents], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


_CHECKPOINT = FileFormat(
    name="checkpoint",
    key="fastsb.checkpoint",
    newest=2,
    checksum=_checksum,
    refusal="is not a whole fastsb checkpoint",
    remedy=REMEDY,
    checked_from=2,
)


def write(path: Path, header: Header, tensors: Tensors) -> None:
    # Copies, since safetensors refuses tensors that share memory, as tied weights do.
    copies = {name: t.detach().cpu().contiguous().clone() for name, t in tensors.items()}
    write_atomically(path, _CHECKPOINT.write({"version": _CHECKPOINT.newest, **header}, copies))


def _checked(header: Header, tensors: Tensors) -> tuple[Header, Tensors]:
    """Format 1 says nothing of the model but its tensors."""
    run, history = dict(header["run"]), dict(header["history"])
    _checks.integer("its seed", run["seed"], 0, 2**63 - 1)
    for name, values in history.items():
        if name not in _CURVES or not isinstance(values, list) or {*map(type, values)} - {float}:
            raise ValueError(f"its history's {name} is not a list of losses")
    described = {part: dict(header.get(part, {})) for part in ("classes", "attributes")}
    outputs = [[float(value) for value in row] for row in header.get("outputs", [])]
    described["depth_search"] = dict(header.get("depth_search", {}))
    return {"run": run, "history": history, **described, "outputs": outputs}, tensors


def read(path: Path) -> tuple[Header, Tensors]:
    check_replaceable(path)
    return _CHECKPOINT.read(path.read_bytes(), path, _checked)


def check_matches(path: Path, saved: dict[str, Any], expected: dict[str, Any]) -> None:
    for name in sorted(saved.keys() | expected.keys()):
        if saved.get(name) != expected.get(name):
            raise ValueError(
                f"{path} belongs to another run: its {name} is {saved.get(name, 'missing')}, and "
                f"this run's is {expected.get(name, 'missing')}; {REMEDY}"
            )


class Checkpointer:
    """Made before the first step. `data` is the fingerprint of the rows, and `probe` has a few."""

    def __init__(self, run: Run, path: Path, data: str, probe: Inputs | None) -> None:
        self._run, self._path, self._data, self._rows = run, path, data, probe
        self._at_start = self._attributes()

    def _attributes(self, users: bool = True) -> dict[str, str]:
        annealed = self._run.settings.temperature is not None
        return _model_identity.attributes(self._run.modules, annealed=annealed, users=users)

    def _outputs(self) -> list[list[float]]:
        # Only the first process is here, and a forward pass might wait for the others.
        if self._run.replicas.size > 1 or self._rows is None:
            return []
        with restoring_generators(self._run.model, row_tensors(self._rows)[0].device):
            return _model_identity.outputs(self._run.model, self._rows)

    def _identity(self) -> dict[str, Any]:
        run = self._run
        own = {"seed": run.seed, "processes": run.replicas.size, "data": self._data}
        return run.settings.stored() | own

    def save(self) -> None:
        """An attribute that changes as the model trains is its state, and not its identity. Before
        the first epoch there is no telling which of a user's attributes do."""
        run, started = self._run, bool(self._run.history.loss)
        now = self._attributes(users=started)
        steady = {name: value for name, value in now.items() if self._at_start.get(name) == value}
        header = {
            "run": self._identity(),
            "history": asdict(run.history),
            "classes": _model_identity.classes(run.modules),
            "attributes": steady,
            "outputs": self._outputs() if started and steady == now else [],
        }
        if run.depth_search:
            header["depth_search"] = run.depth_search.state_dict()
        write(self._path, header, self._tensors())

    def _tensors(self) -> dict[str, Tensor]:
        search = self._run.depth_search
        early = search.early_weights() if search else {}
        return self._run.tensors() | {f"early.{name}": value for name, value in early.items()}

    def _check_description(self, header: dict[str, Any]) -> None:
        if header["classes"] or header["attributes"]:
            found = _model_identity.classes(self._run.modules)
            check_matches(self._path, header["classes"], found)
        saved, now = header["attributes"], self._at_start
        shared = saved.keys() & now.keys()  # another version of torch has other attributes
        check_matches(self._path, *({k: d[k] for k in shared} for d in (saved, now)))

    @torch.no_grad()
    def resume(self, header: Header, saved: Tensors, *, adopt_seed: bool) -> None:
        """From what `read` returned. Changes nothing unless the whole file fits this run."""
        run, path = self._run, self._path
        if adopt_seed:
            run.seed = header["run"]["seed"]
        check_matches(path, header["run"], self._identity())
        before = [(value, value.to("cpu", copy=True)) for value in run.tensors().values()]
        search = run.depth_search
        fresh = search.state_dict() if search else {}
        try:
            self._load(header, saved)
        except BaseException:
            if search:
                search.load_state_dict(fresh)
            for value, old in before:
                value.copy_(old)
            raise
        run.history = History(**header["history"])

    def _load(self, header: Header, saved: Tensors) -> None:
        run, path = self._run, self._path
        own = {name: value for name, value in saved.items() if not name.startswith("early.")}
        check_matches(path, shapes_and_dtypes(own), shapes_and_dtypes(run.tensors()))
        self._check_description(header)
        if not any(name.endswith(".min_keep_rate") for name in header["attributes"]):
            for stack in find_variational(run.model, AdaptiveDepth):
                stack._match_first_version()
            self._at_start = self._attributes()
        if run.depth_search:
            run.depth_search.load_state_dict(header["depth_search"])
        tensors = self._tensors()
        check_matches(path, shapes_and_dtypes(saved), shapes_and_dtypes(tensors))
        for name, value in tensors.items():
            value.copy_(saved[name])
        if header["outputs"] and not _model_identity.same_outputs(
            header["outputs"], self._outputs()
        ):
            raise ValueError(
                f"{path} belongs to another run: its model gave other outputs from the same "
                f"weights than this one does; {REMEDY}"
            )
