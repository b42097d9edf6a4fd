"""The study's tables, in Markdown."""

import numpy as np

from fastsb.datasets import UCI_NAMES
from fastsb.experiments.findings._published import PUBLISHED

Scores = dict[str, dict[str, list[dict[str, float]]]]  # by method and set, for each split

_NAMES = {"fastsb": "fastsb", "ngboost": "NGBoost", "trees": "Trees"}
_TITLES = {
    "log_likelihood": "Test log-likelihood",
    "rmse": "Test RMSE",
    "coverage": "90% coverage, %",
    "seconds": "Fit time, s",
}


def _cell(splits: list[dict[str, float]], key: str) -> str:
    values = np.array([split[key] for split in splits])
    if key in ("coverage", "seconds"):
        return f"{values.mean() * (100 if key == 'coverage' else 1):.1f}"
    mean, error = values.mean(), values.std(ddof=1) / np.sqrt(len(values))
    places = max(2, 2 - int(np.floor(np.log10(mean)))) if key == "rmse" else 2
    return f"{mean:.{places}f} ± {error:.{places}f}"


def tables(scores: Scores) -> str:
    lines = []
    for key, title in _TITLES.items():
        header = [title, *(_NAMES[method] for method in scores), *["Paper"] * (key in PUBLISHED)]
        rows = [header, ["---"] * len(header)]
        for name in UCI_NAMES:
            paper = [f"{PUBLISHED[key][name, 'adaptive'][0]:.2f}"] if key in PUBLISHED else []
            rows.append(
                [name.capitalize(), *(_cell(s[name], key) for s in scores.values()), *paper]
            )
        lines += [*(f"| {' | '.join(row)} |" for row in rows), ""]
    grades = (f"{_NAMES[m]} {_cell(s['wine'], 'log_probability')}" for m, s in scores.items())
    return "\n".join([*lines, f"Wine, log probability of the whole grade: {', '.join(grades)}"])
