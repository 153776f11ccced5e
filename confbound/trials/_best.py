"""Finds the best of many candidates cheaply, and certifies that one on fresh trials.

The screening is successive halving (Karnin, Koren and Somekh, 2013): each stage spends an equal
part of the trials, and the worse half of the candidates leave. A candidate that is far behind the
leader leaves at once. None of that is trusted. The winner alone meets the current policy, on seeds
that the screening never saw, so its certificate needs no correction for the number of candidates.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from confbound.numerics import Certificate, as_count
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
from confbound.trials._run import Match, played_on
from confbound.trials._sequential import checked_settings, started
from confbound.trials._state import Settings

# A candidate is far behind if it trails by so many standard errors, and by as much as so many
# trials could make up.
_ERRORS_BEHIND, _TRIALS_BEHIND = 2.5, 2


@dataclasses.dataclass(frozen=True, eq=False)
class Best:
    """The result of `best`, whose docstring describes its fields."""

    index: int
    certificate: Certificate
    verdict: str
    trials: int
    interrupted: bool


def best(
    current: Trial,
    candidates: Sequence[Trial],
    *,
    budget: int,
    return_range: tuple[float, float],
    confidence: float = 0.95,
    seed: int = 0,
    margin: float = 0.0,
    screening: float = 0.7,
    progress: bool | None = None,
) -> Best:
    """Screens many candidates, and certifies the winner's gain on fresh trials.

    The certificate compares the winner with the current policy. That it beats the other candidates
    is likely, and not certified. Ctrl-C returns the leader, with what is certified of it so far.

    Args:
        current: A function `seed -> outcome`, as in `run`, like the options that are not listed.
        candidates: A list of such functions. They are screened on shared seeds.
        budget: The most trials in all. A pair counts as two.
        screening: The most of the budget that the screening may take, as a share.

    Returns:
        An object with these attributes:

        - `index`: that of the candidate which won the screening.
        - `certificate`, `verdict`: on its gain over the current policy.
        - `trials`: how many there were in all, of any policy.
        - `interrupted`: whether Ctrl-C cut the work short.

    Examples:
        >>> import numpy as np
        >>> import confbound as cb
        >>> def succeeding(chance):
        ...     return lambda seed: np.random.default_rng(seed).random() < chance
        >>> checkpoints = [succeeding(chance) for chance in (0.2, 0.5, 0.9, 0.6)]
        >>> found = cb.trials.best(succeeding(0.5), checkpoints, budget=400, return_range=(0, 1))
        >>> found.index, found.verdict
        (2, 'better')
    """
    sides = as_trials("current", [current]), as_trials("candidates", candidates)
    seed, count = checked_seed(seed), len(sides[1])
    settings = checked_settings(budget, return_range, confidence, margin, 1, False, False)
    if not 0 < screening < 1:
        raise ValueError(f"screening must be a share between 0 and 1, not {screening}.")
    to_screen = min(math.floor(screening * as_count("budget", budget)), budget - 2)
    if to_screen < count:
        raise ValueError(
            f"A budget of {budget:,} trials cannot screen {count:,} candidates even once each, and "
            "then test the winner. Raise it."
        )
    screen = _Screen(sides[1], seed, settings)
    with watched(progress) as watch:
        screen.run(to_screen, watch)
        test = started(settings._replace(budget=(budget - screen.spent) // 2), None)
        match = Match(sides[0], [sides[1][screen.leader]], seed, Purpose.CONFIRMING)
        found = played_on(test.init(), [], match, watch)
        trials = screen.spent + 2 * found.pairs
        return Best(screen.leader, found.certificate, found.verdict, trials, found.interrupted)
    # Ctrl-C ended the screening at once, so nothing is certified.
    start = started(settings, None).init()
    return Best(screen.leader, start.certificate, start.verdict, screen.spent, True)


class _Screen:
    """The candidates that are still in the race, and their outcomes `[seeds, candidates]`."""

    def __init__(self, candidates: list[Trial], seed: int, settings: Settings) -> None:
        self.candidates, self.seed, self.settings = candidates, seed, settings
        self.alive = np.arange(len(candidates))
        self.outcomes = np.zeros((0, len(candidates)))
        self.spent = 0

    @property
    def leader(self) -> int:
        """Returns the index of the candidate with the highest total so far."""
        return int(self.alive[self.outcomes.sum(0).argmax()])

    def run(self, budget: int, watch: Watch) -> None:
        """Spends at most `budget` trials, unless the user stops it sooner."""
        count = len(self.candidates)
        stages = math.ceil(math.log2(count))
        for stage in range(1, stages + 1):
            # However small the budget, everybody gets one trial.
            limit = max(count, budget * stage // stages)
            while 1 < len(self.alive) <= limit - self.spent and not watch.interrupted:
                watch.show(f"screening {len(self.alive)} candidates", self.spent, budget)
                self._try_all()
                self._drop_those_far_behind()
            ranking = np.argsort(-self.outcomes.sum(0), kind="stable")
            self._keep(ranking[: math.ceil(count / 2**stage)])

    def _try_all(self) -> None:
        """Gives each candidate in the race one more trial, all with the same seed."""
        (seed,) = seeds_of(self.seed, Purpose.SCREENING, len(self.outcomes), 1)
        least, greatest = self.settings.accepted
        outcomes = []
        for index in self.alive:
            name = f"candidates[{index}]"
            outcomes.append(outcome_of(name, self.candidates[index], seed))
            self.spent += 1
            if not least <= outcomes[-1] <= greatest:
                raise ValueError(f"{name}({seed}) is {outcomes[-1]:.9g}, {self.settings.outside}")
        self.outcomes = np.vstack([self.outcomes, outcomes])

    def _drop_those_far_behind(self) -> None:
        gaps = self.outcomes[:, self.outcomes.sum(0).argmax(), None] - self.outcomes
        least, greatest = self.settings.return_range
        noise = _ERRORS_BEHIND * gaps.std(0) * math.sqrt(len(gaps))
        self._keep(gaps.sum(0) <= noise + _TRIALS_BEHIND * (greatest - least))

    def _keep(self, chosen: np.ndarray) -> None:
        self.alive, self.outcomes = self.alive[chosen], self.outcomes[:, chosen]
