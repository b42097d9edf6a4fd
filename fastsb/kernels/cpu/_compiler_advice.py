"""Which compiler builds the kernels. setup.py runs this file too, so it imports nothing."""

_ADVICE = {
    "darwin": "install Apple's compiler with `xcode-select --install`",
    "win32": (
        "Microsoft's compiler cannot build them, so install MinGW-w64's GCC 12 or later (from "
        "MSYS2 or WinLibs) or LLVM-MinGW, put its bin folder on PATH or its compiler in CXX,"
    ),
}


def compiler_advice(platform: str) -> str:
    """Return what a user should do to get the kernels, for a value of `sys.platform`."""
    install = _ADVICE.get(platform, "install GCC or Clang with C++17, and Python's headers,")
    return f"{install} and reinstall fastsb with pip's --force-reinstall --no-deps --no-cache-dir"
