"""What surrounds a Python loop of trials: their seeds, a progress bar, and a gentle Ctrl-C."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

Trial = Callable[[int], Any]
"""Runs one trial under the conditions that a seed stands for, and returns its outcome."""


class Purpose(IntEnum):
    """Each purpose has seeds of its own, so that its trials are fresh for all the others."""

    TESTING = 0
    SIMULATING = 1
    SCREENING = 2
    CONFIRMING = 3


def seeds_of(seed: int, purpose: Purpose, step: int, count: int) -> list[int]:
    """Returns independent seeds for one step. They have 31 bits, which every library accepts."""
    streams = (np.random.SeedSequence(seed, spawn_key=(purpose, step, i)) for i in range(count))
    return [int(stream.generate_state(1)[0]) >> 1 for stream in streams]


def checked_seed(seed: Any) -> int:
    """Returns the seed as an `int`, and raises unless it is a whole number from 0 up."""
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise ValueError(f"seed must be an integer, 0 or more, not {seed!r}.")
    return int(seed)


def as_trials(name: str, given: Any) -> list[Trial]:
    """Returns one function, or a sequence of them, as a list."""
    trials = list(given) if isinstance(given, Sequence) else [given]
    if not (trials and all(map(callable, trials))):
        raise ValueError(
            f"{name} must be a function from a seed to an outcome, or a list of them. "
            "trials.episode makes one from an environment and a policy."
        )
    return trials


def outcome_of(name: str, trial: Trial, seed: int) -> float:
    """Runs one trial, and checks that its outcome is one number."""
    outcome = trial(seed)
    array = np.asarray(outcome)
    if array.size != 1 or array.dtype.kind not in "biuf" or np.isnan(array):
        raise ValueError(f"{name}({seed}) must return one number, not {outcome!r:.50}.")
    return float(array.item())


class Watch:
    """Shows progress, and notes whether the user has asked to stop.

    Attributes:
        interrupted: Whether Ctrl-C has been pressed. The loop should stop after the current pair.
    """

    def __init__(self, bar: Progress) -> None:
        self.bar, self.task, self.interrupted = bar, bar.add_task(""), False

    def show(self, text: str, done: int, total: int) -> None:
        """Updates the progress bar."""
        self.bar.update(self.task, description=text, completed=done, total=total)

    def on_ctrl_c(self, *_: object) -> None:
        """Lets the pair finish at the first press, since one that is dropped counts as lost."""
        if self.interrupted:
            raise KeyboardInterrupt
        self.interrupted = True
        self.bar.console.print("Finishing this pair. Press Ctrl-C again to stop at once.")


@contextlib.contextmanager
def watched(progress: bool | None) -> Iterator[Watch]:
    """Runs a block behind a progress bar on stderr. Ctrl-C ends the block, and not the program."""
    console = Console(stderr=True)
    is_shown = console.is_terminal or console.is_jupyter if progress is None else progress
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    text = TextColumn("{task.description}", markup=False)
    # What the trials print goes where it would have gone.
    bar = Progress(*columns, text, console=console, disable=not is_shown, redirect_stdout=False)
    watch = Watch(bar)
    # Only the main thread may set a handler, and one that the user has set stays.
    is_ours = threading.current_thread() is threading.main_thread()
    is_ours &= signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if is_ours:
        signal.signal(signal.SIGINT, watch.on_ctrl_c)
    try:
        with bar if is_shown else contextlib.nullcontext():
            yield watch
    except KeyboardInterrupt:
        watch.interrupted = True
    finally:
        if is_ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)
