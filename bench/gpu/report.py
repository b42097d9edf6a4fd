"""Turns the results that `python -m bench.gpu` left in a folder, whole or partial, into tables."""

import argparse
import json
import re
from collections import Counter
from pathlib import Path

from bench.formatting import milliseconds, table
from bench.gpu import first_use, jobs, parity, tiles
from bench.gpu.contenders import MODES
from bench.gpu.supervisor import Finding
from fastsb._files import write_atomically

Findings = dict[str, Finding]
_BLOCK = re.compile(r"(?<=<!-- gpu -->\n).*(?=<!-- /gpu -->)", re.DOTALL)
_LISTED_FAILURES = 20


def has_passed(finding: Finding) -> bool:
    return "finished" in finding and "error" not in finding and not finding.get("failed")


def outcome(finding: Finding) -> str:
    """Return one line on a task that has finished."""
    if "error" in finding:
        place = f" (last test: {finding['last_test']})" if "last_test" in finding else ""
        return " ".join(finding["error"].split())[:200] + place
    if "seconds" in finding:
        return f"{milliseconds(1e3 * finding['seconds'])} ms"
    return "passed" if has_passed(finding) else "failed"


def _with_prefix(findings: Findings, prefix: str) -> list[Finding]:
    return [finding for name, finding in findings.items() if name.startswith(prefix)]


def _fastest(findings: list[Finding]) -> Finding | None:
    return min((f for f in findings if "seconds" in f), key=lambda f: f["seconds"], default=None)


def _cell(forms: list[Finding]) -> str:
    if best := _fastest(forms):
        return milliseconds(1e3 * best["seconds"]) + "†" * any("seconds" not in f for f in forms)
    if any("error" in finding for finding in forms):
        return "failed"
    return "not timed" if forms else ""


def _jobs(findings: Findings) -> str:
    rows = []
    for job in jobs.JOBS:
        forms = {
            column: [
                findings.get(jobs.task_name(job.name, column, form), {})
                for form in job.forms.get(column, ())
            ]
            for column in jobs.COLUMNS
        }
        rivals = [finding for column in MODES for finding in forms[column]]
        ours, best, speed_up = _fastest(forms[jobs.FASTSB]), _fastest(rivals), ""
        if ours and best and job.same_work:
            incomplete = any("seconds" not in finding for finding in rivals)
            speed_up = f"**{best['seconds'] / ours['seconds']:.1f}x**" + "†" * incomplete
        rows.append([job.name, *map(_cell, forms.values()), speed_up])
    return (
        "Times are medians in milliseconds. They leave out compiling, and those of fits include "
        "capturing CUDA graphs. The speed-up is over the fastest PyTorch column. † marks a figure "
        "for which some rival was not timed. The converted model's rivals train it without gates, "
        "and the estimator's rival is fastsb's own PyTorch reference, so those rows have no "
        f"speed-up.\n\n{table(['Job', *jobs.COLUMNS, 'speed-up'], rows)}"
    )


def _parity(findings: Findings) -> str:
    shares = _with_prefix(findings, parity.PREFIX)
    skipped = sum((Counter(share.get("skipped", {})) for share in shares), Counter())
    passed = sum(share.get("passed", 0) for share in shares)
    failed = sum(len(share.get("failed", ())) for share in shares)
    reasons = "".join(f" ({count}: {reason})" for reason, count in skipped.items())
    whole = sum("finished" in share and "error" not in share for share in shares)
    return (
        f"Of the kernels' tests, {passed} passed, {failed} failed and {skipped.total()} were "
        f"skipped{reasons}. {whole} of their {len(shares)} shares ran to the end."
    )


def _tiles(findings: Findings) -> str:
    rows = []
    for sweep in tiles.SWEEPS:
        tried = _with_prefix(findings, f"{sweep.name} / ")
        row = [sweep.workload.name, f"`{sweep.kernel}`"]
        for finding in (findings.get(f"{sweep.name} / {tiles.PRESENT}", {}), _fastest(tried) or {}):
            row += [finding.get("tile", ""), _cell([finding])]
        rows.append([*row, f"{sum('seconds' in finding for finding in tried)} of {len(tried)}"])
    header = ["Workload", "Kernel", "present tile", "ms", "best tile", "ms", "timed"]
    about = "Times are of the whole stack, forward and backward, in a CUDA graph."
    return f"{about}\n\n{table(header, rows)}"


_RENDERERS = {"jobs": _jobs, "parity": _parity, "tiles": _tiles}


def render(stage: str, results: dict) -> str:
    """Return one stage's results as Markdown, with the table last."""
    findings = results["findings"]
    checks = _with_prefix(findings, first_use.PREFIX)
    machine = results["machine"].get("description", "The machine did not answer")
    heading = (
        f"`python -m bench.gpu {stage}` on {results['date']}: {machine}. "
        f"{sum(map(has_passed, checks))} of {len(checks)} checks at first use passed."
    )
    failures = [f"- {name}: {outcome(f)}" for name, f in findings.items() if "error" in f]
    failures += [f"- `{test}` failed" for f in findings.values() for test in f.get("failed", ())]
    if len(failures) > _LISTED_FAILURES:
        failures[_LISTED_FAILURES:] = [f"- {len(failures) - _LISTED_FAILURES} more failed"]
    return "\n\n".join(filter(None, (heading, "\n".join(failures), _RENDERERS[stage](findings))))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu.report", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("page", type=Path, nargs="?", help="to rewrite (default: only print)")
    arguments = parser.parse_args(argv)
    paths = {stage: arguments.folder / f"{stage}.json" for stage in _RENDERERS}
    results = {stage: json.loads(p.read_text("utf-8")) for stage, p in paths.items() if p.exists()}
    if not results:
        parser.error(f"{arguments.folder} must hold results of python -m bench.gpu, and has none")
    print(body := "\n\n".join(render(*item) for item in results.items()))
    if page := arguments.page:
        if any(result["is_rehearsal"] for result in results.values()):
            parser.error(
                f"{page} takes only a GPU's results, got a rehearsal's; leave the page out"
            )
        text, blocks = _BLOCK.subn(lambda _: f"{body}\n", page.read_text("utf-8"))
        if not blocks:
            parser.error(f"{page} must have the lines <!-- gpu --> and <!-- /gpu -->, and has not")
        write_atomically(page, text.encode())


if __name__ == "__main__":
    main()
