"""The commands `fit`, `predict` and `evaluate`. They load pandas and scikit-learn when run."""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import fastsb
from fastsb import _checks
from fastsb._metrics import LEVEL
from fastsb.cli._outputs import check_output

if TYPE_CHECKING:
    from fastsb._tables._table import Table
    from fastsb.estimators._base import SBEstimator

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


def _read(path: Path, arguments: argparse.Namespace) -> "Table":
    from fastsb._tables._reading import read_table

    table = read_table(path, arguments.sheet)
    mark = {"point": ".", "comma": ","}.get(arguments.decimal, "")
    table.given = {"decimal": mark, "dates": arguments.dates}
    return table


def _load(path: Path) -> "SBEstimator":
    from fastsb.estimators._base import SBEstimator

    if not isinstance(model := fastsb.load(path), SBEstimator):
        raise ValueError(
            f"MODEL must be an estimator, as `fastsb fit` writes, but {path} holds a "
            f"{type(model).__name__}; run that with fastsb.load in Python"
        )
    return model


def _fit(arguments: argparse.Namespace) -> None:
    from fastsb.estimators._problems import pose

    check_output(arguments.output, arguments.table)
    _checks.integer("--seed", arguments.seed, 0, 2**32 - 1)
    choices = (getattr(arguments, name) for name in ("task", "categorical", "ignore", "weight"))
    problem = pose(_read(arguments.table, arguments), arguments.target, *choices)
    target, columns = problem.target, problem.columns.values()
    task = (
        "regression" if target.kind == "number" else f"classification, {len({*problem.y})} classes"
    )
    print(f"Target: {_printable(target.name)} ({task}; --task overrides), {len(problem.y):,} rows")
    width = min(max(len(column.name) for column in columns), 40)
    print(
        "Columns:",
        *(f"  {_printable(c.name):<{width}}  {c}" for c in columns),
        sep="\n",
        flush=True,
    )
    start = time.perf_counter()
    sizes = {name: getattr(arguments, name) for name in ("max_depth", "steps")}
    estimator = problem.fit(**sizes, verbose=not arguments.quiet, random_state=arguments.seed)
    fastsb.save(estimator, arguments.output)
    print(f"Held out: {in_a_line(estimator.held_out_)}")
    print(f"Depth: {estimator.depth_} of at most {estimator.max_depth}")
    print(f"Wrote {arguments.output} after {time.perf_counter() - start:.1f} s")


def _predict(arguments: argparse.Namespace) -> None:
    from fastsb._tables._writing import (
        check_format,
        csv_chunks,
        extended,
        prepare_cells,
        write_table,
    )
    from fastsb.estimators._problems import predictions

    if arguments.output:
        check_output(arguments.output, arguments.model, arguments.table)
        check_format(arguments.output)
    if not 0 < arguments.level < 1:
        raise ValueError(f"--level must be between 0 and 1, such as 0.9, got {arguments.level:g}")
    estimator, table = _load(arguments.model), _read(arguments.table, arguments)
    added = predictions(estimator, table, arguments.level)
    if arguments.output:
        has_points = table.has_points
        prepare_cells(table, [*estimator.columns_, estimator._target], arguments.output)
        write_table(arguments.output, extended(table, added), has_points)
        print(f"Wrote {len(table):,} rows to {arguments.output}", file=sys.stderr)
    else:
        sys.stdout.writelines(csv_chunks(extended(table, added)))


def _evaluate(arguments: argparse.Namespace) -> None:
    from fastsb.experiments._evaluation import evaluate

    if arguments.plot:
        from fastsb.experiments._figures import check_figure, save_evaluation

        check_figure(arguments.plot)
        inputs = arguments.model, arguments.table, arguments.train
        check_output(arguments.plot, *inputs, flag="--plot")
    estimator, table = _load(arguments.model), _read(arguments.table, arguments)
    train = arguments.train and _read(arguments.train, arguments)
    evaluation = evaluate(estimator, table, train, arguments.target, arguments.weight)
    scores, rows = evaluation.scores(), len(evaluation.y)
    if arguments.plot:
        save_evaluation(arguments.plot, estimator, evaluation)
    if arguments.json:
        task, ours = (
            "classification" if evaluation.classifies else "regression",
            scores.pop("fastsb"),
        )
        facts = {"task": task, "rows": rows, "depth": estimator.depth_}
        print(json.dumps({**facts, **ours, "baselines": scores}))
        return
    shown = {key: style for key, style in SCORES.items() if key in scores["fastsb"]}
    print(f"{f'{rows:,} rows':<14}", *(f"{name:>15}" for name, _ in shown.values()))
    for model, found in scores.items():
        cells = (f"{found[key]:>15{form}}" for key, (_, form) in shown.items())
        print(f"{model.replace('_', ' '):<14}", *cells)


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
    add(
        "--task",
        choices=("regression", "classification"),
        help="by default, as the target suggests",
    )
    many = {"nargs": "+", "action": "extend", "default": [], "metavar": "COLUMN"}
    add("--categorical", **many, help="columns whose values are labels, whatever they look like")
    add("--ignore", **many, help="columns not to learn from")
    add("--max-depth", type=int, default=16, metavar="N", help="the most layers (default: 16)")
    add("--steps", type=int, metavar="N", help="of the longest run (default: by the table's size)")
    add("-q", "--quiet", action="store_true", help="show no progress bars")

    add = command("predict", "add predictions and their uncertainty to a table", _predict)
    formats = "a .csv, .tsv, .xlsx or .parquet file (default: print CSV)"
    add("-o", "--output", type=Path, metavar="FILE", help=formats)
    add("--level", type=float, default=LEVEL, metavar="P", help="of the interval (default: 0.9)")

    add = command("evaluate", "score a model on a table that has the target", _evaluate)
    baselines = "the training table, to compare with a linear model and boosted trees"
    add("--train", type=Path, metavar="TABLE", help=baselines)
    add("--plot", type=Path, metavar="FIGURE", help="calibration and depth, as .png, .pdf or .svg")
    add("--json", action="store_true", help="print the scores as JSON")
