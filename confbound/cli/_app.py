"""The commands, and what surrounds each: checked paths, float64 and plain error messages.

A command turns its options into a `Request`, asks the source that PROBLEM names for a `Report`,
writes that report's files, and prints it. Nothing that this module imports at the top may import
JAX, so that `--help` is quick and the compilation cache can be set up first.
"""

import inspect
import os
import re
import warnings
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from confbound.cli._cache import mend_cache
from confbound.cli._report import Report, render
from confbound.cli._request import FOR_TRIALS, Request
from confbound.cli._terminal import print_line, print_notice, stdout_kept_clear

BAD_INPUT, NOT_CERTIFIED, INTERRUPTED = 1, 3, 130

app = typer.Typer(
    help="Certify that a new policy or configuration improves an MDP, or search for one that does.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)


def _print_version(wanted: bool) -> None:
    """Prints the version and exits, if --version was given."""
    if wanted:
        from importlib import metadata

        print_line(f"confbound {metadata.version('confbound')}")
        raise typer.Exit


_VERSION = typer.Option(
    "--version", help="Show the version and exit.", callback=_print_version, is_eager=True
)


@app.callback()
def _before_any_command(version: Annotated[bool, _VERSION] = False) -> None:
    """Holds the options that need no command."""


def _add_command(name: str, text: str, *fields: str, **reworded: Any) -> None:
    """Adds a command whose options are these fields of `Request`, listed between spaces.

    A field that is `reworded` gets that declaration in place of its usual one.
    """

    def command(**options: Any) -> None:
        _run(name, Request(**options))

    # Typer reads the options from the signature, so the command gets one that is made of those
    # fields.
    known = dict(inspect.signature(Request).parameters)
    for field, option in reworded.items():
        kind = get_args(known[field].annotation)[0]
        known[field] = known[field].replace(annotation=Annotated[kind, option])
    taken = [known[field] for field in " ".join(fields).split()]
    command.__signature__ = inspect.Signature(taken)  # pyright: ignore[reportFunctionMemberAccess]
    app.command(name, help=text)(command)


_COMMON = (
    "problem discount average current_policy initial coordinates weights column horizon "
    "no_time_limit json plot"
)
_OF_LOGS = "ignore assume design fitted categorical"
_CANDIDATES = "policy configs saved"
_JUDGING = (
    "bound lookahead seed cost step_cost error shared_error unlisted "
    "return_range cost_range confidence train_rows current_config estimate " + _OF_LOGS
)
_add_command(
    "inspect",
    "Show the size, the return, the Lipschitz constants and the hypothesis of Metelli (2024).\n\n"
    "Of a log or a table of counts, show what it covers.",
    _COMMON,
    "seed features",
    _OF_LOGS,
)
_add_command(
    "certify",
    "Give each candidate an interval on its gain, and a verdict.\n\n"
    "Repeat --policy, --config and --saved to rank several candidates.\n"
    "The status is 3 unless one of them is certified to be better.",
    _COMMON,
    _CANDIDATES,
    _JUDGING,
)
_add_command(
    "improve",
    "Make certified updates until none is left.\n\n"
    "Ctrl-C keeps, prints and writes the updates certified so far.\n"
    "From a log, choose one policy on the early rows, and judge it on the rest.\n"
    "From a log with features, a random half chooses.\n"
    "If nothing is certified, no policy is written and the status is 3.",
    _COMMON,
    _JUDGING,
    "change max_updates config at_least at_most allowed deterministic max_changes output save",
    "features hidden",
)
_add_command(
    "tightness",
    "Set every bound against the true gain along a step.\n\n"
    "The step leads to one candidate, or else is the first update that improve would make.",
    _COMMON,
    _CANDIDATES,
    "bounds seed ignore",
)
_add_command(
    "trials",
    "Compare two policies from a table of real trials.\n\n"
    "Run it as often as you like while the table grows.\n"
    "The status is 3 unless the candidate is certified to be better, or within --margin.",
    "problem return_range budget current candidate margin confidence lower_is_better wins unpaired",
    "column ignore json plot",
    **FOR_TRIALS,
)


def _run(command: str, request: Request) -> None:
    """Runs one command from start to finish, and turns its outcome into an exit status."""
    try:
        _check_outputs(request)
        with warnings.catch_warnings(action="default", category=UserWarning):
            warnings.showwarning = lambda message, *_, **__: _show_warning(message)
            report = _build(command, request)
            written = [file.write() for file in report.files]
        render(report, as_json=request.json)
        if report.interrupted:
            raise KeyboardInterrupt
    except (ValueError, OSError, ImportError) as error:
        print_notice(f"Error: {_message(error)}")
        raise typer.Exit(BAD_INPUT) from None
    except KeyboardInterrupt:
        print_notice("Interrupted.")
        raise typer.Exit(INTERRUPTED) from None
    if not all(written):
        raise typer.Exit(BAD_INPUT)
    if report.uncertified:
        raise typer.Exit(NOT_CERTIFIED)


def _build(command: str, request: Request) -> Report:
    """Asks the source for the command's report. This is where JAX is first imported."""
    with stdout_kept_clear():
        _use_float64()
        if command == "trials":
            from confbound.cli._trials import trials

            return trials(request)
        from confbound.cli._sources import source_of

        return getattr(source_of(request), command)()


def _use_float64() -> None:
    """Turns on float64, and moves to the CPU if the default device may not have it."""
    import jax

    jax.config.update("jax_enable_x64", True)
    # Apple's Metal has no float64. A TPU only emulates it, and certificates count on IEEE rounding.
    if jax.default_backend() not in ("cpu", "gpu"):
        from jax.extend.backend import clear_backends

        # A default device would not do, since batches are split over `jax.devices()`.
        jax.config.update("jax_platforms", "cpu")
        clear_backends()


def _show_warning(message: Warning | str) -> None:
    """Prints a warning as one plain line, unless it is about a cache entry that can be mended."""
    if mend_cache(str(message)):
        return
    # Gymnasium colours its warnings.
    plain = re.sub(r"(?s)\A\x1b\[33m(WARN: .*)\x1b\[0m\Z", r"\1", str(message))
    print_notice(f"Warning: {plain}")


def _message(error: Exception) -> str:
    """Words an error for the user, without the error number of an `OSError`."""
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}."
    return str(error)


def _check_outputs(request: Request) -> None:
    """Raises now if an output file could not be written later, or would overwrite an input."""
    inputs = [path for path in request.inputs if os.path.exists(path)]
    for flag, path, endings in (
        ("--output", request.output, (".csv",)),
        ("--save", request.save, (".npz",)),
        ("--plot", request.plot, (".png", ".pdf", ".svg")),
    ):
        if path is None:
            continue
        if path.suffix.lower() not in endings:
            raise ValueError(f"{flag} {path}: the name must end in {' or '.join(endings)}.")
        # Two names can be one file, through a link or on a disk that ignores case.
        if path.exists() and any(map(path.samefile, inputs)):
            raise ValueError(f"{flag} {path} would overwrite an input. Choose another name.")
        if fault := _why_unwritable(path):
            raise ValueError(f"{flag} {path} cannot be written: {fault}.")


def _why_unwritable(path: Path) -> str | None:
    """Returns the reason why a file cannot be written at this path, or None if it can."""
    if not path.parent.is_dir():
        return f"there is no directory {path.parent}"
    if path.is_dir():
        return "it is a directory"
    if not all(os.access(place, os.W_OK) for place in (path.parent, path) if place.exists()):
        return "permission denied"
    return None
