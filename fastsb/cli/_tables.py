"""The commands `fit`, `predict` and `evaluate`."""

import argparse
import json
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tabulate import tabulate

import fastsb
from fastsb._types import Options
from fastsb.cli._outputs import check_output

if TYPE_CHECKING:
    from fastsb.estimators import SBClassifier, SBRegressor

    Estimator = SBClassifier | SBRegressor

SCORES = {
    "rmse": ("RMSE", ".4g"),
    "accuracy": ("accuracy", ".3f"),
    "log_likelihood": ("log-likelihood", ".3f"),
    "crps": ("CRPS", ".4g"),
    "coverage": ("90% coverage", ".3f"),
    "brier": ("Brier score", ".3f"),
    "ece": ("ECE", ".3f"),
    "auc": ("AUC", ".3f"),
    "average_precision": ("average precision", ".3f"),
}
_MOST_IMPORTANT = 10


def in_a_line(scores: dict[str, float]) -> str:
    return ", ".join(
        f"{name} {scores[k]:{form}}" for k, (name, form) in SCORES.items() if k in scores
    )


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def _read(path: Path, arguments: argparse.Namespace) -> "fastsb.tabular.Table":
    # A model's names must be found in the header, which settles whether the first row is one.
    header = True if arguments.header is None and "model" in arguments else arguments.header
    return fastsb.tabular.read_table(
        path,
        header=header,
        sheet=arguments.sheet,
        decimal={"point": ".", "comma": ","}.get(arguments.decimal),
        dates=arguments.dates,
        years_from=arguments.years_from,
    )


def is_estimator(model: object) -> bool:
    """Tell an estimator from a network without importing scikit-learn, which is slow to load."""
    return hasattr(model, "predict_frame")


def _load(path: Path) -> "Estimator":
    if not is_estimator(model := fastsb.load(path)):
        raise ValueError(
            f"MODEL must be an estimator, as `fastsb fit` writes, but {path} holds a "
            f"{type(model).__name__}; run that with fastsb.load in Python"
        )
    return model


def _by_target(estimator: "Estimator") -> list["Estimator"]:
    return getattr(estimator, "estimators_", [estimator])


def _listing(rows: Iterable[Sequence[object]]) -> str:
    return textwrap.indent(tabulate(rows, tablefmt="plain", disable_numparse=True), "  ")


def _range(text: str) -> tuple[float | None, ...] | str:
    low, colon, high = text.partition(":")
    try:
        return tuple(float(end) if end else None for end in (low, high)) if colon else text
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be LOW:HIGH, such as 0:100, got {text!r}") from None


def _new_estimator(task: str, arguments: argparse.Namespace) -> "Estimator":
    options = {
        name: getattr(arguments, name) for name in ("max_depth", "steps", "time_limit", "device")
    }
    options.update(verbose=not arguments.quiet, random_state=arguments.seed)
    if arguments.class_weight if task == "regression" else arguments.range:
        flag = "--class-weight" if task == "regression" else "--range"
        raise ValueError(f"{flag} is not for a {task}; leave it out, or pass --task")
    if task == "regression":
        return fastsb.SBRegressor(target_range=arguments.range or "auto", **options)
    return fastsb.SBClassifier(class_weight=arguments.class_weight, **options)


def _print_fit(estimator: "Estimator", arguments: argparse.Namespace) -> None:
    rows = " (later rows)" if arguments.time else " (new groups)" if arguments.group else ""
    print(f"Held out{rows}: {in_a_line(estimator.held_out_)}")
    if not hasattr(estimator, "classes_"):
        print(f"Predicts: {estimator._predictor.target_range} (--range overrides)")
    print(f"Depth: {estimator.depth_} of at most {estimator.max_depth}")
    shares = zip(estimator.columns_, estimator.feature_importances_, strict=True)
    ranked = sorted(shares, key=lambda item: -item[1])[:_MOST_IMPORTANT]
    if shown := [(_printable(c.name), f"{share:.0%}") for c, share in ranked if share >= 0.005]:
        print("Importance:", _listing(shown), sep="\n")


