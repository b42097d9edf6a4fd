"""Which compiler builds the kernels. setup.py runs this file too, so it imports nothing."""

_ADVICE = {
    "darwin": "run `xcode-select --install`",
    "win32": (
        "MSVC cannot build them, so install MinGW-w64 (GCC 12 or later with POSIX threads, as from "
        "MSYS2 or WinLibs) and put its bin folder on PATH"
    ),
}


def compiler_advice(platform: str) -> str:
    """Return what a user should do to get the kernels, for a value of `sys.platform`."""
    install = _ADVICE.get(platform, "install GCC or Clang with C++17, and the headers of Python")
    return f"{install}, then install fastsb again with --force-reinstall --no-deps --no-cache-dir"
