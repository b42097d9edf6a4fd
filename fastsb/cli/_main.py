"""Parses the command line and prints results."""

import argparse
import platform
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

import fastsb
from fastsb.cli import _deployment
from fastsb.kernels._selection import describe


def _info(_: argparse.Namespace) -> None:
    versions = {"fastsb": fastsb.__version__, "torch": torch.__version__}
    for name, value in {**versions, "python": platform.python_version(), **describe()}.items():
        print(f"{name:<17}{value}")


def _demo(arguments: argparse.Namespace) -> None:
    from fastsb.experiments import demo

    for name, depth, metrics, seconds in demo.fit_all(arguments.output, arguments.seed):
        scores = ", ".join(f"{metric} {value:.3f}" for metric, value in metrics.items())
        print(f"{name:<23} {seconds:4.1f} s  depth {depth}  test {scores}", flush=True)
    ours, theirs = demo.time_steps()
    print(
        f"\nOne training step (width {demo.WIDTH}, {demo.ROWS} rows, {demo.SAMPLES} samples): "
        f"{1e3 * ours:.2f} ms, against {1e3 * theirs:.2f} ms in eager PyTorch."
    )
    print(f"Speed-up: {theirs / ours:.1f}x")
    print(f"Figure: {arguments.output}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fastsb", description=fastsb.__doc__)
    parser.add_argument("--version", action="version", version=f"fastsb {fastsb.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    info = commands.add_parser(
        "info", help="show the backend, instruction set and threads, and why"
    )
    info.set_defaults(run=_info)
    demo = commands.add_parser(
        "demo", help="fit small data sets offline, time a step, save a figure"
    )
    demo.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("fastsb-demo.png"),
        metavar="FIGURE",
        help="a .png, .pdf or .svg file (default: %(default)s)",
    )
    demo.add_argument("--seed", type=int, default=0, help="of the data and the fits (default: 0)")
    demo.set_defaults(run=_demo)
    _deployment.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except (OSError, ValueError, TypeError, RuntimeError, FloatingPointError, ImportError) as error:
        print(f"fastsb: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
