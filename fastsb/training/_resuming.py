"""Saves a run, and resumes it only from a checkpoint of the same settings, data and model."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastsb.training import _checkpoint, _model_identity
from fastsb.training._run import History, Run, shapes_and_dtypes
from fastsb.training._seeding import restoring_torch


class Checkpointer:
    """Made before the first step. `data` is the fingerprint of the rows, and `x` the inputs."""

    def __init__(self, run: Run, path: Path, data: str, x: Tensor) -> None:
        self._run, self._path, self._data = run, path, data
        count = _model_identity.PROBE_ROWS
        self._rows = x[:: max(len(x) // count, 1)][:count]
        self._at_start = self._attributes()

    def _attributes(self, users: bool = True) -> dict[str, str]:
        annealed = self._run.settings.temperature is not None
        return _model_identity.attributes(self._run.modules, annealed=annealed, users=users)

    def _outputs(self) -> list[list[float]]:
        # Only the first process is here, and a forward pass might wait for the others.
        if self._run.replicas.size > 1:
            return []
        with restoring_torch(self._run.model, self._rows.device):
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
        _checkpoint.write(self._path, header, run.tensors())

    def _check_description(self, header: dict[str, Any]) -> None:
        if header["classes"] or header["attributes"]:
            found = _model_identity.classes(self._run.modules)
            _checkpoint.check_matches(self._path, header["classes"], found)
        saved, now = header["attributes"], self._at_start
        shared = saved.keys() & now.keys()  # another version of torch has other attributes
        _checkpoint.check_matches(self._path, *({k: d[k] for k in shared} for d in (saved, now)))

    @torch.no_grad()
    def resume(self, *, adopt_seed: bool) -> None:
        """Changes nothing unless the whole file fits this run."""
        run, path = self._run, self._path
        header, saved = _checkpoint.read(path)
        if adopt_seed:
            run.seed = header["run"]["seed"]
        tensors = run.tensors()
        _checkpoint.check_matches(path, header["run"], self._identity())
        _checkpoint.check_matches(path, shapes_and_dtypes(saved), shapes_and_dtypes(tensors))
        self._check_description(header)
        before = {name: value.to("cpu", copy=True) for name, value in tensors.items()}
        for name, value in tensors.items():
            value.copy_(saved[name])
        if header["outputs"] and not _model_identity.same_outputs(
            header["outputs"], self._outputs()
        ):
            for name, value in tensors.items():
                value.copy_(before[name])
            raise ValueError(
                f"{path} belongs to another run: its model gave other outputs from the same "
                f"weights than this one does; {_checkpoint.REMEDY}"
            )
        run.history = History(**header["history"])
