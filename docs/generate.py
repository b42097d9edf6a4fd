"""Rewrites the commands' page and the tutorial's figures: python -m docs.generate"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.formatting import table
from fastsb._files import write_atomically
from fastsb.cli._main import _parser

DOCS = Path(__file__).parent
COMMANDS = DOCS / "reference/commands.md"
# For the shell blocks, so that they find this environment's `fastsb` command.
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


def _row(action: argparse.Action) -> list[str]:
    value = action.metavar or "{" + ",".join(action.choices or [action.dest.upper()]) + "}"
    values = {0: "", "+": f" {value} ..."}.get(action.nargs, f" {value}")
    name = f"`{(', '.join(action.option_strings) + values).strip()}`"
    meaning = action.help % vars(action)
    return [name + " (required)" * bool(action.required and action.option_strings), meaning]


def commands_page() -> str:
    (commands,) = (a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    parts = ["<!-- Written by python -m docs.generate, from the parser. -->", "# Commands"]
    for listed in commands._choices_actions:
        parts += [f"## fastsb {listed.dest}", f"{listed.help[0].upper()}{listed.help[1:]}."]
        if rows := [_row(a) for a in commands.choices[listed.dest]._actions if a.dest != "help"]:
            parts.append(table(["Argument", "Meaning"], rows))
    return "\n\n".join(parts) + "\n"


def page_script(page: Path) -> str:
    """A Python program that runs a page's Python and shell blocks in order.

    The `make` targets build and test the checkout, so they are only planned.
    """
    script = ["import subprocess as _subprocess"]
    for language, code in re.findall(r"```(\w*)\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        shell = re.sub(r"(?m)^make ", f"make --dry-run -C '{DOCS.parent}' ", code)
        in_shell = f"_subprocess.run(['sh', '-ec', {shell!r}], check=True)"
        script.append({"python": code, "sh": in_shell}[language])
    return "\n".join(script)


if __name__ == "__main__":
    write_atomically(COMMANDS, commands_page().encode())
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-c", page_script(DOCS / "tutorial.md")]
        subprocess.run(command, cwd=scratch, env=os.environ | {"PATH": PATH}, check=True)
        for figure in Path(scratch).glob("*.png"):
            shutil.copy(figure, DOCS / "images")
