"""Timing and printing that the benchmarks share."""

import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
from rich import box
from rich.console import Console
from rich.table import Table


class Timing(NamedTuple):
    result: Any
    seconds: float
    compile_seconds: float = 0.0
    megabytes: float = 0.0


def timed(
    function: Callable[[], Any], repeats: int = 3, clock: Callable[[], float] = time.perf_counter
) -> Timing:
    """The median of several runs."""
    seconds = []
    for _ in range(repeats):
        start = clock()
        result = jax.block_until_ready(function())
        seconds.append(clock() - start)
    return Timing(result, statistics.median(seconds))


def compiled(function: Callable[..., Any], *arguments: Any, repeats: int = 9) -> Timing:
    """Compiles apart, and reports XLA's own peak: arguments, results and temporaries."""
    arguments = jax.device_put(arguments)
    jax.clear_caches()
    start = time.perf_counter()
    executable = jax.jit(function).lower(*arguments).compile()
    compile_seconds = time.perf_counter() - start
    memory = executable.memory_analysis()
    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    jax.block_until_ready(executable(*arguments))
    result, seconds, *_ = timed(lambda: executable(*arguments), repeats)
    return Timing(result, seconds, compile_seconds, peak / 2**20)


def called(function: Callable[..., Any], *arguments: Any, repeats: int = 9) -> Timing:
    """Outside `jit`. The first call stands for the compilation, and memory is not measured."""
    arguments = jax.device_put(arguments)
    first = timed(lambda: function(*arguments), 1)
    return timed(lambda: function(*arguments), repeats)._replace(compile_seconds=first.seconds)


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def against(ours: Timing, work: str, peer: str, theirs: Timing, accuracy: str) -> list:
    """One row under `SPEED_COLUMNS`."""
    ratio = f"{theirs.seconds / ours.seconds:,.1f}x"
    costs = duration(ours.compile_seconds), f"{ours.megabytes:,.0f} MiB" if ours.megabytes else ""
    return [
        work,
        duration(ours.seconds),
        peer,
        duration(theirs.seconds),
        ratio,
        accuracy,
        *costs,
    ]


SPEED_COLUMNS = [
    "work",
    "time",
    "peer",
    "its time",
    "ratio",
    "accuracy",
    "compile",
    "memory",
]


def show(title: str, columns: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    table = Table(*columns, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(width=240, markup=False, highlight=False)
    console.print(title)
    console.print(table)
