"""What a user can declare when a log looks faulty, or leaves a doubt, and is sound after all."""

from collections.abc import Iterable

ASSUMPTIONS = {
    "in-order": "the rows are in the order in which their actions were taken",
    "independent": "each episode begins afresh, independently of the others",
    "no-resets": "every row is a real step, and none only resets the environment",
    "markov": "the state holds all of the past that bears on a step's outcome",
    "unbroken": "the rows are one unbroken trajectory",
    "unfiltered": "no episode was left out for what happened in it",
    "propensities": "the probabilities are the logging policy's own, for the actions as logged",
}
Assume = str | Iterable[str]


def assumptions(given: Assume) -> frozenset[str]:
    """Checks the names that a user gave as `assume`."""
    names = frozenset([given] if isinstance(given, str) else given)
    for unknown in names - ASSUMPTIONS.keys():
        raise ValueError(f"assume has {unknown!r}, which is not one of {', '.join(ASSUMPTIONS)}.")
    return names


def how_to_assume(name: str) -> str:
    """The last sentence of an error that this assumption would lift, without its full stop."""
    return f"If you know that {ASSUMPTIONS[name]}, say assume={name!r} (--assume {name})"
