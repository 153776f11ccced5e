"""The `confbound` command. Nothing imports JAX until a command runs, which keeps `--help` quick."""

from collections.abc import Sequence

from confbound.cli._app import app

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command line on `sys.argv`, or on the arguments given, and exits."""
    app(arguments, prog_name="confbound")
