"""The `fastsb` command."""

from fastsb.cli._main import main
