"""Saves a run, and resumes it only with the same settings, data and model.

docs/how-it-works/formats.md gives the format.
"""

import itertools
import math
import time
from pathlib import Path

import torch
from torch import Tensor

from fastsb import _compat
from fastsb._container import FileFormat, Header, Tensors, checksum, fingerprint
from fastsb._files import check_replaceable, write_atomically
from fastsb._types import JsonObject
from fastsb.nn import adopting_residuals, row_tensors
from fastsb.training import _model_identity, _old_data
from fastsb.training._boundaries import StoredUnits
from fastsb.training._checkpoint_header import CURVES, checked_header
from fastsb.training._row_hashes import PassesState
from fastsb.training._run import EpochProgress, History, Run, shapes_and_dtypes
from fastsb.training._seeding import restoring_generators
from fastsb.training._sources import Source, data_identity
from fastsb.training._validation import Validation

REMEDY = "pass another checkpoint path, or delete the file to start again"


_CHECKPOINT = FileFormat(
    name="checkpoint",
    key="fastsb.checkpoint",
    newest=4,
    checksum=checksum,
    refusal="is not a whole fastsb checkpoint",
    remedy=REMEDY,
    checked_from=2,
)


def write(path: Path, header: Header, tensors: Tensors) -> None:
    # The tensors are copied, since safetensors refuses tensors that share memory, as tied weights
    # do.
    copies = {name: t.detach().cpu().contiguous().clone() for name, t in tensors.items()}
    write_atomically(path, _CHECKPOINT.write({"version": _CHECKPOINT.newest, **header}, copies))


def read(path: Path) -> tuple[Header, Tensors]:
    check_replaceable(path)
    return _CHECKPOINT.read(
        path.read_bytes(), path, lambda header, tensors: (checked_header(header), tensors)
    )


def check_matches(path: Path | None, saved: JsonObject, expected: JsonObject) -> None:
    for name in sorted(saved.keys() | expected.keys()):
        if saved.get(name) != expected.get(name):
            raise ValueError(
                f"{path} belongs to another run: its {name} is {saved.get(name, 'missing')}, and "
                f"this run's is {expected.get(name, 'missing')}; {REMEDY}"
            )


