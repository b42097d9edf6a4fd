"""The report: a section for each study, from the jobs that have finished, on one page."""

import base64
from collections import Counter
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import jinja2

from fastsb._files import write_atomically
from fastsb.estimators.plots import render
from fastsb.experiments.findings import (
    RULES,
    Findings,
    Outcome,
    Plot,
    Results,
    Table,
    grouped,
    in_every_setting,
    not_run,
)
from fastsb.experiments.runner import Job, Record, Store
from fastsb.experiments.studies import STUDIES
from fastsb.experiments.studies.synthetic_protocol import AUTHORS_CODE


class Claim(NamedTuple):
    source: str
    statement: str
    outcome: Outcome

    @property
    def is_implied(self) -> bool:
        """Return True if the supplement does not state the claim."""
        return "implied" in self.source


class Reading(NamedTuple):
    progress: str
    claims: list[Claim]
    tables: dict[str, Table]
    plots: dict[str, Plot]


class Section(NamedTuple):
    """One study's part of the report.

    `main` has the verdicts, and each follow-up repeats the study with one change.
    """

    name: str
    study: ModuleType  # The study is a module of `findings`.
    main: Reading
    follow_ups: dict[str, Reading]
    departures: list[str]
    failures: list[str]


def _ready(results: Results, by_group: bool, sufficient: str | None = None) -> Results:
    if not by_group:
        return results if all(len(runs) > 1 for runs in results.values()) else {}
    return {
        f"{name}, {setting}": runs
        for name, group in grouped(results).items()
        if (group[sufficient] if sufficient else all(group.values()))
        for setting, runs in group.items()
    }


def _results(jobs: list[Job], preset: str, store: Store) -> Results:
    results: Results = {job.label: {} for job in jobs}
    for job in jobs:
        if record := store.records.get(job.name):
            results[job.label][job.seed] = record["result"] | {
                "job_seconds": record["seconds"],
                "preset": preset,
            }
    return results


def _read(module: ModuleType, preset: str, jobs: list[Job], store: Store) -> Reading:
    results, defaults = (
        _results([job for job in jobs if job.defaults is are_defaults], preset, store)
        for are_defaults in (False, True)
    )
    counts = sorted({len(runs) for runs in results.values()})
    seeds = f"{counts[0]}" if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
    finished = sum(job.name in store.records for job in jobs)
    progress = f"{finished} of {len(jobs)} jobs finished: {seeds} seeds or splits for each setting."
    by_group, sufficient = (getattr(module, name, None) for name in ("GROUPED", "SUFFICIENT"))
    if ready := _ready(results, bool(by_group), sufficient):
        findings = module.read(ready)
        if defaults := {label: runs for label, runs in defaults.items() if runs}:
            module.add_defaults(findings.tables, ready, defaults)
    else:
        unknown = not_run("A verdict needs two seeds or splits for each setting.")
        findings = Findings([unknown] * len(module.CLAIMS), {}, {})
    outcomes = findings.outcomes
    if preset == "quick":
        outcomes = [not_run("The quick preset trains for a few steps.")] * len(outcomes)
    claims = [
        Claim(source, statement, outcome)
        for (source, statement), outcome in zip(module.CLAIMS, outcomes, strict=True)
    ]
    return Reading(progress, claims, findings.tables, findings.plots)


def _agreeing_with(main: Reading, follow_ups: dict[str, Reading]) -> Reading:
    """Leave open each claim on which the readings of the supplement disagree.

    The authors' script can undo either verdict. Our own choices, where the supplement is silent,
    can undo only a verdict against the paper.
    """
    claims = []
    for index, claim in enumerate(main.claims):
        outcome = claim.outcome
        others = {name: reading.claims[index].outcome for name, reading in follow_ups.items()}
        if outcome.holds is not None and others[AUTHORS_CODE].ran:
            setting = "whether the supplement or the authors' script is followed"
            outcome = in_every_setting([outcome, others[AUTHORS_CODE]], setting)
        if any(other.ran and other.holds is not False for other in others.values()):
            outcome = outcome.unless_caused_by("the sticks' start and the loss")
        claims.append(claim._replace(outcome=outcome))
    return main._replace(claims=claims)


def section(name: str, preset: str, jobs: list[Job], store: Store) -> Section:
    module = import_module(f"fastsb.experiments.findings.{name}")
    readings = {
        change: _read(module, preset, [job for job in jobs if job.follow_up == change], store)
        for change in dict.fromkeys(job.follow_up for job in jobs)
    }
    failures = [
        f"{job.label}, seed {job.seed}: {store.failures[job.name]}"
        for job in store.pending(jobs)
        if job.name in store.failures
    ]
    main, departures = readings.pop(""), module.departures(preset)
    if AUTHORS_CODE in readings:
        main = _agreeing_with(main, readings)
    return Section(
        name, module, main, follow_ups=readings, departures=departures, failures=failures
    )


def _embed(plot: Plot) -> str:
    return "data:image/png;base64," + base64.b64encode(render(plot.figure)).decode()


def provenance(records: list[Record]) -> list[str]:
    """Return a line for each machine and set of versions."""
    seconds: dict[str, list[float]] = {}
    for record in records:
        fields = record["hardware"] | record["versions"]
        line = ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in fields.items())
        seconds.setdefault(line, []).append(record["seconds"])
    return [
        f"{len(times)} jobs, {sum(times) / 3600:.2f} core-hours: {line}."
        for line, times in seconds.items()
    ]


def count_verdicts(sections: list[Section], *, implied: bool = False) -> Counter[str]:
    """Count the claims that the papers make, or else those that we take to be implied."""
    claims = (claim for part in sections for claim in part.main.claims)
    return Counter(claim.outcome.verdict for claim in claims if claim.is_implied == implied)


def write_report(preset: str, plans: dict[str, list[Job]], store: Store) -> Path:
    sections = [section(name, preset, jobs, store) for name, jobs in plans.items()]
    names = sorted({job.name for jobs in plans.values() for job in jobs} & store.records.keys())
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    page = pages.get_template("report.html").render(
        preset=preset,
        sections=sections,
        tally=count_verdicts(sections),
        left_out=[name for name in STUDIES if name not in plans],
        rules=RULES,
        machines=provenance([store.records[name] for name in names]),
        embed=_embed,
    )
    path = store.summary.with_name("report.html")
    write_atomically(path, page.encode())
    return path
