"""Writes the committed results into docs/reproduction*.md: python -m bench.reproduction

A block of a page is named for what it holds: a study's verdicts, a table, or the machines.
"""

import re
from pathlib import Path

from bench.formatting import table
from fastsb._files import write_atomically
from fastsb.estimators.plots import render
from fastsb.experiments import reproduce
from fastsb.experiments.report import Section, provenance, section
from fastsb.experiments.runner import Store

ROOT = Path(__file__).parent.parent
PAGES, RESULTS = sorted(ROOT.glob("docs/reproduction*.md")), ROOT / "results/cpu"


def _verdicts(part: Section) -> str:
    rows = []
    for i, claim in enumerate(part.main.claims):
        evidence = claim.outcome.evidence
        for change, reading in part.follow_ups.items():
            again = reading.claims[i].outcome
            if again.holds is not None or claim.outcome.holds is None:
                evidence += f" *With {change}: {again.verdict}.*"
        cells = f"{claim.statement} ({claim.source})", f"**{claim.outcome.verdict}**", evidence
        rows.append([cell.replace("|", r"\|") for cell in cells])
    return table(["Claim", "Verdict", "Evidence"], rows)


def read() -> tuple[list[Section], dict[str, str]]:
    """The sections, and every block that the page may ask for."""
    store, plans = Store(RESULTS), reproduce.plan(["all"], "cpu")
    sections = [section(name, "cpu", jobs, store) for name, jobs in plans.items()]
    blocks = {"machines": "\n".join(provenance([*store.records.values()]))}
    for part in sections:
        blocks[f"{part.name} verdicts"] = _verdicts(part)
        for i, reading in enumerate((part.main, *part.follow_ups.values())):
            for name, shown in reading.tables.items():
                name += f" follow-up {i}" if i else ""
                blocks[name] = f"{shown.caption}\n\n{table(shown.header, shown.rows)}"
    return sections, blocks


def filled(page: str, blocks: dict[str, str]) -> str:
    block = re.compile(r"(<!-- ([\w -]+) -->\n).*?(<!-- / -->)", re.DOTALL)
    return block.sub(lambda found: f"{found[1]}{blocks[found[2]]}\n{found[3]}", page)


def main() -> None:
    sections, blocks = read()
    plots = {name: plot for part in sections for name, plot in part.main.plots.items()}
    for path in PAGES:
        page = filled(path.read_text("utf-8"), blocks)
        write_atomically(path, page.encode())
        for name, plot in plots.items():
            if (image := f"reproduction/{name}.png") in page:
                write_atomically(path.parent / image, render(plot.figure))


if __name__ == "__main__":
    main()
