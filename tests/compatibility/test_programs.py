"""A program that follows a release's user docs keeps working.

programs/ has a folder for each release, with its README, tutorial and guides as they were, and the
record that `reference_pages.py` made of its reference. Additions and new defaults break nothing.
"""

import dis
import inspect
import json
import pkgutil
from pathlib import Path

import pytest

from docs.generate import PATH, page_script
from tests.compatibility.reference_pages import commands, signature_words
from tests.helpers import ROOT, python

RELEASES = sorted(Path(__file__).with_name("programs").iterdir())
PAGES = [
    pytest.param(
        page,
        ROOT / page.relative_to(release),
        id=page.relative_to(release.parent).as_posix(),
    )
    for release in RELEASES
    for page in sorted(release.rglob("*.md"))
]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


@pytest.mark.full
@pytest.mark.parametrize(("page", "todays_page"), PAGES)
def test_a_released_pages_code_runs(page, todays_page, tmp_path):
    script = page_script(page)
    if todays_page.exists() and page_script(todays_page) == script:
        pytest.skip("today's page has the same code, which tests/test_docs.py runs")
    assert python("-c", script, cwd=tmp_path, PATH=PATH).stdout


def recorded(release, part):
    return json.loads((release / "reference.json").read_text())[part]


def accepts(new, old):
    """Whether every call that suited the signature `old` suits `new`."""

    def positional(words):
        count = next((i for i, word in enumerate(words) if word.startswith("*")), len(words))
        return [word.removesuffix("=") for word in words[:count]]

    def stars(words):
        return {word.count("*") for word in words if word.strip("*")} - {0}

    named_before, named_now = ({w for w in words if not w.startswith("*")} for words in (old, new))
    return (
        positional(new)[: len(positional(old))] == positional(old)
        and all(word in new or f"{word}=" in new for word in named_before)
        and all(word.endswith("=") for word in named_now - named_before)
        and stars(old) <= stars(new)
    )


def todays_words(function):
    parameters = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else None)
        for name, p in inspect.signature(function).parameters.items()
        if name not in ("self", "cls")
    ]
    return signature_words(f"function{inspect.Signature(parameters)}")


def assigned_attributes(kind):
    """The attributes that the class's code annotates or assigns, which only an instance holds."""
    bases = [base for base in inspect.getmro(kind) if base.__module__.startswith("fastsb")]
    methods = [m for base in bases for m in vars(base).values() if inspect.isfunction(m)]
    steps = [step for method in methods for step in dis.get_instructions(inspect.unwrap(method))]
    annotated = {name for base in bases for name in inspect.get_annotations(base)}
    return annotated | {step.argval for step in steps if step.opname == "STORE_ATTR"}


def is_kept(path, words):
    owner_path, _, name = path.rpartition(".")
    try:
        owner = pkgutil.resolve_name(owner_path)
        if words is None:
            return hasattr(owner, name) or name in assigned_attributes(owner)
        return accepts(todays_words(getattr(owner, name)), words)
    except AttributeError:  # The name, or the class that held it, is gone.
        return False


@each_release
def test_the_references_names_and_arguments_are_kept(release):
    objects = recorded(release, "objects")
    assert [path for path, words in objects.items() if not is_kept(path, words)] == []


def test_a_missing_name_is_noticed():
    for path in ("fastsb.gone", "fastsb.Gone.fit", "fastsb.SBRegressor.gone_"):
        assert not is_kept(path, None)
        assert not is_kept(path, [])


@each_release
def test_the_commands_and_their_flags_are_kept(release):
    today, released = commands(), recorded(release, "commands")
    assert [n for n, words in released.items() if not accepts(today.get(n, []), words)] == []


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        ("x, y=1, w=0, *, z=2, v=3, **options", True),
        ("x, y=1, z=2, **more", True),
        ("x=None, y=5, *, z=6, **options", True),
        ("x, y=1, *, z=2, v, **options", False),
        ("x, y, *, z=2, **options", False),
        ("x, w=0, y=1, *, z=2, **options", False),
        ("x, *, y=1, z=2, **options", False),
        ("x, y=1, **options", False),
        ("x, y=1, *, z=2", False),
    ],
)
def test_what_counts_as_a_break(new, is_compatible):
    old = signature_words("f(x, y=1, *, z=2, **options)")
    assert accepts(signature_words(f"f({new})"), old) is is_compatible
