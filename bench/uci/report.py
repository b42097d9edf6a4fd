"""The study's tables, in Markdown."""

import numpy as np

Scores = dict[str, dict[str, list[dict[str, float]]]]  # by method and set, for each split

# K C et al. (2021), supplement, Tables 7 and 8. Naval's RMSE is printed there as 0.00.
_SETS = "boston", "concrete", "energy", "kin8nm", "naval", "power", "protein", "wine", "yacht"
_PAPER = {
    "log_likelihood": (-2.36, -2.95, -0.79, 1.24, 5.79, -2.70, -2.57, -0.98, -0.98),
    "rmse": (2.61, 4.58, 0.49, 0.07, 0.00, 3.61, 3.37, 0.60, 0.71),
}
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
        header = [title, *(_NAMES[method] for method in scores), *["Paper"] * (key in _PAPER)]
        rows = [header, ["---"] * len(header)]
        for i, name in enumerate(_SETS):
            paper = [f"{_PAPER[key][i]:.2f}"] if key in _PAPER else []
            rows.append(
                [name.capitalize(), *(_cell(s[name], key) for s in scores.values()), *paper]
            )
        lines += [*(f"| {' | '.join(row)} |" for row in rows), ""]
    grades = (f"{_NAMES[m]} {_cell(s['wine'], 'log_probability')}" for m, s in scores.items())
    return "\n".join([*lines, f"Wine, log probability of the whole grade: {', '.join(grades)}"])
