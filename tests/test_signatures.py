"""Programs written against a release keep working: signatures.json records what they may call.

After adding to the public API, record it with `python -m tests.test_signatures`. That refuses a
change which would break a caller.
"""

import argparse
import inspect
import json
import re
from pathlib import Path

import pytest

import fastsb
from fastsb.cli._main import _parser

RECORD = Path(__file__).with_name("signatures.json")
# Classes that users are handed and that pickles name. Their names are kept, but not their members.
HANDED_OUT = re.compile(
    r"\.baselines\.|ResidualNetwork$|\.(Sticks|Table|Features)$"
    r"|compression\.(Residual|ResponseNorm|Scale|Select|Spread|Winners)$"
    r"|compression\.(KeptBlocks|PlainLayers|Standardise)$"
)


def parameters(function):
    """A word for each: `name`, `name=default`, `*name` or `**name`, and `*` before keywords."""
    words = []
    for p in inspect.signature(function).parameters.values():
        words += ["*"] * (p.kind is p.KEYWORD_ONLY and not any(w[0] == "*" for w in words))
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        words.append(stars + p.name + ("" if p.default is p.empty else f"={p.default!r}"))
    return words


def members(kind):
    """Those that fastsb defines, and not torch or scikit-learn."""
    for base in (base for base in kind.__mro__[::-1] if base.__module__.startswith("fastsb")):
        for name in getattr(base, "__dataclass_fields__", getattr(base, "_fields", ())):
            yield name, []
        for name, value in vars(base).items():
            if name.startswith("_") and name != "__init__":
                continue
            if inspect.isfunction(value) and value.__module__.startswith("fastsb"):
                yield name, parameters(value)
            elif isinstance(value, property):
                yield name, []


def surface(package=fastsb):
    for name in package.__all__:
        value, path = getattr(package, name), f"{package.__name__}.{name}"
        yield path, parameters(value) if inspect.isfunction(value) else []
        if inspect.ismodule(value):
            yield from surface(value)
        elif inspect.isclass(value) and not HANDED_OUT.search(path):
            yield from ((f"{path}.{member}", words) for member, words in members(value))


def commands(parser):
    positional = [action.dest for action in parser._actions if not action.option_strings]
    flags = [
        flag + ("" if action.required else "=")
        for action in parser._actions
        for flag in action.option_strings
    ]
    yield parser.prog, [*positional, "*", *flags]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from commands(command)


def current():
    return dict(sorted({**dict(surface()), **dict(commands(_parser()))}.items()))


def accepts(new, old):
    """Whether every call that suited `old` suits `new`, with the same defaults. A required
    argument may gain one."""
    new = [word.partition("=")[0] if word.partition("=")[0] in old else word for word in new]
    ordered = next((i for i, word in enumerate(old) if word[0] == "*"), len(old))
    added = set(new) - set(old)
    kept = new[:ordered] == old[:ordered] and set(old) - {"*"} <= set(new)
    return kept and all("=" in word or word[0] == "*" for word in added)


def broken(now):
    recorded = json.loads(RECORD.read_text())
    return [
        name for name, old in recorded.items() if name not in now or not accepts(now[name], old)
    ]


def test_every_released_call_still_works():
    assert broken(current()) == []


def test_the_record_has_the_whole_surface():
    assert json.loads(RECORD.read_text()) == current()


@pytest.mark.parametrize(
    ("new", "fine"),
    [
        ("x y=1 w=0 * z=2 v=3", True),
        ("x y=1 z=2", True),
        ("x=None y=1 * z=2", True),
        ("x y=1 * z=2 v", False),
        ("x w=0 y=1 * z=2", False),
        ("x * y=1 z=2", False),
        ("x y=0 * z=2", False),
        ("x y=1", False),
    ],
)
def test_what_counts_as_a_break(new, fine):
    assert accepts(new.split(), ["x", "y=1", "*", "z=2"]) is fine


if __name__ == "__main__":
    if names := broken(current()):
        raise SystemExit(f"These changes would break callers: {', '.join(names)}")
    lines = (f"{json.dumps(name)}: {json.dumps(words)}" for name, words in current().items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
