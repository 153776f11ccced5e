"""Whole commands, over a script that imports JAX and compiles the inverse of a 4×4 matrix."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.measure import duration, show, timed

PUMP = Path(__file__).parents[1] / "examples" / "pump"
BARE = "import jax; jax.jit(jax.numpy.linalg.inv)(jax.numpy.eye(4)).block_until_ready()"
COMMAND = "from confbound.cli import main; main()"
CERTIFY = (
    "certify today.csv filter.csv bearings.csv --discount 0.98 --current-policy run-to-failure.csv "
    "--policy service-early.csv --config filter --config bearings"
)
WORK = {
    "improve thermostat": ["improve", "thermostat"],
    "certify on the pump": CERTIFY.split(),
}


def run(script: str, arguments: list, cache: str) -> None:
    command = [sys.executable, "-c", script, *arguments]
    environment = os.environ | {"XDG_CACHE_HOME": cache}
    subprocess.run(command, cwd=PUMP, env=environment, capture_output=True, check=True)


def with_an_empty_cache(arguments: list) -> None:
    with tempfile.TemporaryDirectory() as cache:
        run(COMMAND, arguments, cache)


def main() -> None:
    rows = []
    for name, arguments in WORK.items():
        with tempfile.TemporaryDirectory() as cache:
            run(COMMAND, arguments, cache)
            bare = timed(partial(run, BARE, [], cache), 5).seconds
            later = timed(partial(run, COMMAND, arguments, cache), 5).seconds
        first = timed(partial(with_an_empty_cache, arguments)).seconds
        times = [f"{duration(seconds)}, {seconds / bare:.1f}x" for seconds in (first, later)]
        rows.append([name, duration(bare), *times])
    show(__doc__, ["command", "bare script", "first time", "later"], rows)


if __name__ == "__main__":
    main()