def _fit(arguments: argparse.Namespace) -> None:
    check_output(arguments.output, arguments.table)
    if not 0 <= arguments.seed < 2**32:
        raise ValueError(f"--seed must be at least 0 and at most {2**32 - 1}, got {arguments.seed}")
    choices = {n: getattr(arguments, n) for n in ("task", "categorical", "ignore", "weight")}
    table = _read(arguments.table, arguments)
    X, y, weights = fastsb.tabular.split_target(table, arguments.target, **choices)
    estimator, several = _new_estimator(X.task, arguments), len(X.targets) > 1
    for target in X.targets:
        classes = len({*(y[target.name] if several else y)})
        task = X.task if X.task == "regression" else f"classification, {classes} classes"
        print(f"Target: {_printable(target.name)} ({task}; --task overrides), {len(y):,} rows")
    subjects = arguments.group and X.find(arguments.group, "groups")
    kinds = [
        (_printable(column.name), "groups" if i == subjects else str(column))
        for i, column in X.columns.items()
    ]
    print("Columns:", _listing(kinds), sep="\n", flush=True)
    start = time.perf_counter()
    estimator.fit(X, y, weights, groups=arguments.group, order=arguments.time)
    fastsb.save(estimator, arguments.output)
    for single in _by_target(estimator):
        if several:
            print(f"\n{_printable(single.target_.name)}")
        _print_fit(single, arguments)
    print(f"Wrote {arguments.output} after {time.perf_counter() - start:.1f} s")


def _predict(arguments: argparse.Namespace) -> None:
    if arguments.output:
        check_output(arguments.output, arguments.model, arguments.table)
        fastsb.tabular.check_format(arguments.output)
    if not 0 < arguments.level < 1:
        raise ValueError(f"--level must be between 0 and 1, such as 0.9, got {arguments.level:g}")
    estimator, table = _load(arguments.model), _read(arguments.table, arguments)
    classifies = hasattr(estimator, "classes_")
    if arguments.quantiles if classifies else arguments.sets or arguments.per_class:
        flag, kind = ("--quantiles", "classifier") if classifies else ("--sets", "regression")
        raise ValueError(f"{flag} is not for a {kind}, as {arguments.model} is; leave it out")
    options = {"confidence_level": arguments.level, "quantiles": arguments.quantiles}
    if classifies:
        has_sets = arguments.sets or arguments.per_class
        options = {
            "set_level": arguments.level if has_sets else None,
            "per_class": arguments.per_class,
        }
    targets = [single.target_ for single in _by_target(estimator)]
    table = fastsb.tabular.match_columns(table, estimator.columns_, targets)
    added, columns = estimator.predict_frame(table, **options), [*estimator.columns_, *targets]
    if arguments.explain:
        added = added.join(estimator.explain(table).add_prefix("effect_"))
    fastsb.tabular.write_table(table, added, arguments.output or sys.stdout, columns=columns)
    if arguments.output:
        print(f"Wrote {len(table):,} rows to {arguments.output}", file=sys.stderr)


def _evaluated(estimator: "Estimator", name: str | None) -> "Estimator":
    """Return the estimator of the target with that name."""
    by_name = {single.target_.name: single for single in _by_target(estimator)}
    if (
        name not in by_name and f"column_{name}" in by_name
    ):  # A table without a header numbers them.
        name = f"column_{name}"
    if len(by_name) > 1 and name not in by_name:
        raise ValueError(
            f"--target must choose one of the model's targets, {[*by_name]}; got {name!r}"
        )
    return by_name[str(name)] if len(by_name) > 1 else estimator


def _print_table(rows: list[list[str]], headers: list[str]) -> None:
    print(
        tabulate(rows, headers, "plain", disable_numparse=True, stralign="right", colalign=["left"])
    )


