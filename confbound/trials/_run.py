"""Plays two Python functions against each other, until a sequential test has its answer.

Both trials of a pair get the same seed. A pair that was started may not be dropped or run again,
since it may have been stopped for going badly. So before each pair, the saved file gets the state
in which that pair is lost. Whatever then ends the process, the file is safe to go on from.
"""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from confbound.numerics import Certificate, as_array, as_count
from confbound.trials._files import read, write
from confbound.trials._playing import (
    Purpose,
    Trial,
    Watch,
    as_trials,
    checked_seed,
    outcome_of,
    seeds_of,
    watched,
)
from confbound.trials._sequential import Sequential, check_same, checked_settings, started
from confbound.trials._state import Settings, State, voided

Trials = Trial | Sequence[Trial]
Step = tuple[Any, list[Any]]
"""One step's outcomes and the arrays of its certificate, as plain numbers that JSON can hold."""


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """The result of `run`, whose docstring describes its fields."""

    certificate: Certificate
    verdict: str
    pairs: int
    outcomes: np.ndarray = dataclasses.field(repr=False)
    history: Certificate = dataclasses.field(repr=False)
    interrupted: bool


class Match(NamedTuple):
    """Each side's function for each task, and where their seeds come from."""

    current: list[Trial]
    candidate: list[Trial]
    seed: int
    purpose: Purpose
    prefix: str = ""

    def play(self, step: int) -> list[list[float]]:
        """Runs one pair of each task, and returns the outcomes `[2, tasks]`."""
        seeds = seeds_of(self.seed, self.purpose, step, len(self.current))
        names = f"{self.prefix}current", f"{self.prefix}candidate"
        pairs = [
            (outcome_of(names[0], old, seed), outcome_of(names[1], new, seed))
            for old, new, seed in zip(self.current, self.candidate, seeds, strict=True)
        ]
        return np.transpose(pairs).tolist()


