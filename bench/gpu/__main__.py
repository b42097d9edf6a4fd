"""Checks and times the kernels on a GPU, in stages that each take under five minutes."""

import argparse
import sys
from pathlib import Path

import torch

from bench.gpu import driver
from bench.gpu.stages import STAGES, machine
from fastsb.kernels import _gpu


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument(
        "stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)} (default: all)"
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FOLDER", help="receives STAGE.json for each"
    )
    arguments = parser.parse_args(argv)
    if unknown := [name for name in arguments.stages if name not in STAGES]:
        parser.error(f"STAGE must be one of {', '.join(STAGES)}, got {unknown[0]!r}")
    if not torch.cuda.is_available():
        parser.error("it needs a GPU and a CUDA build of torch; `make test` needs neither")
    if problem := _gpu.unavailable(torch.device("cuda", 0)):
        parser.error(problem)
    if _gpu.kernels.INTERPRETED:
        parser.error("it compiles the kernels; unset TRITON_INTERPRET")
    chosen = {name: STAGES[name] for name in arguments.stages or STAGES}
    return 0 if driver.run(chosen, arguments.out, machine=machine()) else 1


if __name__ == "__main__":
    sys.exit(main())
