"""Writes the benchmarks' records into the speed page: python -m bench.report FOLDER PAGE.md"""

import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from bench.formatting import milliseconds, table
from fastsb._files import write_atomically

Record = dict[str, Any]


class Times(NamedTuple):
    """The milliseconds of fastsb and of a rival."""

    ours: float
    theirs: float

    @property
    def speed_up(self) -> float:
        return self.theirs / self.ours


class Section(NamedTuple):
    """With `as_cost`, a ratio is fastsb's time over the other's, in place of the speed-up."""

    title: str
    about: str
    as_cost: bool = False


SECTIONS = {
    "readme": Section("The README's examples", "Each is timed whole, as it stands in the README."),
    "training": Section("Training", "The rivals are given the depth that fastsb infers."),
    "ensembles": Section(
        "Ensembles",
        "The plain networks have the same width and steps. A dense one has two blocks, whatever "
        "depth fastsb infers.",
    ),
    "prediction": Section("Prediction", "The `MLP` has had a default fit."),
    "chains": Section(
        "Other chains beside `MLP`",
        "A ratio is the time of a fit over that of `MLP`, both at width 96 and `max_depth=2`.",
        as_cost=True,
    ),
    "costs": Section(
        "Intervals and files",
        "A ratio is the job's time over that of a simpler job.",
        as_cost=True,
    ),
    "two at once": Section(
        "Two fits at once",
        "Each process takes all the cores. A ratio is the slower fit's time over one fit's alone.",
        as_cost=True,
    ),
}


def _duration(ms: float) -> str:
    if ms >= 1e3:
        return f"{milliseconds(ms / 1e3)} s"
    return f"{milliseconds(ms)} ms" if ms >= 1 else f"{milliseconds(ms * 1e3)} µs"


def _cell(times: Times | None, *, as_cost: bool = False) -> str:
    if times is None:
        return ""
    ratio = 1 / times.speed_up if as_cost else times.speed_up
    digits = 2 if ratio < 1.5 else 1 if ratio < 100 else 0
    return f"**{ratio:,.{digits}f}x** ({_duration(times.ours)}, {_duration(times.theirs)})"


def _rows(records: list[Record], column: str) -> dict[tuple[str, str], dict[Any, Times]]:
    """For each job and rival, return its fastest form's times by the record's `column`."""
    rows: dict[tuple[str, str], dict[Any, Times]] = defaultdict(dict)
    for record in records:
        forms = defaultdict(list)
        for name, ms in record["ms"].items():
            forms[name.partition(" / ")[0]].append(ms)
        (ours,) = forms.pop("fastsb")
        for rival, times in forms.items():
            rows[record["job"], rival][record[column]] = Times(ours, min(times))
    return rows


def _section(section: Section, records: list[Record]) -> str:
    counts = sorted({record["threads"] for record in records})
    rows = [
        [*key, *(_cell(times.get(count), as_cost=section.as_cost) for count in counts)]
        for key, times in _rows(records, "threads").items()
    ]
    columns = [f"{count} thread{'s' * (count > 1)}" for count in counts]
    if len(counts) == 1:
        columns = ["Ratio" if section.as_cost else "Speed-up"]
    return f"## {section.title}\n\n{section.about}\n\n{table(['Job', 'Against', *columns], rows)}"


def _breadth(records: list[Record]) -> str:
    interfaces = {record["job"]: record["interface"] for record in records}
    jobs = _rows(records, "size")
    worst = {key: min(times.speed_up for times in sizes.values()) for key, sizes in jobs.items()}
    rows = [
        [interfaces[key[0]], *key, *(_cell(jobs[key].get(size)) for size in ("small", "large"))]
        for key in sorted(jobs, key=worst.__getitem__)
    ]
    slower = [jobs[key].values() for key, ratio in worst.items() if round(ratio, 2) < 1]
    slight = sum(all(times.ours - times.theirs < 1 for times in sizes) for sizes in slower)
    about = (
        "Each public job runs on one thread, beside what a user would write in its place. The "
        f"worst speed-up comes first. Of the {len(rows)} rows, {len(slower)} have one below 1, and "
        f"{slight} of those lose less than a millisecond; "
        "[Where it gains least](#where-it-gains-least) has the causes."
    )
    header = ["Interface", "Job", "Against", "Small", "Large"]
    return f"## Every job\n\n{about}\n\n{table(header, rows)}"


def render(records: list[Record]) -> str:
    sections = defaultdict(list)
    for record in sorted(records, key=lambda record: record["order"]):
        sections[record.get("section")].append(record)
    dates, machines = (sorted({record[key] for record in records}) for key in ("date", "machine"))
    parts = [
        f"`make bench` on {' and '.join(dates)}: {'; '.join(machines)}. A cell has a ratio, and "
        "then the median times of fastsb and of the rival. One thread is used unless stated."
    ]
    if failed := sections[None]:
        names = ", ".join(f"`{record['test']}`" for record in failed)
        parts.append(f"These benchmarks failed, and have no figures: {names}.")
    parts += [_section(SECTIONS[name], sections[name]) for name in SECTIONS if sections[name]]
    if sections["breadth"]:
        parts.append(_breadth(sections["breadth"]))
    return "\n\n".join(parts)


def main(folder: Path, page: Path) -> None:
    records = [json.loads(path.read_text()) for path in folder.glob("*.json")]
    if not records:
        sys.exit(f"{folder} holds no benchmark's record; run make bench")
    body = render(records)
    block = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- /results -->)", re.DOTALL)
    write_atomically(page, block.sub(lambda _: f"{body}\n", page.read_text()).encode())
    print(body)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
