"""Builds fastsb._C with ninja: the kernels once for each instruction set, and their bindings."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

CSRC = Path("csrc")
SOURCES = sorted(CSRC.rglob("*.cpp"))
FLAGS = [
    *("-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden"),
    *("-ffp-contract=off", "-fno-math-errno", "-Wall", "-Wno-unknown-pragmas"),
]

# Narrowest first, and linked in this order. Of an inline function that several objects define the
# linker keeps the first copy, so narrow code never calls a copy built for a wider set.
INSTRUCTION_SETS = {"baseline": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = [
        *INSTRUCTION_SETS["avx2"],
        *("-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mprefer-vector-width=512"),
    ]


def env_words(name: str, default: str = "") -> list[str]:
    return shlex.split(os.environ.get(name, default))


def openmp_flags(compiler: list[str], folder: Path) -> list[str]:
    """-fopenmp where it links; without it (Apple's compiler) the kernels run on one thread."""
    probe = subprocess.run(
        [*compiler, "-fopenmp", "-x", "c++", "-", "-o", str(folder / "openmp-probe")],
        input=b"#include <omp.h>\nint main() { return omp_get_max_threads() < 1; }",
        capture_output=True,
        check=False,
    )
    return ["-fopenmp"] if probe.returncode == 0 else []


def write_build_file(path: Path, compiler: list[str], target: Path) -> None:
    flags = [*FLAGS, *openmp_flags(compiler, path.parent), *env_words("CXXFLAGS")]
    includes = [f"-I{CSRC.resolve()}"]
    includes += [f"-isystem{p}" for p in (pybind11.get_include(), sysconfig.get_path("include"))]
    link = ["-shared", *env_words("LDFLAGS")]
    if sys.platform == "darwin":
        link += ["-undefined", "dynamic_lookup"]

    def command(*words: str) -> str:
        return ninja.escape(shlex.join([*compiler, *flags, *words]))

    with path.open("w") as file:
        writer = ninja.Writer(file, width=10_000)
        compile_one = f"{command(*includes)} $isa -MMD -MF $out.d -c $in -o $out"
        writer.rule("compile", compile_one, depfile="$out.d", deps="gcc")
        writer.rule("link", f"{command(*link)} $in -o $out")
        objects = []
        for isa, isa_flags in INSTRUCTION_SETS.items():
            for source in SOURCES:
                if isa == "baseline" or "FASTSB_ISA" in source.read_text():
                    objects.append(f"{isa}/{source.relative_to(CSRC)}.o")
                    variables = {"isa": " ".join([f"-DFASTSB_ISA={isa}", *isa_flags])}
                    writer.build(objects[-1], "compile", str(source.resolve()), variables=variables)
        writer.build(str(target), "link", objects)


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        folder = Path(self.build_temp).resolve()
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            write_build_file(folder / "build.ninja", env_words("CXX", "c++"), target)
            program = shutil.which("ninja") or str(Path(ninja.BIN_DIR, "ninja"))
            subprocess.run([program, "-C", str(folder)], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(f"the C++ kernels need GCC or Clang with C++17: {error}") from error


setup(
    ext_modules=[
        Extension(
            "fastsb._C",
            sources=[str(source) for source in SOURCES],
            # Without a compiler the package still installs, and runs its PyTorch reference.
            optional=os.environ.get("FASTSB_REQUIRE_KERNELS") != "1",
        )
    ],
    cmdclass={"build_ext": NinjaBuild},
)
