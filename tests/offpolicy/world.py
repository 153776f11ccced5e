"""A problem so small that every episode can be listed, and the formulas in plain NumPy."""

import itertools

import jax.numpy as jnp
import numpy as np
from scipy.optimize import brentq
from scipy.special import logsumexp

import confbound as cb

# In quarters, so that a log can hold every episode in its exact proportion. Action 2 is never
# taken in state 1. Action 0 ends the episode, and the others toss a coin for the next state.
LOGGER = np.array([[0.25, 0.25, 0.5], [0.5, 0.5, 0.0]])
REWARD = np.array([[0.5, -1.0, 1.0], [0.0, 0.75, 0.25]])
RANGE = (-2.0, 2.0)


def table(logits, state):
    return logits[state]


def logits_of(chances):
    return jnp.log(jnp.asarray(chances))


def value(chances, discount, steps, reward=REWARD):
    values = np.zeros(2)
    for _ in range(steps):
        values = (chances * (reward + discount * values.mean() * np.array([0, 1, 1]))).sum(1)
    return values.mean()


def every_episode(steps, is_cut=lambda rows: False):
    """Lists of (state, action, terminated), each as often as its chance deserves."""

    def continuations(rows):
        for state, action in itertools.product(range(2), range(3)):
            ends = action == 0 or len(rows) + 1 == steps
            longer = [*rows, (state, action, ends)]
            copies = int(4 * LOGGER[state, action])
            if ends or is_cut(longer):
                yield from [longer] * (copies * 8 ** (steps - len(longer)))
            else:
                yield from list(continuations(longer)) * copies

    return list(continuations([]))


def columns(episodes):
    state, action, terminated = np.array([row for rows in episodes for row in rows]).T
    episode = np.repeat(np.arange(len(episodes)), list(map(len, episodes)))
    return state, action, episode, terminated


def dataset(episodes, every=False, single=False):
    state, action, episode, terminated = columns(episodes)
    chances = LOGGER[state] if every else LOGGER[state, action]
    structure = {} if single else {"episode": episode, "terminated": terminated}
    return cb.offpolicy.Dataset(state, action, REWARD[state, action], chances, **structure)


def paired_samples(rows, chances, discount):
    """X and Y of one episode, step by step."""
    least, greatest = floor, ceiling = low, high = RANGE
    weight, earned = 1.0, 0.0
    for step, (state, action, terminated) in enumerate(rows):
        weight *= chances[state, action] / LOGGER[state, action]
        earned += discount**step * REWARD[state, action]
        left = 0 if terminated else discount ** (step + 1)
        new_floor = max(floor, earned + left * least)
        new_ceiling = min(ceiling, earned + left * greatest)
        low += weight * (new_floor - floor)
        high -= weight * (ceiling - new_ceiling)
        floor, ceiling = new_floor, new_ceiling
    return low - ceiling, high - floor


def betting_bound(samples, reach, failure):
    """The mean against which the mixture of bets just reaches 1/δ."""
    bets = 0.99 / 2.0 ** np.arange(15)
    prior = 1 / (np.arange(1, 16) * np.arange(2, 17))
    won = np.log1p(np.outer(bets, samples) / reach).sum(1) + np.log(prior / prior.sum())

    def surplus(mean):
        return logsumexp(won - len(samples) * np.log1p(bets * mean / reach)) + np.log(failure)

    return brentq(surplus, -reach, reach, xtol=1e-13)
