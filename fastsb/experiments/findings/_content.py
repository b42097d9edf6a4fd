"""What a study hands to the report."""

from typing import Any, NamedTuple

from matplotlib.figure import Figure

Runs = dict[int, dict[str, Any]]  # the results of jobs that differ in their seed alone, by seed
Results = dict[str, Runs]  # by the jobs' label, in the study's order


def first(runs: Runs) -> dict[str, Any]:
    return next(iter(runs.values()))


class Table(NamedTuple):
    caption: str
    header: list[str]
    rows: list[list[str]]


class Plot(NamedTuple):
    caption: str
    figure: Figure


class Outcome(NamedTuple):
    """`holds` is None if the results cannot say."""

    holds: bool | None
    evidence: str

    @property
    def verdict(self) -> str:
        if self.holds is None:
            return "not run at this scale"
        return "reproduced" if self.holds else "not reproduced"


class Findings(NamedTuple):
    outcomes: list[Outcome]
    tables: dict[str, Table]
    plots: dict[str, Plot]
