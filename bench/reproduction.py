"""Writes the committed results into docs/results/reproduction.md: python -m bench.reproduction

A study is shown at the long preset, with every job that has finished, once each of its settings has
two seeds there; until then at cpu. For images and compression this goes by data set or network.
"""

import re
from collections import Counter
from pathlib import Path

from bench.formatting import table
from fastsb._files import write_atomically
from fastsb.estimators.plots import render
from fastsb.experiments import reproduce
from fastsb.experiments.report import Section, section
from fastsb.experiments.runner import Job, Store

ROOT = Path(__file__).parent.parent
PAGE, RESULTS = ROOT / "docs/results/reproduction.md", ROOT / "results/cpu"

_JUDGED_BY_GROUP = "images", "compression"  # their jobs are labelled "group, method"


def jobs_to_show(name: str, cpu: list[Job], long: list[Job], store: Store) -> tuple[str, list[Job]]:
    """With the name of their preset."""

    def group(job: Job) -> str:
        return job.label.partition(", ")[0] if name in _JUDGED_BY_GROUP else name

    if not (pending := store.pending(long)):
        return "`long`", long
    unready = {group(job) for job in pending if job.seed < 2 and not job.defaults}
    jobs = [job for job in long if group(job) not in unready and job.name in store.records]
    jobs += [job for job in cpu if group(job) in unready]
    only_cpu = {job.name for job in jobs if not job.defaults} <= {job.name for job in cpu}
    return "`cpu`" if only_cpu else "`long`, in part", jobs


def read() -> list[tuple[str, Section]]:
    """Each study's preset and section."""
    cpu, long = (reproduce.plan(["all"], preset) for preset in ("cpu", "long"))
    store, sections = Store(RESULTS), []
    for name in long:
        preset, jobs = jobs_to_show(name, cpu[name], long[name], store)
        sections.append((preset, section(name, "long", jobs, store)))
    return sections


def _verdicts(sections: list[tuple[str, Section]]) -> str:
    rows = []
    for preset, part in sections:
        rows.append([f"**{part.study.TITLE}** ({preset})", "", ""])
        rows += [[c.statement, c.outcome.verdict, c.outcome.number] for c in part.main.claims]
    return table(["Claim", "Verdict", "Number"], rows)


def filled(page: str, sections: list[tuple[str, Section]]) -> str:
    tally = Counter(claim.outcome.verdict for _, part in sections for claim in part.main.claims)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in tally.most_common())
    blocks = {"tally": f"Of {tally.total()} claims: {counts}.", "verdicts": _verdicts(sections)}
    block = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- / -->)", re.DOTALL)
    return block.sub(lambda found: f"{found[1]}{blocks[found[2]]}\n{found[3]}", page)


def main() -> None:
    page = filled(PAGE.read_text("utf-8"), sections := read())
    write_atomically(PAGE, page.encode())
    for name, plot in (each for _, part in sections for each in part.main.plots.items()):
        if (image := f"reproduction/{name}.png") in page:
            write_atomically(PAGE.parent / image, render(plot.figure))


if __name__ == "__main__":
    main()
