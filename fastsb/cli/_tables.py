"""The commands `fit`, `predict` and `evaluate`."""

import argparse
import json
import sys
import textwrap
import time
from pathlib import Path
from typing import Any

from tabulate import tabulate

import fastsb
from fastsb.cli._outputs import check_output

SCORES = {
    "rmse": ("RMSE", ".4g"),
    "accuracy": ("accuracy", ".3f"),
    "log_likelihood": ("log-likelihood", ".3f"),
    "crps": ("CRPS", ".4g"),
    "coverage": ("90% coverage", ".3f"),
    "brier": ("Brier score", ".3f"),
    "ece": ("ECE", ".3f"),
}


def in_a_line(scores: dict[str, float]) -> str:
    return ", ".join(
        f"{name} {scores[k]:{form}}" for k, (name, form) in SCORES.items() if k in scores
    )


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def _read(path: Path, arguments: argparse.Namespace) -> "fastsb.tabular.Table":
    mark, dates = {"point": ".", "comma": ","}.get(arguments.decimal), arguments.dates
    return fastsb.tabular.read_table(path, sheet=arguments.sheet, decimal=mark, dates=dates)


def is_estimator(model: Any) -> bool:
    """Of what `fastsb.load` returns. A network need not wait for scikit-learn to be imported."""
    return hasattr(model, "predict_frame")


def _load(path: Path) -> Any:
    if not is_estimator(model := fastsb.load(path)):
        raise ValueError(
            f"MODEL must be an estimator, as `fastsb fit` writes, but {path} holds a "
            f"{type(model).__name__}; run that with fastsb.load in Python"
        )
    return model


def _fit(arguments: argparse.Namespace) -> None:
    check_output(arguments.output, arguments.table)
    if not 0 <= arguments.seed < 2**32:
        raise ValueError(f"--seed must be at least 0 and at most {2**32 - 1}, got {arguments.seed}")
    choices = {n: getattr(arguments, n) for n in ("task", "categorical", "ignore", "weight")}
    table = _read(arguments.table, arguments)
    X, y, weights = fastsb.tabular.split_target(table, arguments.target, **choices)
    task = X.task if X.task == "regression" else f"classification, {len({*y})} classes"
    print(f"Target: {_printable(X.target.name)} ({task}; --task overrides), {len(y):,} rows")
    kinds = [(_printable(column.name), str(column)) for column in X.columns.values()]
    listing = tabulate(kinds, tablefmt="plain", disable_numparse=True)
    print("Columns:", textwrap.indent(listing, "  "), sep="\n", flush=True)
    start = time.perf_counter()
    estimator = (fastsb.SBRegressor if X.task == "regression" else fastsb.SBClassifier)(
        max_depth=arguments.max_depth,
        steps=arguments.steps,
        verbose=not arguments.quiet,
        random_state=arguments.seed,
    )
    fastsb.save(estimator.fit(X, y, weights), arguments.output)
    print(f"Held out: {in_a_line(estimator.held_out_)}")
    print(f"Depth: {estimator.depth_} of at most {estimator.max_depth}")
    print(f"Wrote {arguments.output} after {time.perf_counter() - start:.1f} s")


def _predict(arguments: argparse.Namespace) -> None:
    if arguments.output:
        check_output(arguments.output, arguments.model, arguments.table)
        fastsb.tabular.check_format(arguments.output)
    if not 0 < arguments.level < 1:
        raise ValueError(f"--level must be between 0 and 1, such as 0.9, got {arguments.level:g}")
    estimator, table = _load(arguments.model), _read(arguments.table, arguments)
    options = {} if hasattr(estimator, "classes_") else {"confidence_level": arguments.level}
    added, columns = estimator.predict_frame(table, **options), estimator.columns_
    columns = [*columns, estimator.target_]
    fastsb.tabular.write_table(table, added, arguments.output or sys.stdout, columns=columns)
    if arguments.output:
        print(f"Wrote {len(table):,} rows to {arguments.output}", file=sys.stderr)


def _evaluate(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        inputs = arguments.model, arguments.table, arguments.train
        check_output(arguments.plot, *inputs, flag="--plot")
    estimator = _load(arguments.model)
    found = fastsb.estimators.evaluate(
        estimator,
        _read(arguments.table, arguments),
        arguments.target,
        sample_weight=arguments.weight,
        train=arguments.train and _read(arguments.train, arguments),
        plot=arguments.plot,
    )
    if arguments.json:
        facts = {"task": found.task, "rows": found.rows, "depth": estimator.depth_}
        others = dict(found.scores)
        print(json.dumps({**facts, **others.pop("fastsb"), "baselines": others}))
        return
    shown = {key: style for key, style in SCORES.items() if key in found.scores["fastsb"]}
    rows = [
        [model.replace("_", " "), *(f"{scores[key]:{form}}" for key, (_, form) in shown.items())]
        for model, scores in found.scores.items()
    ]
    headers = [f"{found.rows:,} rows", *(name for name, _ in shown.values())]
    print(
        tabulate(rows, headers, "plain", disable_numparse=True, stralign="right", colalign=["left"])
    )


def add_commands(commands: Any) -> None:
    def command(name: str, summary: str, run: Any) -> Any:
        parser = commands.add_parser(name, help=summary, description=summary)
        if run is not _fit:
            parser.add_argument("model", type=Path, metavar="MODEL", help="a file from fastsb fit")
        parser.add_argument("table", type=Path, metavar="TABLE", help="CSV, xlsx or Parquet")
        if run is not _predict:
            parser.add_argument(
                "--target", required=run is _fit, metavar="COLUMN", help="the column to predict"
            )
            parser.add_argument("--weight", metavar="COLUMN", help="how much each row counts")
        reading = parser.add_argument_group("where the table leaves it open").add_argument
        reading("--decimal", choices=("point", "comma"), help="the decimal mark")
        reading("--dates", choices=("dmy", "mdy"), help="the order of day and month")
        reading("--sheet", metavar="NAME", help="the sheet of a workbook (default: the first)")
        parser.set_defaults(run=run)
        return parser.add_argument

    add = command("fit", "learn to predict one column of a table from the others", _fit)
    add("-o", "--output", type=Path, required=True, metavar="MODEL", help="the file to write")
    add("--seed", type=int, default=0, metavar="N", help="of the fit (default: 0)")
    tasks = "regression", "classification"
    add("--task", choices=tasks, help="by default, as the target suggests")
    many = {"nargs": "+", "action": "extend", "default": [], "metavar": "COLUMN"}
    add("--categorical", **many, help="columns whose values are labels, whatever they look like")
    add("--ignore", **many, help="columns not to learn from")
    add("--max-depth", type=int, default=16, metavar="N", help="the most layers (default: 16)")
    add("--steps", type=int, metavar="N", help="of the longest run (default: by the table's size)")
    add("-q", "--quiet", action="store_true", help="show no progress bars")

    add = command("predict", "add predictions and their uncertainty to a table", _predict)
    formats = "a .csv, .tsv, .xlsx or .parquet file (default: print CSV)"
    add("-o", "--output", type=Path, metavar="FILE", help=formats)
    add("--level", type=float, default=0.9, metavar="P", help="of the interval (default: 0.9)")

    add = command("evaluate", "score a model on a table that has the target", _evaluate)
    baselines = "the training table, to compare with a linear model and boosted trees"
    add("--train", type=Path, metavar="TABLE", help=baselines)
    add("--plot", type=Path, metavar="FIGURE", help="calibration and depth, as .png, .pdf or .svg")
    add("--json", action="store_true", help="print the scores as JSON")
