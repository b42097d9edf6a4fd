"""Records the names and arguments that a release's reference pages show.

At a release, run `make docs` and `python -m tests.compatibility.reference_pages build/site FILE`.

A signature is a list of words: `name` for a required argument, `name=` for an optional one, `*name`
or `**name` for the variadic ones, and `*` before the keywords. Defaults are not recorded.
"""

import argparse
import ast
import html
import json
import re
import sys
from pathlib import Path

from fastsb.cli._main import _parser


def plain_text(markup):
    return html.unescape(re.sub(r"<[^>]+>", "", markup)).strip()


def signature_words(text):
    """Parses a signature as a page prints it, such as `fit(model, *, epochs=10)`."""
    arguments = ast.parse(f"def {text}: ...").body[0].args
    arguments.defaults = [ast.Name("") for _ in arguments.defaults]
    arguments.kw_defaults = [default and ast.Name("") for default in arguments.kw_defaults]
    return [word for word in ast.unparse(arguments).split(", ") if word]


def documented_objects(page):
    """Yields each object's path with its signature, which is None if the page shows none."""
    _, *parts = re.split(r'<h\d id="(fastsb\.[\w.]+)" class="doc doc-heading">', page)
    for path, section in zip(parts[::2], parts[1::2], strict=True):
        shown = re.search(r'<div class="doc-signature.*?</div>', section, re.DOTALL)
        text = plain_text(shown[0]) if shown else ""
        yield path, signature_words(text) if re.match(r"\w+\(", text) else None
        if attributes := re.search(r"Attributes:.*?</ul>", section, re.DOTALL):
            for names in re.findall(r"<li.*?<code>(.*?)</code>", attributes[0], re.DOTALL):
                yield from ((f"{path}.{name}", None) for name in plain_text(names).split(", "))


def commands():
    """Returns each command's signature. A flag with choices also has a word for each of them."""
    (subparsers,) = (a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    signatures = {}
    for name, parser in subparsers.choices.items():
        positional, flags = [], []
        for action in parser._actions:
            optional = "" if action.required else "="
            if not action.option_strings:
                positional.append(f"argument{len(positional) + 1}{optional}")
            for flag in action.option_strings:
                flags += [flag + optional, *(f"{flag} {c}=" for c in action.choices or ())]
        signatures[name] = [*positional, "*", *flags]
    return signatures


def one_entry_a_line(entries):
    lines = (f"{json.dumps(name)}: {json.dumps(words)}" for name, words in sorted(entries.items()))
    return "{\n" + ",\n".join(lines) + "\n}"


if __name__ == "__main__":
    site, record = map(Path, sys.argv[1:])
    pages = (page.read_text("utf-8") for page in sorted(site.glob("reference/*.html")))
    objects = dict(entry for page in pages for entry in documented_objects(page))
    parts = f'"objects": {one_entry_a_line(objects)},\n"commands": {one_entry_a_line(commands())}'
    record.write_text("{\n" + parts + "\n}\n")
