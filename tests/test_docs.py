"""The manual's code runs, and its reference is that of the code."""

import doctest
import inspect
import os
from pathlib import Path

import pandas as pd
import pytest
import torch

import fastsb
from docs.generate import COMMANDS, PATH, commands_page, page_script
from tests.datasets.test_images import cifar_files, idx_files, svhn_files, write
from tests.helpers import ROOT, needs_data, python

PAGES = [p for p in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")) if "```" in p.read_text()]
PACKAGES = [p for p in (getattr(fastsb, name) for name in fastsb.__all__) if inspect.ismodule(p)]
PUBLIC = {
    name: value
    for package in (fastsb, *PACKAGES)
    for name in package.__all__
    if callable(value := getattr(package, name))
}
FUNCTIONS = [name for name, value in PUBLIC.items() if not inspect.isclass(value)]


def docstrings(value):
    members = inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else []
    own = [value, *(m for _, m in members if m.__module__.startswith("fastsb"))]
    return [each.__doc__ for each in own if ">>>" in (each.__doc__ or "")]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(p, id=str(p.relative_to(ROOT)), marks=[pytest.mark.full] * (p.parent != ROOT))
        for p in PAGES
    ],
)
def test_a_pages_code_runs(page, tmp_path):
    assert python("-c", page_script(page), cwd=tmp_path, PATH=PATH).stdout


def test_the_commands_page_is_the_parsers():
    assert COMMANDS.read_text("utf-8") == commands_page(), "run python -m docs.generate"


def test_every_public_function_describes_its_arguments_and_has_an_example():
    texts = {name: PUBLIC[name].__doc__ for name in FUNCTIONS}
    assert [name for name, text in texts.items() if ">>>" not in text] == []
    with_arguments = [name for name in FUNCTIONS if inspect.signature(PUBLIC[name]).parameters]
    assert [name for name in with_arguments if "Args:" not in texts[name]] == []


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[needs_data] * (name == "load_uci"))
        for name, value in PUBLIC.items()
        if docstrings(value)
    ],
)
def test_a_docstrings_example_runs(name, tmp_path, monkeypatch):
    data = tmp_path if name != "load_uci" else Path(os.environ["FASTSB_DATA"]).resolve()
    write(tmp_path, idx_files("mnist") | idx_files("fashion-mnist") | cifar_files() | svhn_files())
    monkeypatch.setenv("FASTSB_DATA", str(data))
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for text in docstrings(PUBLIC[name]):
        names = {"fastsb": fastsb, "torch": torch, "pd": pd, "Path": Path}
        example = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
        assert runner.run(example).failed == 0
