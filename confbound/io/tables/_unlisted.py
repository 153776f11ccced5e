"""The transitions that a table leaves out. A world that makes them needs their rewards."""

import math
import numbers
from typing import Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from confbound.io.assembly import ROW, TRANSITION, Source
from confbound.model import ConfMDP, Problem, TransitionReward, dense, live_states

Unlisted = Literal["impossible", "same-reward"] | float

_CHOICES = (
    '"impossible" if the table lists all that can happen, with a count of 0 where it has not; '
    '"same-reward" if they pay what the other rows of their state and action pay; or the reward '
    "that they all pay (their cost, in a table of costs)"
)


def check_unlisted(source: Source, unlisted: Unlisted | None, terminal: np.ndarray) -> None:
    entries = source.entries[~source.entries["added"]]
    if unlisted is None:
        if (entries.drop_duplicates(TRANSITION).groupby(ROW).size() < len(source.states)).any():
            raise ValueError(
                f"{source.origin} leaves out some transitions, which may only not have been seen "
                f"yet. Give unlisted (--unlisted on the command line): {_CHOICES}."
            )
        return
    if unlisted == "impossible":
        return
    if unlisted != "same-reward" and not (_is_number(unlisted) and math.isfinite(float(unlisted))):
        raise ValueError(f"unlisted cannot be {unlisted!r}. Give {_CHOICES}.")
    if (stopped := terminal[entries["state"]]).any():
        raise ValueError(
            f"{source.place(int(stopped.argmax()))}: nothing is earned from this state on, but an "
            "unlisted transition could change that. If episodes end there, delete its rows, and "
            "mark those that enter it as terminated."
        )
    differs = (entries["reward"] != entries.groupby(ROW)["reward"].transform("first")).to_numpy()
    if unlisted == "same-reward" and differs.any():
        raise ValueError(
            f"{source.place(int(differs.argmax()))}: the reward depends on the next state, so "
            '"same-reward" does not say what an unlisted transition pays.'
        )


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def paying_for_unlisted(mdp: ConfMDP, unlisted: Unlisted | None, listed: np.ndarray) -> ConfMDP:
    """Unless it is given a number, the loader's own filler is right or is never paid."""
    if unlisted is None or isinstance(unlisted, str):
        return mdp
    if isinstance(mdp.reward, TransitionReward):
        rest = jnp.full_like(mdp.reward.elsewhere, unlisted)
        return eqx.tree_at(lambda mdp: mdp.reward.elsewhere, mdp, rest)
    return eqx.tree_at(
        lambda mdp: mdp.reward, mdp, jnp.where(listed, np.asarray(mdp.reward), unlisted)
    )


def guessed_rewards(problem: Problem) -> np.ndarray:
    """Marks the rows `[S, A]` of a loaded problem that pay a filler for some successor.

    The filler is the middle of the row's rewards, which is a guess unless they are all the same.
    """
    reward = problem.mdp.reward
    if isinstance(reward, TransitionReward):
        table = np.concatenate([reward.reward, reward.elsewhere[..., None]], -1)
        unused = np.arange(table.shape[-1]) == table.shape[-1] - 1
    elif not callable(reward) and reward.ndim == 3:
        table = np.asarray(reward)
        unused = np.asarray(dense(problem.pair.config)) == 0
    else:
        return np.zeros(problem.pair.policy.shape, bool)
    least, most = table.min(-1, keepdims=True), table.max(-1, keepdims=True)
    guessed = unused & (least < most) & (table == least / 2 + most / 2)
    return guessed.any(-1) & np.asarray(live_states(problem.mdp))[:, None]
