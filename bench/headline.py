"""The speed page's first tables: whole jobs, and fits that share a machine."""

import statistics

from bench.formatting import Results, milliseconds, speed_up, table

_PYTORCH = "loop", "batched", "eager", "compiled"
_PAPER = "The same with `depth_search=False`, as the contenders train"
# The job, its workload, and the contenders of which the fastest counts.
_JOBS = (
    ("`fit` of `MLP` on Kin8nm, width 100, S = 5", "fit, width 100", _PYTORCH),
    (_PAPER, "fit, width 100", _PYTORCH),
    ("The default `fit` again", "fit, width 100", ("dropout",)),
    ("The same at width 20", "fit, width 20", ("dropout",)),
    ("A training step of `ConvNet` on MNIST", "ConvNet step", _PYTORCH),
    ("`sample` of that net: 32 structures, 256 images", "ConvNet sample", _PYTORCH),
    ("An SB-LWTA step of LeNet-300-100", "SB-LWTA step, LeNet-300-100", _PYTORCH),
    ("An SB-LWTA step of LeNet-5", "SB-LWTA step, LeNet-5", _PYTORCH),
    ("`SBRegressor().fit`, 1,000 rows", "SBRegressor.fit, 1,000 rows", ("release",)),
    ("`SBRegressor().fit`, 50,000 rows", "SBRegressor.fit, 50,000 rows", ("release",)),
    ("`predict_interval`, a million rows", "predict_interval", ("release",)),
    ("The stack alone in a loop of one's own", "uci, trained masks", _PYTORCH),
)
_AGAINST = {"dropout": "A dropout net, one pass", "release": "fastsb 0.1.0"}


def _duration(ms: float) -> str:
    return f"{ms / 1e3:#.3g} s".replace(". ", " ") if ms >= 1e3 else f"{milliseconds(ms)} ms"


def _cell(ms: dict[str, float], rivals: tuple[str, ...], ours: str) -> str:
    best = min(ms[rival] for rival in rivals if rival in ms)
    return f"**{best / ms[ours]:.1f}x** ({_duration(ms[ours])}, {_duration(best)})"


def _slowest_cell(results: Results, threads: int) -> str:
    cells = (r["ms"] for (_, n), r in results.items() if "point" in r and n == threads)
    return f"**{min(map(speed_up, cells)):.2f}x**"


def _scores(results: Results) -> str:
    rows = []
    for (name, threads), result in results.items():
        if threads == 1 and (scores := result.get("scores")):
            means = (
                f"{statistics.mean(run[key] for run in scores[who]):.3f}"
                for key in ("rmse", "log_likelihood")
                for who in ("fastsb", "release")
            )
            rows.append([name.partition(", ")[2], *means])
    return table(["Those fits", "RMSE", "the release's", "log-likelihood", "the release's"], rows)


def _busy(results: Results) -> str:
    rows = [
        [f"`{r['busy']}`", *map(_duration, (ms["alone"], ms["fastsb"])), f"{ratio:.1f}x"]
        for r in results.values()
        if "busy" in r
        for ms in [r["ms"]]
        for ratio in [ms["fastsb"] / ms["alone"]]
    ]
    return table(["A default fit, on all the cores", "alone", "two at once", "ratio"], rows)


def render(results: Results, counts: list[int]) -> str:
    rows = [
        [job, _AGAINST.get(rivals[0], "The best PyTorch")]
        + [
            _cell(results[name, n]["ms"], rivals, "paper" if job is _PAPER else "fastsb")
            for n in counts
        ]
        for job, name, rivals in _JOBS
        if (name, 1) in results
    ]
    worst = [_slowest_cell(results, n) for n in counts]
    rows.append(["The worst cell of the [sweep](#sweep)", "The best PyTorch", *worst])
    header = ["Job", "Against", *(f"{n} thread{'s' * (n > 1)}" for n in counts)]
    rates = results["ConvNet step", 1]["keep_rates"]
    demo = next(r["ms"]["fastsb"] for (name, _), r in results.items() if name == "demo")
    return (
        "## Whole jobs\n\n"
        "The speed-up on trained models, then fastsb's time and the contender's.\n\n"
        f"{table(header, rows)}\n\n"
        f"- The `MLP` infers {results['fit, width 100', 1]['depth']} layers at width 100 and "
        f"{results['fit, width 20', 1]['depth']} at width 20, which the dropout nets are given.\n"
        f"- The `ConvNet`'s keep rates are {', '.join(f'{r:.2f}' for r in rates if r >= 0.005)}.\n"
        f"- `fastsb demo` takes {_duration(demo)}.\n\n{_scores(results)}\n\n{_busy(results)}"
    )
