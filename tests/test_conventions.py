"""Rules of docs/how-it-works/architecture.md that import-linter cannot see."""

import ast
import inspect
import re

import fastsb
from fastsb.cli import _deployment
from tests.helpers import ROOT

SOURCES = {p.relative_to(ROOT).as_posix(): p.read_text() for p in ROOT.glob("fastsb/**/*.py")}
PRIVATE_TORCH = re.compile(
    r"(?<!fastsb\.)(?<!\")\b(torch|nn|forward_ad)(\.\w+)*\._[A-Za-z]|\._(modules|parameters|version|orig_mod)\b"
    r"|\._(forward|backward)_(pre_)?hooks"
)


def test_private_parts_of_torch_are_used_in_one_file():
    assert [name for name, text in SOURCES.items() if PRIVATE_TORCH.search(text)] == [
        "fastsb/_compat.py"
    ]


def test_no_call_hides_its_arguments_in_a_starred_tuple():
    assert not [
        f"{name}:{argument.lineno}"
        for name, text in SOURCES.items()
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Call)
        for argument in node.args
        if isinstance(argument, ast.Starred) and isinstance(argument.value, ast.Tuple)
    ]


def test_the_compress_command_has_the_defaults_of_the_function():
    parameters = inspect.signature(fastsb.compress).parameters
    for name, (_, default, _) in _deployment._OPTIONS.items():
        assert default == parameters[name].default
