"""What a study hands to the report."""

from typing import Any, NamedTuple

from matplotlib.figure import Figure

DEFAULTS = "fastsb's defaults"  # the name of their rows
Runs = dict[int, dict[str, Any]]  # the results of jobs that differ in their seed alone, by seed
Results = dict[str, Runs]  # by the jobs' label, in the study's order


def first(runs: Runs) -> dict[str, Any]:
    return next(iter(runs.values()))


class Table(NamedTuple):
    caption: str
    header: list[str]
    rows: list[list[str]]

    def add(self, *cells: str) -> None:
        """A row, which may leave its last cells out."""
        self.rows.append([*cells, *[""] * (len(self.header) - len(cells))])


class Plot(NamedTuple):
    caption: str
    figure: Figure


class Outcome(NamedTuple):
    """`holds` is None if the results cannot say. `number` is the evidence in a few words."""

    holds: bool | None
    evidence: str
    number: str = ""
    ran: bool = True

    @property
    def verdict(self) -> str:
        if self.holds is None:
            return "inconclusive" if self.ran else "not run"
        return "reproduced" if self.holds else "not reproduced"


def not_run(reason: str) -> Outcome:
    return Outcome(None, reason, ran=False)


class Findings(NamedTuple):
    outcomes: list[Outcome]
    tables: dict[str, Table]
    plots: dict[str, Plot]
