"""Builds fastsb._C with ninja: the kernels once for each instruction set, and their bindings.

The flags follow the platform that the compiler builds for, so a cross compiler in CXX works too.
"""

import os
import re
import runpy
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
    *("-std=c++17", "-O3", "-ffp-contract=off", "-fno-math-errno"),
    *("-Wall", "-Wno-unknown-pragmas"),
]
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mprefer-vector-width=512"]

# The package gives the same advice when it finds no kernels. Importing it would need torch.
compiler_advice = runpy.run_path("fastsb/kernels/cpu/_compiler_advice.py")["compiler_advice"]


def env_words(name: str) -> list[str]:
    """Split an environment variable into arguments. On Windows a backslash is part of a path."""
    value = os.environ.get(name, "")
    return shlex.split(value.replace("\\", "\\\\") if os.name == "nt" else value)


def find_compiler() -> list[str]:
    """Return the command in CXX, or else the first of the usual compilers that is installed."""
    if program := shutil.which(os.environ.get("CXX", "")):
        return [program]  # Its path may contain spaces.
    installed = filter(None, map(shutil.which, ("c++", "g++", "clang++")))
    return env_words("CXX") or [next(installed, "c++")]


def predefined_macros(compiler: list[str]) -> set[str]:
    """Return the names of the macros by which the compiler describes itself and its target."""
    command = [*compiler, *env_words("CXXFLAGS"), "-dM", "-E", "-x", "c++", "-"]
    listing = subprocess.run(command, input=b"", stdout=subprocess.PIPE, check=True).stdout
    return {name.decode() for name in re.findall(rb"#define (\w+)", listing)}


def instruction_sets(macros: set[str]) -> dict[str, list[str]]:
    """Return the flags of each set, narrowest first.

    The objects are linked in this order. Of an inline function that several objects define the
    linker keeps the first copy, so narrow code never calls a copy built for a wider set.
    """
    wider = {"avx2": AVX2, "avx512": AVX512} if "__x86_64__" in macros else {}
    return {"baseline": [], **wider}


def platform_flags(macros: set[str]) -> tuple[list[str], list[str]]:
    """Return the flags for compiling, and those that follow the objects when linking."""
    if "_WIN32" not in macros:
        link = ["-undefined", "dynamic_lookup"] if "__APPLE__" in macros else []
        return ["-fPIC", "-fvisibility=hidden", "-pthread"], ["-pthread", *link]
    # Python's headers define MS_WIN64 only for Microsoft's compiler.
    flags = ["-DMS_WIN64=", "-D_USE_MATH_DEFINES"]
    if "__clang__" not in macros:
        # GCC spills AVX registers with aligned moves, to a stack that it cannot align on Windows.
        flags.append("-Wa,-muse-unaligned-vector-move")
    free_threaded = "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
    python = f"-lpython{sys.version_info.major}{sys.version_info.minor}{free_threaded}"
    # Python does not search PATH for an extension's DLLs, so the C++ runtime is linked in.
    return flags, ["-static", python]


def command_line(*words: str) -> str:
    """Quote arguments for ninja, which runs commands through sh, or on Windows without a shell."""
    return ninja.escape(subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words))


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        folder = Path(self.build_temp).resolve()
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            self.write_build_file(folder / "build.ninja", target)
            program = shutil.which("ninja") or str(Path(ninja.BIN_DIR, "ninja"))
            subprocess.run([program, "-C", str(folder)], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            advice = compiler_advice(sys.platform)
            raise CompileError(f"the C++ kernels did not build ({error}); {advice}") from error

    def write_build_file(self, path: Path, target: Path) -> None:
        compiler = find_compiler()
        macros = predefined_macros(compiler)
        compile_flags, link_flags = platform_flags(macros)
        compiler += [*FLAGS, *compile_flags, *env_words("CXXFLAGS")]
        # setuptools lists Python's folders here, after any from --include-dirs and --library-dirs.
        headers = [pybind11.get_include(), *self.include_dirs]
        includes = [f"-I{CSRC.resolve()}", *(f"-isystem{Path(p).resolve()}" for p in headers)]
        if "_WIN32" in macros:
            link_flags += [f"-L{Path(p).resolve()}" for p in self.library_dirs]

        with path.open("w", encoding="utf-8") as file:
            writer = ninja.Writer(file, width=10_000)
            compile_one = (
                f"{command_line(*compiler, *includes)} $isa -MMD -MF $out.d -c $in -o $out"
            )
            writer.rule("compile", compile_one, depfile="$out.d", deps="gcc")
            libraries = command_line(*env_words("LDFLAGS"), *link_flags)
            writer.rule("link", f"{command_line(*compiler)} -shared $in {libraries} -o $out")
            objects = []
            for isa, isa_flags in instruction_sets(macros).items():
                variables = {"isa": " ".join([f"-DFASTSB_ISA={isa}", *isa_flags])}
                for source in SOURCES:
                    if isa == "baseline" or b"FASTSB_ISA" in source.read_bytes():
                        objects.append(f"{isa}/{source.relative_to(CSRC).as_posix()}.o")
                        inputs = str(source.resolve())
                        writer.build(objects[-1], "compile", inputs, variables=variables)
            writer.build(str(target), "link", objects)


setup(
    ext_modules=[
        Extension(
            "fastsb._C",
            sources=[source.as_posix() for source in SOURCES],
            # Without a compiler the package still installs, and runs its PyTorch reference.
            optional=os.environ.get("FASTSB_REQUIRE_KERNELS") != "1",
        )
    ],
    cmdclass={"build_ext": NinjaBuild},
)
