"""A search for the world in which a change does worst."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from confbound.model import (
    Config,
    ConfMDP,
    Pair,
    Sparse,
    absorbing,
    as_sparse,
    check_pair,
    outcome_rewards,
    weights,
    with_weights,
)
from confbound.numerics import as_limit, is_traced
from confbound.robust._cheapest import Rows
from confbound.robust._outcome import Outcome, Task
from confbound.robust._search_space import SearchSpace, Table, search_space
from confbound.robust._uncertainty import Uncertainty, check_limits, check_shapes
from confbound.values import Evaluation, conform_step

_MAX_TRANSITIONS = 2**23
_STEP_SIZES = 0.5 ** np.arange(12)
# The search ends once a step adds less than this share to the loss.
_TOLERANCE = 1e-5


class World(NamedTuple):
    """One world that the uncertainty allows, in NumPy's float64.

    Attributes:
        current: Its configuration under the current pair. It is dense, unless outcomes have
            rewards of their own: then it is `Sparse`, and reaches only the states in its slots.
        candidate: Its configuration under the candidate.
        gain: J(candidate) - J(current) in it.
        loss: How much gain each row's error takes away. These add up to the model's gain less
            `gain`, and the largest are the rows that matter most.
    """

    current: Float[np.ndarray, "S A S"] | Sparse
    candidate: Float[np.ndarray, "S A S"] | Sparse
    gain: float
    loss: Float[np.ndarray, "S A"]


def worst_world(
    current: Evaluation, candidate: Pair, *, uncertainty: Uncertainty, max_iterations: int = 50
) -> World:
    """The world with the least gain that a local search finds, by Frank-Wolfe from the model.

    The true least gain lies between `certify(...).lower` and this one. So a negative gain shows
    that the change can do harm, while a positive one proves nothing. The search keeps to worlds
    in which episodes end. It does not run under `jit`, and S·A·S may be at most 2²³.

    >>> import confbound as cb
    >>> mdp = cb.ConfMDP(reward=[0.0, 1.0], discount=0.5, initial=[1.0, 0.0])
    >>> config = [[[1.0, 0.0], [0.5, 0.5]], [[0.0, 1.0], [0.0, 1.0]]]
    >>> stay = cb.evaluate(mdp, cb.Pair([0, 0], config))
    >>> error = cb.robust.Uncertainty(relative=0.2)
    >>> world = cb.robust.worst_world(stay, cb.Pair([1, 0], config), uncertainty=error)
    >>> world.current[0, 1].round(2).tolist(), round(world.gain, 3)
    ([0.6, 0.4], 0.571)
    """
    max_iterations = as_limit("max_iterations", max_iterations)
    mdp, old, new = _checked_pairs(current, candidate, uncertainty)
    space = search_space(mdp, old.config, new.config, uncertainty)
    search = _Search(space, Task.of(mdp, old), Task.of(mdp, new))
    start = trial = search.at(space.sets.centre)
    if np.isnan(start.gain):
        raise ValueError("An episode may never end in the allowed world nearest to the model.")
    for _ in range(max_iterations):
        last, trial = trial, search.step(trial)
        if last.gain - trial.gain <= _TOLERANCE * (start.gain - trial.gain):
            break
    before, after = space.configs(trial.point)
    return World(
        _like(old.config, before), _like(new.config, after), trial.gain, search.loss(trial)
    )


class _Trial(NamedTuple):
    point: Rows
    before: Outcome
    after: Outcome

    @property
    def gain(self) -> float:
        return self.after.expected_return - self.before.expected_return


class _Search(NamedTuple):
    space: SearchSpace
    before: Task
    after: Task

    def at(self, point: Rows) -> _Trial:
        config, new_config = self.space.configs(point)
        return _Trial(point, self.before.outcome(config), self.after.outcome(new_config))

    def step(self, trial: _Trial) -> _Trial:
        """Halves the step for as long as that helps, or until it first does."""
        slope = self.space.slope(-trial.before.slope, trial.after.slope)
        move = self.space.downhill(trial.point, slope)
        best = trial
        for size in _STEP_SIZES if move.any() else ():
            shorter = self.at(trial.point + size * move)
            if shorter.gain < best.gain:
                best = shorter
            elif best is not trial:
                break
        return best

    def loss(self, trial: _Trial) -> Float[np.ndarray, "S A"]:
        config, new_config = self.space.configs(trial.point)
        before = _effects(self.before, self.space.before, config, trial.before)
        after = _effects(self.after, self.space.after, new_config, trial.after)
        return before - after


def _effects(task: Task, model: Table, world: Table, met: Outcome) -> Float[np.ndarray, "S A"]:
    """The performance difference between the world and the model, row by row."""
    expected = task.outcome(model)
    error = world - model * expected.solved[:, None, None]
    return met.visits * (error * expected.worth).sum(-1)


def _checked_pairs(
    current: Evaluation, candidate: Pair, uncertainty: Uncertainty
) -> tuple[ConfMDP, Pair, Pair]:
    current, candidate = conform_step(current, candidate, "candidate")
    if is_traced((current, candidate, uncertainty)):
        raise ValueError("worst_world searches in NumPy, so it cannot run under jit, vmap or grad.")
    mdp = current.mdp
    states, actions = current.q.shape
    if states * actions * states > _MAX_TRANSITIONS:
        raise ValueError(
            f"The search for the worst world is too large: {states:,} × {actions} × {states:,} "
            f"transitions, and the limit is {_MAX_TRANSITIONS:,}."
        )
    check_pair(mdp, candidate, "candidate")
    check_shapes(uncertainty, weights(current.pair.config).shape)
    check_limits(uncertainty, mdp)
    old = absorbing(mdp, current.pair)
    new = absorbing(mdp, candidate)
    if outcome_rewards(old.config) is None and outcome_rewards(new.config) is None:
        return mdp, old, new
    before, after = (as_sparse(pair.config, paid=True) for pair in (old, new))
    if uncertainty.wasserstein is not None or not np.array_equal(
        before.next_state, after.next_state
    ):
        raise ValueError(
            "With Sparse.reward, the search moves probability between slots. So both pairs must "
            "have the same next_state, and the error cannot be a Wasserstein radius."
        )
    return mdp, Pair(old.policy, before), Pair(new.policy, after)


def _like(config: Config, probabilities: Any) -> Any:
    return probabilities if outcome_rewards(config) is None else with_weights(config, probabilities)
