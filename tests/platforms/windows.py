"""Builds the kernels for 64-bit Windows on another system, through setup.py.

    python -m tests.platforms.windows WINDOWS_PYTHON

WINDOWS_PYTHON is the folder of a Python for Windows, of the same version as this one: an
installation copied from a Windows machine, the `tools` folder of the NuGet package "python", or a
conda environment for win-64. The compiler is MinGW-w64's GCC (Debian's g++-mingw-w64-x86-64-posix)
unless CXX names another.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYTHON_DLL = f"python{sys.version_info.major}{sys.version_info.minor}.dll"
SUFFIX = f".cp{sys.version_info.major}{sys.version_info.minor}-win_amd64.pyd"
SYSTEM_DLLS = re.compile(r"kernel32\.dll|msvcrt\.dll|api-ms-win-crt-[\w-]+\.dll")


def build(windows_python: Path, folder: Path) -> Path:
    """Compile and link every source into `folder`, and return the extension's path."""
    environment = {
        "CXX": "x86_64-w64-mingw32-g++-posix",
        **os.environ,
        "FASTSB_REQUIRE_KERNELS": "1",
        "SETUPTOOLS_EXT_SUFFIX": SUFFIX,
    }
    options = [
        f"--include-dirs={windows_python / 'include'}",
        f"--library-dirs={windows_python / 'libs'}",
        f"--build-lib={folder}",
        f"--build-temp={folder / 'objects'}",
    ]
    command = [sys.executable, "setup.py", "--quiet", "build_ext", *options]
    subprocess.run(command, cwd=ROOT, env=environment, check=True)
    return folder / "fastsb" / f"_C{SUFFIX}"


def check_loadable(extension: Path) -> None:
    """Exit unless the extension has its entry point, and needs only Python and Windows itself."""
    command = ["x86_64-w64-mingw32-objdump", "--private-headers", str(extension)]
    headers = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    needed = {name.lower() for name in re.findall(r"DLL Name: (\S+)", headers)}
    if (others := {name for name in needed if not SYSTEM_DLLS.fullmatch(name)}) != {PYTHON_DLL}:
        sys.exit(f"{extension} should need only {PYTHON_DLL}, but needs {sorted(others)}")
    if "PyInit__C" not in headers:
        sys.exit(f"{extension} does not export PyInit__C")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("windows_python", type=Path, metavar="WINDOWS_PYTHON")
    parser.add_argument("--out", type=Path, default=ROOT / "build/windows", metavar="FOLDER")
    arguments = parser.parse_args()
    if not (arguments.windows_python / PYTHON_DLL).is_file():
        parser.error(f"expected a folder that holds {PYTHON_DLL}, got {arguments.windows_python}")
    extension = build(arguments.windows_python.resolve(), arguments.out.resolve())
    check_loadable(extension)
    print(f"{extension} is built, and needs only Python and Windows.")


if __name__ == "__main__":
    main()
