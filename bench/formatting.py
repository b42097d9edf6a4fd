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


def verdict(value: float, target: float | None, most: bool = False) -> str:
    if target is None:
        return ""
    met = value <= target if most else value >= target
    return f"{'at most ' * most}{target:g}x{'' if met else ', **missed**'}"


def gigaflops(result: dict[str, Any]) -> float:
    return result["flops"] / result["ms"]["fastsb"] / 1e6


def speed_up(ms: dict[str, float]) -> float:
    return min(ms[rival] for rival in RIVALS) / ms["fastsb"]