def run(
    current: Trials,
    candidate: Trials,
    *,
    budget: int,
    return_range: tuple[float, float] | None = None,
    confidence: float = 0.95,
    seed: int = 0,
    margin: float = 0.0,
    wins: bool = False,
    simulator: tuple[Trials, Trials] | None = None,
    simulations: int = 10_000,
    stop_early: bool = True,
    save: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool | None = None,
) -> Run:
    """Runs pairs of trials until the verdict is clear, or the budget is spent.

    Ctrl-C lets the current pair finish, and returns what has been found so far.

    Args:
        current: A function `seed -> outcome`, or a list with one for each task. It should draw the
            trial's conditions from the seed. Nothing may carry over from one call to the next.
        candidate: The same for the candidate. Both trials of a pair get the same seed.
        budget: The most pairs to run. It is as in `sequential`, like `return_range`, `confidence`,
            `margin` and `wins`.
        seed: Gives the trials' seeds. Use another if an earlier run helped to shape the candidate.
        simulator: Cheap stand-ins `(current, candidate)`, which are given the real trials' seeds.
            The more alike their outcomes, the fewer real trials it takes. They may be biased.
        simulations: How many more pairs to simulate first, to learn the simulator's own gain.
        stop_early: Turn this off to spend the whole budget, for the tightest interval.
        save: A new JSON file, which is written at every pair.
        resume: Goes on with the unfinished run in that file. Both policies must be unchanged. A
            pair that a crash left unfinished counts as the worst case for each end.
        progress: Whether to show a progress bar. By default, only a terminal or notebook gets one.

    Returns:
        An object with these attributes:

        - `certificate`, `verdict`, `pairs`: as those of the last `State`.
        - `outcomes`: `[2, pairs]` or `[2, rounds, tasks]`, with NaN for a pair lost in a crash.
        - `history`: a batch with the certificate after each step, which `plot.trials` draws.
        - `interrupted`: whether Ctrl-C cut the run short.

    Examples:
        >>> import numpy as np
        >>> import confbound as cb
        >>> def succeeding(chance):
        ...     return lambda seed: np.random.default_rng(seed).random() < chance
        >>> found = cb.trials.run(succeeding(0.4), succeeding(0.8), budget=100, return_range=(0, 1))
        >>> found.verdict, found.pairs < 30
        ('better', True)
    """
    match = _match(current, candidate, checked_seed(seed))
    tasks, has_simulator = len(match.current), simulator is not None
    settings = checked_settings(
        budget, return_range, confidence, margin, tasks, wins, has_simulator
    )
    stand_in = None
    if simulator is not None:
        if not isinstance(simulator, Sequence) or len(simulator) != 2:
            raise ValueError("simulator must be two functions of a seed: (current, candidate).")
        stand_in = _match(*simulator, match.seed, "the simulator's ", tasks)
    rounds = -(-as_count("simulations", simulations) // tasks)
    if resume and save is None:
        raise ValueError("resume needs save, the file to go on from.")
    if save is not None and os.path.exists(save) and not resume:
        raise ValueError(
            f"{save} exists. To go on with its run, give resume=True, but only if both policies "
            "are unchanged. For another run, name another file."
        )
    with watched(progress) as watch:
        if save is not None and resume:
            state, steps = _resumed(save, settings, match.seed, stop_early)
        else:
            simulated = None if stand_in is None else _simulated(stand_in, rounds, watch)
            state, steps = started(settings, simulated).init(), []
        return played_on(state, steps, match, watch, stand_in, stop_early, save)
    # Ctrl-C came before there was a test to report on.
    raise KeyboardInterrupt


def played_on(
    state: State,
    steps: list[Step],
    match: Match,
    watch: Watch,
    stand_in: Match | None = None,
    stop_early: bool = True,
    save: str | os.PathLike[str] | None = None,
) -> Run:
    """Plays on from a state until the test is over or the user stops it."""
    test, settings = Sequential(state), state._settings

    def after(state: State, outcomes: Any, simulated: Any) -> tuple[State, Step]:
        state, certificate = test.step(state, *outcomes, simulated=simulated)
        return state, (outcomes, [x.item() for x in jax.tree.leaves(certificate)])

    def keep(state: State, steps: list[Step]) -> None:
        if save is not None:
            write(save, state, seed=match.seed, steps=steps)

    try:
        while True:
            lower, upper = float(state.certificate.lower), float(state.certificate.upper)
            words = f"{state.verdict}: from {lower:.3g} to {upper:.3g}"
            watch.show(words, len(steps) * settings.tasks, settings.budget)
            if watch.interrupted or _is_finished(state, stop_early):
                break
            simulated = None if stand_in is None else stand_in.play(len(steps))
            if save is not None:
                if_lost, step = after(state, [[None] * settings.tasks] * 2, simulated)
                keep(if_lost, [*steps, step])
            outcomes = match.play(len(steps))
            try:
                state, step = after(state, outcomes, simulated)
            except ValueError:
                # The range is false, so the pair must not pass for one that was merely lost.
                keep(voided(state), steps)
                raise
            steps.append(step)
        keep(state, steps)
    except KeyboardInterrupt:
        watch.interrupted = True
    return _as_run(state, steps, watch.interrupted)


def _is_finished(state: State, stop_early: bool) -> bool:
    """Says whether a run should take no more pairs."""
    is_spent = int(state.pairs) + state._settings.tasks > state._settings.budget
    return is_spent or bool(state.is_over if stop_early else not state.certificate.applies)


def _match(current: Any, candidate: Any, seed: int, prefix: str = "", tasks: int = 0) -> Match:
    """Checks both sides' functions. If `tasks` is given, they must be for so many."""
    sides = as_trials(f"{prefix}current", current), as_trials(f"{prefix}candidate", candidate)
    if any(len(side) != (tasks or len(sides[0])) for side in sides):
        raise ValueError(f"{prefix}current and candidate must have one function for each task.")
    return Match(*sides, seed, Purpose.TESTING, prefix)


def _simulated(stand_in: Match, rounds: int, watch: Watch) -> np.ndarray:
    """Simulates pairs `[2, rounds, tasks]`, on seeds that are drawn just as the real ones are."""
    outcomes = []
    for step in range(rounds):
        if watch.interrupted:
            raise KeyboardInterrupt
        watch.show("simulating", step, rounds)
        outcomes.append(stand_in._replace(purpose=Purpose.SIMULATING).play(step))
    return np.swapaxes(outcomes, 0, 1)


def _resumed(
    path: str | os.PathLike[str], settings: Settings, seed: int, stop_early: bool
) -> tuple[State, list[Step]]:
    """Reads a run that was saved, and checks that it is this one."""
    state, notes = read(path)
    check_same(settings, state._settings)
    if notes.get("seed") != seed:
        raise ValueError(f"{path} was not written by trials.run with seed={seed}.")
    # A script that always resumes would otherwise give a new candidate the old one's certificate.
    if _is_finished(state, stop_early):
        raise ValueError(
            f"The run in {path} is over, with {state.certificate}, which trials.load reads. For "
            "another run, name another file, and leave out resume."
        )
    return state, notes["steps"]


def _as_run(state: State, steps: list[Step], interrupted: bool) -> Run:
    """Collects the steps' outcomes and certificates in arrays."""
    last, structure = jax.tree.flatten(state.certificate)
    history = structure.unflatten(
        as_array("history", np.array([arrays[i] for _, arrays in steps], x.dtype))
        for i, x in enumerate(last)
    )
    tasks = state._settings.tasks
    outcomes = np.array([x for x, _ in steps], float).reshape(-1, 2, tasks).swapaxes(0, 1)
    outcomes = outcomes[..., 0] if tasks == 1 else outcomes
    return Run(state.certificate, state.verdict, int(state.pairs), outcomes, history, interrupted)
