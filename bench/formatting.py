"""A benchmark's figures as Markdown."""

from collections.abc import Sequence
from typing import Any

RIVALS = ("loop", "batched", "compiled")
Results = dict[tuple[str, int], dict[str, Any]]


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def milliseconds(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def gigaflops(result: dict[str, Any]) -> float:
    return result["flops"] / result["ms"]["fastsb"] / 1e6


def speed_up(ms: dict[str, float]) -> float:
    return min(ms[rival] for rival in RIVALS) / ms["fastsb"]
