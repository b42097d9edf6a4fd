"""Writes the committed results into docs/results/reproduction.md: python -m bench.reproduction"""

import re
from pathlib import Path

from bench.formatting import table
from fastsb._files import write_atomically
from fastsb.estimators.plots import render
from fastsb.experiments import reproduce
from fastsb.experiments.report import Section, count_verdicts, section
from fastsb.experiments.runner import Store

ROOT = Path(__file__).parent.parent
PAGE, RESULTS = ROOT / "docs/results/reproduction.md", ROOT / "results/cpu"


def read() -> list[Section]:
    store, studies = Store(RESULTS), reproduce.plan(["all"], "long")
    return [section(name, "long", jobs, store) for name, jobs in studies.items()]


def _verdicts(sections: list[Section]) -> str:
    rows = []
    for part in sections:
        rows.append([f"**{part.study.TITLE}**", "", ""])
        rows += [[c.statement, c.outcome.verdict, c.outcome.number] for c in part.main.claims]
    return table(["Claim", "Verdict", "Number"], rows)


def filled(page: str, sections: list[Section]) -> str:
    tally = count_verdicts(sections)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in tally.most_common())
    blocks = {"tally": f"Of {tally.total()} claims: {counts}.", "verdicts": _verdicts(sections)}
    block = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- / -->)", re.DOTALL)
    return block.sub(lambda found: f"{found[1]}{blocks[found[2]]}\n{found[3]}", page)


def main() -> None:
    page = filled(PAGE.read_text("utf-8"), sections := read())
    write_atomically(PAGE, page.encode())
    for name, plot in (each for part in sections for each in part.main.plots.items()):
        if (image := f"reproduction/{name}.png") in page:
            write_atomically(PAGE.parent / image, render(plot.figure))


if __name__ == "__main__":
    main()
