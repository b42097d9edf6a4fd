"""The commands `compress` and `export`."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import fastsb
from fastsb.cli._outputs import check_output
from fastsb.cli._tables import is_estimator

if TYPE_CHECKING:
    from fastsb.estimators import SBClassifier, SBRegressor

_REMEDY = "write it with numpy.savez(path, x=inputs, y=targets)"
# This gives each option's type, default and help. A test checks the defaults against those of
# `fastsb.compress`.
_OPTIONS: dict[str, tuple[type, float | None, str]] = {
    "budget": (
        float,
        0.002,
        "how far the error may rise: 0.002 is 0.2 points, or 0.2%% of an RMSE",
    ),
    "max_kept": (float, None, "keep at most this share of the weights"),
    "max_flops": (float, None, "prune to this share of the FLOPs, and no further"),
    "epochs": (int, None, "of fine-tuning (default: 10)"),
    "batch_size": (int, None, "of scoring, timing and fine-tuning (default: 128)"),
    "lr": (float, 2e-3, "of fine-tuning"),
    "input_dropout": (float, 0.0, "the share of the inputs that fine-tuning drops"),
    "seed": (int, None, "of fine-tuning"),
}


def read_pair(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Read the arrays x and y of an .npz file, without unpickling anything."""
    with path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                if {"x", "y"} <= set(archive.files):
                    return np.asarray(archive["x"]), np.asarray(archive["y"])
                array_names = ", ".join(archive.files) or "none"
        # The zip reader, zlib and NumPy's header parser each raise their own errors.
        except Exception as error:
            raise ValueError(
                f"{path} must be an .npz file of numbers ({error}); {_REMEDY}"
            ) from error
    raise ValueError(f"{path} must hold the arrays x and y, and holds {array_names}; {_REMEDY}")


def _show(report: "fastsb.compression.Report", as_json: bool) -> None:
    fields = {**asdict(report), "weights_kept": report.weights_kept}
    print(json.dumps(fields) if as_json else report)


def _compress(arguments: argparse.Namespace) -> None:
    check_output(arguments.output, arguments.model, arguments.validation, arguments.train)
    if is_estimator(model := fastsb.load(arguments.model)):
        raise ValueError(
            f"MODEL must be a network, but {arguments.model} holds an estimator, which cannot be "
            "compressed; for a smaller one, fit it with a smaller width"
        )
    validation = read_pair(arguments.validation)
    train = None if arguments.train is None else read_pair(arguments.train)
    options = {name: getattr(arguments, name) for name in (*_OPTIONS, "sparse_filters")}
    options["round_weights"] = arguments.round_weights
    if arguments.likelihood:
        options["likelihood"] = fastsb.training.LIKELIHOODS[arguments.likelihood]()
    try:
        small = fastsb.compress(model, validation, train=train, **options)
    except fastsb.compression.BudgetError as error:
        _show(error.model.report, arguments.json)
        raise ValueError(f"{error}. Nothing was written") from error
    fastsb.save(small, arguments.output)
    _show(small.report, arguments.json)


def _export_estimator(model: "SBClassifier | SBRegressor", arguments: argparse.Namespace) -> None:
    if arguments.validation or arguments.shape:
        raise ValueError("an estimator knows its inputs; leave out --validation and --shape")
    fastsb.export_onnx(model, arguments.output)
    size = arguments.output.stat().st_size
    print(json.dumps({"bytes": size}) if arguments.json else f"Wrote {size:,} bytes")


def _export(arguments: argparse.Namespace) -> None:
    check_output(arguments.output, arguments.model, arguments.validation)
    if is_estimator(model := fastsb.load(arguments.model)):
        return _export_estimator(model, arguments)
    pair = None if arguments.validation is None else read_pair(arguments.validation)
    example = None if pair is None else pair[0]
    if arguments.shape:
        example = np.random.default_rng(0).normal(size=(9, *arguments.shape))
    fastsb.export_onnx(model, arguments.output, example)
    paths = arguments.model, arguments.output
    _show(fastsb.io.compare_onnx(*paths, validation=pair, example=example), arguments.json)


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    def command(name: str, summary: str, output: str, needs_rows: bool) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=summary, description=summary)
        parser.add_argument("model", type=Path, metavar="MODEL", help="a file from fastsb.save")
        parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help=output)
        rows = "held-out arrays x and y, scaled as in training"
        parser.add_argument(
            "--validation", type=Path, required=needs_rows, metavar="NPZ", help=rows
        )
        parser.add_argument("--json", action="store_true", help="print the report as JSON")
        return parser

    summary = "prune a saved model within an accuracy budget, and pack its bits"
    compress = command("compress", summary, "the model file to write", needs_rows=True)
    compress.add_argument("--train", type=Path, metavar="NPZ", help="x and y to fine-tune on")
    meaning = "also prune single weights of convolutions, for a smaller file"
    compress.add_argument("--sparse-filters", action="store_true", help=meaning)
    meaning = "it gives the error (default: the one that fit trained the model with)"
    names = "categorical", "bernoulli", "gaussian", "heteroscedastic"
    compress.add_argument("--likelihood", choices=names, help=meaning)
    meaning = "round the weights to few bits (default: those that have a posterior)"
    compress.add_argument("--round-weights", action=argparse.BooleanOptionalAction, help=meaning)
    for name, (kind, default, meaning) in _OPTIONS.items():
        meaning += "" if default is None else " (default: %(default)s)"
        flag = f"--{name.replace('_', '-')}"
        compress.add_argument(flag, type=kind, default=default, metavar="N", help=meaning)
    compress.set_defaults(run=_compress)

    export = command("export", "write a saved model as ONNX", "the .onnx file", needs_rows=False)
    shape = "of one input, such as 1 28 28, if neither the model nor --validation tells it"
    export.add_argument("--shape", type=int, nargs="+", metavar="N", help=shape)
    export.set_defaults(run=_export)
