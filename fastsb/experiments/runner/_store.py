"""A study's folder: a file for each finished job, and the summary that gathers them.

docs/how-it-works/formats.md gives the format.
"""

import json
import shutil
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path

from fastsb._files import write_atomically
from fastsb._types import JsonObject
from fastsb.experiments.runner._job import Job
from fastsb.experiments.runner._pools import Pool

Record = JsonObject

_FORMAT = 1
_FIELDS = {"name": str, "settings": dict, "seed": int, "versions": dict, "hardware": dict}
_FIELDS |= {"result": dict, "seconds": float}


def _parse(text: bytes, source: str) -> Record:
    try:
        record = json.loads(text)
        newer = record["format"] > _FORMAT
        for field, kind in () if newer else _FIELDS.items():
            if not isinstance(record[field], kind):
                raise TypeError(f"its {field} is {record[field]!r}")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(
            f"{source} must be the result of a job, got {error!r}; delete it to run that job again"
        ) from error
    if newer:
        raise ValueError(
            f"{source} has result format {record['format']}, and this fastsb reads up to "
            f"{_FORMAT}; upgrade fastsb"
        )
    return record


def _line(record: Record) -> bytes:
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"


class Store:
    """A study's results on disk.

    `records` and `failures` are keyed by the job's name. The summary alone is enough to resume or
    to report.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.summary = folder.resolve(), folder / "summary.jsonl"
        lines = self.summary.read_bytes().splitlines() if self.summary.exists() else []
        parsed = [_parse(text, f"line {i} of {self.summary}") for i, text in enumerate(lines, 1)]
        parsed += [_parse(p.read_bytes(), str(p)) for p in sorted(folder.glob("jobs/*.json"))]
        self.records = {record["name"]: record for record in parsed}
        self.failures = {
            path.stem: path.read_text("utf-8", "replace").partition("\n")[0]
            for path in folder.glob("failures/*.txt")
        }

    def pending(self, jobs: Iterable[Job]) -> list[Job]:
        """Return the jobs without a result. A job that several studies share is listed once."""
        return [*{job.name: job for job in jobs if job.name not in self.records}.values()]

    def _keep(self, job: Job, outcome: JsonObject) -> None:
        log = self.folder / "failures" / f"{job.name}.txt"
        if "error" in outcome:
            self.failures[job.name] = message = " ".join(outcome["error"].split())
            details = [message, f"{job.label}, seed {job.seed}", outcome["traceback"]]
            write_atomically(log, "\n\n".join(details).encode(errors="replace"))
            return
        record = {"format": _FORMAT, "name": job.name, "settings": job.settings, "seed": job.seed}
        line = _line(record | outcome)
        write_atomically(self.folder / "jobs" / f"{job.name}.json", line)
        self.records[job.name] = json.loads(line)
        self.failures.pop(job.name, None)
        log.unlink(missing_ok=True)
        shutil.rmtree(self.folder / "work" / job.name, ignore_errors=True)

    def run(
        self, jobs: Iterable[Job], pool: Pool, device: str, on_end: Callable[[Job], object]
    ) -> None:
        """Run the jobs that have no result, and keep each outcome as soon as it arrives."""
        if pending := self.pending(jobs):
            with closing(pool(pending, self.folder / "work", device)) as outcomes:
                for job, outcome in outcomes:
                    self._keep(job, outcome)
                    on_end(job)

    def write_summary(self) -> None:
        write_atomically(self.summary, (_line(self.records[name]) for name in sorted(self.records)))
