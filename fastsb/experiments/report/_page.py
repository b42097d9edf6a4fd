"""The sections as one page, with the figures inside it."""

import base64
from collections import Counter
from pathlib import Path

import jinja2

from fastsb._files import write_atomically
from fastsb.estimators.plots import render
from fastsb.experiments.findings import RULES, Plot
from fastsb.experiments.report._sections import section
from fastsb.experiments.runner import Job, Record, Store
from fastsb.experiments.studies import STUDIES


def _embed(plot: Plot) -> str:
    return "data:image/png;base64," + base64.b64encode(render(plot.figure)).decode()


def provenance(records: list[Record]) -> list[str]:
    """A line for each machine and set of versions."""
    seconds: dict[str, list[float]] = {}
    for record in records:
        fields = record["hardware"] | record["versions"]
        line = ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in fields.items())
        seconds.setdefault(line, []).append(record["seconds"])
    return [
        f"{len(times)} jobs, {sum(times) / 3600:.2f} core-hours: {line}."
        for line, times in seconds.items()
    ]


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
        tally=Counter(claim.outcome.verdict for part in sections for claim in part.main.claims),
        left_out=[name for name in STUDIES if name not in plans],
        rules=RULES,
        machines=provenance([store.records[name] for name in names]),
        embed=_embed,
    )
    path = store.summary.with_name("report.html")
    write_atomically(path, page.encode())
    return path