class Checkpointer:
    """Saves and resumes a run, and is made before the first step.

    Every process has one, as each reads data of its own. Only the first has a `path`, and without
    one nothing is written.

    Attributes:
        data: The fingerprint of the data, as far as it is known without reading a loader.
    """

    def __init__(
        self,
        run: Run,
        path: Path | None,
        source: Source,
        validation: Validation | None,
        interval: float,
        units: StoredUnits,
    ) -> None:
        self._units = units
        self._run, self._path, self._source, self._validation = run, path, source, validation
        self._interval, self._saved_at = interval, time.monotonic()
        self._passes = {**source.passes, **(validation.passes if validation else {})}
        self._digests_by_rank: list[dict[str, PassesState]] = []
        self.data = ""
        if path or run.replicas.size > 1:
            tensors = source.identity() + (validation.identity if validation else [])
            self.data = data_identity(tensors, source, run.rows)
        if path:
            self._rows, self._at_start = source.probe(), self._attributes()
            self._probe = fingerprint(*row_tensors(self._rows))

    def start(self, saved: tuple[Header, Tensors] | None, *, adopt_seed: bool) -> None:
        """Resume from what `read` returned, or begin a new file."""
        if saved and saved[0]["version"] < _CHECKPOINT.newest:
            _old_data.upgrade_checkpoint(
                *saved,
                run=self._run,
                source=self._source,
                validation=self._validation,
                data=self.data,
                probe=self._probe,
            )
        if saved:
            self._check_settings(saved[0], adopt_seed)
        self._check_loaded_data(saved[0]["passes"] if saved else [])
        if saved:
            self._resume(*saved)
        elif self._path:
            self._save()  # A path that cannot be written fails now, not after the work.

    def seconds_until_due(self) -> float:
        return self._saved_at + self._interval - time.monotonic() if self._path else math.inf

    def save_if_due(self) -> None:
        if self.seconds_until_due() <= 0:
            self._save()

    def end_epoch(self) -> None:
        """Record the end of an epoch.

        Every process calls this, as the first one collects the others' digests here.
        """
        if self._passes:
            self._digests_by_rank = self._run.replicas.all_gather(self._digests())
        if self._path and self._run.done:
            self._save()
        else:
            self.save_if_due()

    def _digests(self) -> dict[str, PassesState]:
        return {name: passes.state_dict() for name, passes in self._passes.items()}

    def _check_settings(self, header: Header, adopt_seed: bool) -> None:
        if adopt_seed:
            self._run.seed = header["run"]["seed"]
        check_matches(self._path, header["run"], self._identity())

    def _check_loaded_data(self, digests_by_rank: list[dict[str, PassesState]]) -> None:
        """Check that the data are those of the checkpoint.

        Each process reads again what it had read when the checkpoint was written.
        """
        replicas = self._run.replicas
        path, digests_by_rank = replicas.all_gather((self._path, digests_by_rank))[0]
        changed: list[str] = []
        for digests in digests_by_rank[replicas.rank : replicas.rank + 1]:
            changed = sorted(digests.keys() ^ self._passes.keys()) or [
                name for name, passes in self._passes.items() if not passes.resume(digests[name])
            ]
        self._digests_by_rank = digests_by_rank
        for name in itertools.chain(*replicas.all_gather(changed)):
            raise ValueError(
                f"{path} belongs to another run: its data differ from this run's in the {name} "
                f"rows, their order or their augmentation; {REMEDY}"
            )

    def _attributes(self, users: bool = True) -> dict[str, str]:
        annealed = self._run.settings.temperature is not None
        return _model_identity.attributes(self._run.modules, annealed=annealed, users=users)

    def _outputs(self) -> list[list[float]]:
        # Only the first process is here, and a forward pass might wait for the others.
        if self._run.replicas.size > 1:
            return []
        with restoring_generators(self._run.model, row_tensors(self._rows)[0].device):
            return _model_identity.outputs(self._run.model, self._rows)

    def _identity(self) -> JsonObject:
        run = self._run
        of_run = {"seed": run.seed, "processes": run.replicas.size, "data": self.data}
        return run.settings.stored() | of_run

    def _epoch_state(self) -> dict[str, object]:
        run = self._run
        return {
            "steps": run.progress.steps,
            "loss_sum": float(run.progress.loss_sum),
            "weight_sum": run.progress.weight_sum,
            "winner_kl_sum": float(run.progress.winner_kl_sum),
            "generator_states": run.generators.state_dict() if run.replicas.size == 1 else {},
        }

    def _save(self) -> None:
        """Write the checkpoint.

        An attribute that changes as the model trains is its state, and not its identity. Before the
        first step there is no telling which of a user's attributes do.
        """
        assert self._path is not None
        run, started = self._run, bool(self._run.history.loss or self._run.progress.steps)
        # A run that has diverged must not replace the last good checkpoint.
        if run.progress.steps:
            run.mean_loss()
        if started:
            run.check_weights()
        now = self._attributes(users=started)
        steady = {name: value for name, value in now.items() if self._at_start.get(name) == value}
        header = {
            "run": self._identity(),
            "history": {name: getattr(run.history, name) for name in CURVES},
            "classes": _model_identity.classes(run.modules),
            "attributes": steady,
            "outputs": self._outputs() if started and steady == now else [],
            "probe": self._probe,
            "units": self._units,
            "passes": [self._digests(), *self._digests_by_rank[1:]],
        }
        if run.progress.steps:
            header["epoch"] = self._epoch_state()
        if run.course:
            header["course"] = run.course.state_dict()
        write(self._path, header, self._tensors())
        self._saved_at = time.monotonic()

    def _tensors(self) -> dict[str, Tensor]:
        early = self._run.course.fallback.weights() if self._run.course else {}
        return self._run.tensors() | {f"early.{name}": value for name, value in early.items()}

    def _check_description(self, header: JsonObject) -> None:
        if header["classes"] or header["attributes"]:
            class_names = _model_identity.classes(self._run.modules)
            check_matches(self._path, header["classes"], class_names)
        saved, now = header["attributes"], self._at_start
        shared = saved.keys() & now.keys()  # Another version of torch has other attributes.
        check_matches(self._path, *({k: d[k] for k in shared} for d in (saved, now)))

    @torch.no_grad()
    def _resume(self, header: Header, saved: Tensors) -> None:
        """Load the checkpoint into the run. Nothing changes unless the whole file fits this run."""
        run = self._run
        before = [(value, value.to("cpu", copy=True)) for value in run.tensors().values()]
        fresh = run.course.state_dict() if run.course else {}
        residuals = {
            _compat.without_compile_wrappers(name.removesuffix(".adds_residual")): value == "True"
            for name, value in header["attributes"].items()
            if name.endswith(".adds_residual") and value != "None"
        }
        try:
            with (
                adopting_residuals(run.modules, residuals),
                _old_data.old_stacks(header, run.model),
            ):
                self._at_start = self._attributes()
                run.reset_best_weights()  # A stack's state_dict depends on its residual.
                self._load(header, saved)
        except BaseException:
            if run.course:
                run.course.load_state_dict(fresh)
            for value, old in before:
                value.copy_(old)
            raise
        run.history, run.progress = History(**header["history"]), EpochProgress(**header["epoch"])

    def _load(self, header: Header, saved: Tensors) -> None:
        run, path = self._run, self._path
        present = {name: value for name, value in saved.items() if not name.startswith("early.")}
        check_matches(path, shapes_and_dtypes(present), shapes_and_dtypes(run.tensors()))
        self._check_description(header)
        if (steps := header["epoch"].get("steps", 0)) >= self._source.steps:
            raise ValueError(
                f"{path} belongs to another run: it stopped {steps} steps into an epoch, and this "
                f"run's epochs have {self._source.steps}; {REMEDY}"
            )
        if run.course:
            try:
                run.course.load_state_dict(header["course"])
            except (KeyError, TypeError, ValueError) as error:
                raise ValueError(
                    f"{path} belongs to another run: its search for the depth does not suit this "
                    f"model ({error!r}); {REMEDY}"
                ) from error
        tensors = self._tensors()
        check_matches(path, shapes_and_dtypes(saved), shapes_and_dtypes(tensors))
        for name, value in tensors.items():
            value.copy_(saved[name])
        # A loader may start with other rows each time.
        comparable = header["outputs"] and header["probe"] == self._probe
        if comparable and not _model_identity.same_outputs(header["outputs"], self._outputs()):
            raise ValueError(
                f"{path} belongs to another run: its model gave other outputs from the same "
                f"weights than this one does; {REMEDY}"
            )
