"""Writes the committed results into docs/results/reproduction.md: python -m bench.reproduction"""

import re
from pathlib import Path

from bench.formatting import table
from fastsb._files import write_atomically
from fastsb.estimators.plots import render
from fastsb.experiments import reproduce
from fastsb.experiments.report import Section, count_verdicts, section
from fastsb.experiments.runner import Store
from fastsb.experiments.studies.synthetic import DEFAULT, PRIORS
from fastsb.experiments.studies.synthetic_protocol import AUTHORS_CODE

ROOT = Path(__file__).parent.parent
PAGE, RESULTS = ROOT / "docs/results/reproduction.md", ROOT / "results/cpu"


def read() -> list[Section]:
    store, studies = Store(RESULTS), reproduce.plan(["all"], "long")
    return [section(name, "long", jobs, store) for name, jobs in studies.items()]


def _verdicts(sections: list[Section], *, implied: bool) -> str:
    rows = []
    for part in sections:
        claims = [claim for claim in part.main.claims if claim.is_implied == implied]
        rows += [[f"**{part.study.TITLE}**", "", ""]] * bool(claims)
        rows += [[c.statement, c.outcome.verdict, c.outcome.number] for c in claims]
    return table(["Claim", "Verdict", "Number"], rows)


def _depths_by_prior(sections: list[Section]) -> str:
    """Return the mean depths under the supplement's optimiser and under the script's."""
    (study,) = (part for part in sections if part.name == "sensitivity")
    readings = study.main, study.follow_ups[AUTHORS_CODE]
    tables = [{row[0]: row[1:4] for row in part.tables["sensitivity"].rows} for part in readings]
    names = {DEFAULT: "(1.1, 2), as in the script"} | {p: p.removeprefix("prior ") for p in PRIORS}
    rows = [
        [name, *(", ".join(cell.split()[0] for cell in depths[prior]) for depths in tables)]
        for prior, name in names.items()
    ]
    return table(["Prior", "Layers with the supplement's SGD", "With the script's AdamW"], rows)


def filled(page: str, sections: list[Section]) -> str:
    tally = count_verdicts(sections)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in tally.most_common())
    blocks = {
        "tally": f"Of the {tally.total()} claims that the papers make: {counts}.",
        "priors": _depths_by_prior(sections),
        "stated": _verdicts(sections, implied=False),
        "implied": _verdicts(sections, implied=True),
    }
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
