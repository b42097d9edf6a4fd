"""What a study hands to the report."""

from typing import NamedTuple

from matplotlib.figure import Figure

from fastsb._types import JsonObject

DEFAULTS = "fastsb's defaults"  # This labels the rows of fastsb's default training.
# This maps each seed to its result, for jobs that differ only in their seed.
Runs = dict[int, JsonObject]
Results = dict[str, Runs]  # The keys are the jobs' labels, in the study's order.


def first(runs: Runs) -> JsonObject:
    return next(iter(runs.values()))


def preset_of(runs: Runs) -> str:
    return first(runs).get("preset", "paper")


class Table(NamedTuple):
    caption: str
    header: list[str]
    rows: list[list[str]]

    def add(self, *cells: str) -> None:
        """Append a row. Cells that are left out at its end stay empty."""
        self.rows.append([*cells, *[""] * (len(self.header) - len(cells))])


class Plot(NamedTuple):
    caption: str
    figure: Figure


class Outcome(NamedTuple):
    """The verdict on one claim.

    `holds` is None if the results cannot decide, and `number` gives the evidence in a few words.
    """

    holds: bool | None
    evidence: str
    number: str = ""
    ran: bool = True

    @property
    def verdict(self) -> str:
        if self.holds is None:
            return "inconclusive" if self.ran else "not run"
        return "reproduced" if self.holds else "not reproduced"

    def turning_on(self, setting: str) -> "Outcome":
        """Return the outcome as inconclusive, with the setting that decides it."""
        evidence = f"{self.evidence} The verdict turns on {setting}."
        return Outcome(None, evidence, f"{self.number}; turns on {setting}")

    def unless_caused_by(self, setting: str | None) -> "Outcome":
        """Return the outcome, as inconclusive if it is a refutation.

        A run in which this setting departs from the authors' refutes nothing.
        """
        return self.turning_on(setting) if setting and self.holds is False else self


def not_run(reason: str) -> Outcome:
    return Outcome(None, reason, ran=False)


class Findings(NamedTuple):
    outcomes: list[Outcome]
    tables: dict[str, Table]
    plots: dict[str, Plot]