def _evaluate(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        inputs = arguments.model, arguments.table, arguments.train
        check_output(arguments.plot, *inputs, flag="--plot")
    estimator = _evaluated(_load(arguments.model), arguments.target)
    evaluation = fastsb.estimators.evaluate(
        estimator,
        _read(arguments.table, arguments),
        arguments.target,
        sample_weight=arguments.weight,
        train=arguments.train and _read(arguments.train, arguments),
        plot=arguments.plot,
    )
    if arguments.json:
        facts = {"task": evaluation.task, "rows": evaluation.rows, "depth": estimator.depth_}
        if evaluation.confusion:
            facts.update(classes=estimator.classes_.tolist(), confusion=evaluation.confusion)
        others = dict(evaluation.scores)
        print(json.dumps({**facts, **others.pop("fastsb"), "baselines": others}))
        return
    shown = {key: style for key, style in SCORES.items() if key in evaluation.scores["fastsb"]}
    rows = [
        [model.replace("_", " "), *(f"{scores[key]:{form}}" for key, (_, form) in shown.items())]
        for model, scores in evaluation.scores.items()
    ]
    _print_table(rows, [f"{evaluation.rows:,} rows", *(name for name, _ in shown.values())])
    if evaluation.confusion:
        labels = [_printable(fastsb.tabular.as_text(label)) for label in estimator.classes_]
        labelled_rows = zip([*labels, "(another)"], evaluation.confusion, strict=False)
        print()
        _print_table(
            [[label, *(f"{n:,.10g}" for n in row)] for label, row in labelled_rows],
            ["actual \\ predicted", *labels],
        )


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    def command(
        name: str, summary: str, run: Callable[[argparse.Namespace], object]
    ) -> Callable[..., argparse.Action]:
        parser = commands.add_parser(name, help=summary, description=summary)
        if run is not _fit:
            parser.add_argument("model", type=Path, metavar="MODEL", help="a file from fastsb fit")
        parser.add_argument("table", type=Path, metavar="TABLE", help="CSV, xlsx or Parquet")
        if run is not _predict:
            target: Options = {"required": True, "action": "append"} if run is _fit else {}
            summary = "the column to predict" + "; repeat the flag for several" * (run is _fit)
            parser.add_argument("--target", **target, metavar="COLUMN", help=summary)
            parser.add_argument("--weight", metavar="COLUMN", help="how much each row counts")
        reading = parser.add_argument_group("where the table leaves it open").add_argument
        header: Options = {"dest": "header", "action": "store_const"}
        numbered = "the first row is data; the columns are column_1, column_2, ..., or 1, 2, ..."
        reading("--no-header", **header, const=False, help=numbered)
        reading(
            "--header", **header, const=True, help="the first row has names that look like data"
        )
        reading("--decimal", choices=("point", "comma"), help="the decimal mark")
        reading("--dates", choices=("dmy", "mdy", "ymd"), help="the order of day, month and year")
        earliest = "the earliest year that a two-digit year stands for, such as 1930"
        reading("--years-from", type=int, metavar="YEAR", help=earliest)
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
    add("--group", metavar="COLUMN", help="each row's subject, to be scored on new subjects")
    add("--time", metavar="COLUMN", help="each row's date or number, to be scored on later rows")
    ranges = "of the target: real, positive, count or LOW:HIGH (default: as it suggests)"
    add("--range", type=_range, metavar="RANGE", help=ranges)
    add("--class-weight", choices=["balanced"], help="make all classes count alike")
    add("--time-limit", type=float, metavar="SECONDS", help="shorten the training to about this")
    add("--device", default="cpu", help="to train on, such as cuda (default: cpu)")
    add("--max-depth", type=int, default=16, metavar="N", help="the most layers (default: 16)")
    add("--steps", type=int, metavar="N", help="of the longest run (default: by the table's size)")
    add("-q", "--quiet", action="store_true", help="show no progress bars")

    add = command("predict", "add predictions and their uncertainty to a table", _predict)
    formats = "a .csv, .tsv, .xlsx or .parquet file (default: print CSV)"
    add("-o", "--output", type=Path, metavar="FILE", help=formats)
    add(
        "--level",
        type=float,
        default=0.9,
        metavar="P",
        help="of the interval or set (default: 0.9)",
    )
    add("--quantiles", type=float, nargs="+", metavar="P", help="to add, such as 0.1 0.5 0.9")
    add("--sets", action="store_true", help="add whether each class is in the conformal set")
    add("--per-class", action="store_true", help="add sets whose level holds for each class")
    add("--explain", action="store_true", help="add each column's contribution, as effect_COLUMN")

    add = command("evaluate", "score a model on a table that has the target", _evaluate)
    baselines = "the training table, to compare with a linear model and boosted trees"
    add("--train", type=Path, metavar="TABLE", help=baselines)
    add("--plot", type=Path, metavar="FIGURE", help="a figure of checks, as .png, .pdf or .svg")
    add("--json", action="store_true", help="print the scores as JSON")
