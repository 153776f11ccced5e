"""Problems of average reward."""

import jax
import numpy as np

import confbound as cb
from tests import oracle, soak_average

MIXING = soak_average.KINDS[:3]


def endless(reward, initial):
    return cb.ConfMDP(reward, 1.0, initial, average=True)


def random_step(kind, seed):
    reward, initial, *pairs = jax.tree.map(lambda x: x[0], soak_average.steps(kind, seed, 1))
    return endless((reward - reward.mean()) / reward.std(), initial), *pairs


def gain(mdp, pair):
    return oracle.long_run(mdp.reward, mdp.initial, pair).gain


def chain(rows):
    """A pair with one action."""
    return cb.Pair(np.ones((len(rows), 1), np.asarray(rows).dtype), np.asarray(rows)[:, None])
