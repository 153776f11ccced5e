"""The `confbound` command. Nothing imports JAX until a command runs, which keeps `--help` quick."""

import atexit
import gc
import os
import platform
from collections.abc import Sequence
from pathlib import Path

from confbound.cli._app import INTERRUPTED, app

__all__ = ["main"]

# JAX looks at every entry before it adds one, so a much larger cache would slow a first run.
_CACHE_BYTES = 2**24


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command line on `sys.argv`, or on the arguments given, and exits."""
    if arguments is None:
        _keep_compiled_code()
        # Importing and tracing make many objects that last, and few that need collecting.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    try:
        app(arguments, prog_name="confbound")
    except SystemExit as stop:
        if stop.code == INTERRUPTED and arguments is None:
            # Interrupted work runs on in its thread, and would crash an orderly exit.
            # The files are closed by now, and rich flushes whatever it prints.
            os._exit(INTERRUPTED)
        raise


def _keep_compiled_code() -> None:
    """Turns on JAX's cache, before JAX is imported. The user's own settings come first."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        try:
            caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            # A home folder may be shared with machines that cannot run this one's code.
            # JAX cannot trim a folder that was filled without a limit, as `confbound/NODE` may be.
            folder = caches / "confbound" / "compiled" / platform.node()
            # JAX runs what it finds there.
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except (OSError, RuntimeError):
            return
        if not os.access(folder, os.W_OK):
            return
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_CACHE_BYTES))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # On a CPU, XLA logs each load from the cache as an error, over its own tuning flags.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
