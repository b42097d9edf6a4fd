"""Parses the command line and prints results. Nothing heavy is imported until a command runs."""

import argparse
import io
import os
import platform
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import NoReturn

import fastsb
from fastsb._types import Options
from fastsb.cli import _deployment, _reproduce, _tables


def _info(_: argparse.Namespace) -> None:
    import torch

    facts = {"fastsb": fastsb.__version__, "torch": torch.__version__}
    for name, value in (
        facts | {"python": platform.python_version()} | fastsb.backend_info()
    ).items():
        print(f"{name:<17}{value}")


def _demo(arguments: argparse.Namespace) -> None:
    from fastsb.experiments import demo

    for name, depth, metrics, seconds in demo.fit_all(arguments.output, arguments.seed):
        scores = _tables.in_a_line(metrics)
        print(f"{name:<23} {seconds:4.1f} s  depth {depth}  test {scores}", flush=True)
    ours, theirs = demo.time_steps()
    print(
        f"\nOne training step (width {demo.WIDTH}, {demo.ROWS} rows, {demo.SAMPLES} samples): "
        f"{1e3 * ours:.2f} ms, against {1e3 * theirs:.2f} ms in eager PyTorch."
    )
    print(f"Speed-up: {theirs / ours:.1f}x")
    print(f"Figure: {arguments.output}")


def _say(message: object) -> None:
    print("fastsb:", *str(message).splitlines(), file=sys.stderr)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _say(f"{message}; see {self.prog} --help")
        raise SystemExit(2)


def _parser() -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = _Parser(prog="fastsb", description=fastsb.__doc__)
    parser.add_argument("--version", action="version", version=f"fastsb {fastsb.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    summary = "show the backend, instruction set and threads, and why"
    commands.add_parser("info", help=summary).set_defaults(run=_info)
    summary = "fit small data sets offline, time a step, save a figure"
    demo = commands.add_parser("demo", help=summary)
    figure: Options = {
        "metavar": "FIGURE",
        "help": "a .png, .pdf or .svg file (default: %(default)s)",
    }
    demo.add_argument("-o", "--output", type=Path, default=Path("fastsb-demo.png"), **figure)
    demo.add_argument("--seed", type=int, default=0, help="of the data and the fits (default: 0)")
    demo.set_defaults(run=_demo)
    _tables.add_commands(commands)
    _deployment.add_commands(commands)
    _reproduce.add_commands(commands)
    return parser


@contextmanager
def _complete_stdout() -> Iterator[None]:
    """Make a failed write raise an error within the block, and not at exit.

    Under `python -u`, stdout would drop the rest of a partial write.
    """
    if not isinstance(stdout := sys.stdout, io.TextIOWrapper) or stdout is not sys.__stdout__:
        yield
        return
    stdout.flush()
    options: Options = {"encoding": stdout.encoding, "errors": stdout.errors, "closefd": False}
    by_line = stdout.line_buffering or stdout.write_through
    with (
        open(stdout.fileno(), "w", 1 if by_line else -1, **options) as buffered_stdout,
        redirect_stdout(buffered_stdout),
    ):
        yield


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding == "ascii":
        sys.stdout.reconfigure(encoding="utf-8")  # A table's text must be printable in any locale.
    try:
        with warnings.catch_warnings(), _complete_stdout():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            warnings.filterwarnings("default", category=UserWarning)
            # These warnings come from other packages, and mean nothing to the user.
            warnings.filterwarnings("ignore", category=DeprecationWarning)
            arguments.run(arguments)
    # The reader has gone, as after `| head`. Python would complain again when it flushes at exit.
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except MemoryError:
        _say("out of memory; use fewer rows or columns")
        return 1
    except (OSError, ValueError, TypeError, RuntimeError, FloatingPointError, ImportError) as error:
        _say(error)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
