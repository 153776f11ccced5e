"""The terms of the theorems of Metelli (2024), sampled from a simulator.

Means are taken over the current pair's discounted occupancy. Each Lipschitz constant is estimated
by the largest Jacobian norm at some probed states, with the noise held fixed. Both pairs always get
the same noise, so that every difference between them vanishes with the size of the update. States
and actions are flat vectors here, and docs/theory.md defines the symbols.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from confbound import transport
from confbound.continuous._system._simulator import Simulator, discount_weights, norm
from confbound.continuous._theorems._estimates import Advantage, Estimate, geometric_tail
from confbound.continuous._theorems._flat import FlatSimulator
from confbound.continuous._theorems._slopes import Distance, Vector, apart, slope
from confbound.numerics import frozen, growth, largest, magnitude

States = Float[Array, "states n"]
Keys = PRNGKeyArray

_SINKHORN_ITERATIONS = 100


class Effort(eqx.Module):
    """Holds the checked options of `terms`, whose docstring describes them."""

    samples: int = eqx.field(static=True)
    horizon: int = eqx.field(static=True)
    probes: int = eqx.field(static=True)
    rollouts: int = eqx.field(static=True)
    critic: Callable[[PyTree], Any] | None
    states: PyTree | None

    @property
    def probes_of_each_kind(self) -> int:
        """Returns how many probed states come from each pair, and how many lie between them."""
        return min(math.ceil(self.probes / 3), self.samples)


class Survey:
    """Samples the terms for the update from `old` to `new`, each when it is first asked for.

    Attributes:
        occupancy: One state from each of `samples` episodes of the current pair.
        region: The states that are probed for Lipschitz constants.
        noise: For each state of the region, the keys of its `rollouts` draws of the noise.
    """

    def __init__(
        self, simulator: Simulator, old: PyTree, new: PyTree, effort: Effort, key: PRNGKeyArray
    ) -> None:
        self.simulator = simulator
        self.old = old
        self.new = new
        self.effort = effort
        occupancy_key, region_key, step_key, noise_key, self.start_key = jax.random.split(key, 5)
        self.flat = FlatSimulator(simulator, old, key)
        self.distance = self.flat.distance
        self.occupancy = self._visits(old, occupancy_key, effort.samples)
        self.region = self._region(region_key)
        self._keys = jax.random.split(step_key, effort.samples)
        self.noise = jax.random.split(noise_key, (len(self.region), effort.rollouts))

    @functools.cached_property
    def advantage(self) -> Advantage:
        """Estimates 𝔸, the candidate's mean advantage over the current pair."""
        return self.expected_advantage(self.new, self.new)

    def expected_advantage(self, actor: PyTree, mover: PyTree) -> Advantage:
        """Estimates the mean advantage of the policy of `actor` in the configuration of `mover`."""
        advantage = functools.partial(self._advantage, actor, mover)
        values, sizes, rounding = jax.vmap(advantage)(self.occupancy, self._keys)
        # The horizon biases the mean twice: it hides the states that come after it, and it cuts
        # each rollout short. A critic needs no rollouts.
        late_states = 2 * self.simulator.discount**self.effort.horizon * magnitude(values).mean()
        late_steps = 0 if self.effort.critic is not None else geometric_tail(sizes.mean(0))
        return Advantage(*Estimate.of(values), bias=late_states + late_steps + rounding.mean())

    @functools.cached_property
    def advantage_slope(self) -> Array:
        """Estimates ‖A‖_L, the Lipschitz constant of the advantage as a function of the state.

        For any critic w, with Bellman residuals e and e' under the current pair and the candidate,
        (1 - γ)Δ = μ·(e' - e) + (μ' - μ)·e'. The first term is 𝔸 as the critic sees it, so the
        slope that counts is that of e'. If w is the true value, then e = 0 and e' = A.
        """
        if self.effort.critic is not None:
            return self.residual_slope(self.new)
        return self._steepest_mean(lambda *where: self._advantage(self.new, self.new, *where)[0])

    def residual_slope(self, params: PyTree) -> Array:
        """Estimates the Lipschitz constant of the critic's Bellman residual under these params."""
        return self._steepest_mean(functools.partial(self._residual, params))

    @functools.cached_property
    def kernel_lipschitz(self) -> Array:
        """Estimates ℓ, the Lipschitz constant of the candidate's step from state to state."""

        def at(state: Vector, key: PRNGKeyArray) -> Array:
            return self._slope(
                lambda x: self.flat.step(self.new, self.new, x, key)[0], state, True, True
            )

        return self._largest_mean(at)

    @functools.cached_property
    def kernel_distance(self) -> Estimate:
        """Estimates D, the mean Wasserstein distance between the two pairs' next states."""

        def draws(state: Vector, _: PRNGKeyArray, key: PRNGKeyArray) -> list[Vector]:
            return [self.flat.step(x, x, state, key)[0] for x in (self.old, self.new)]

        return self._transport(draws, self.distance)

    @functools.cached_property
    def policy_distance(self) -> Estimate:
        """Estimates D_π, the mean Wasserstein distance between the two policies' actions."""

        def draws(state: Vector, _: PRNGKeyArray, key: PRNGKeyArray) -> list[Vector]:
            return [self.flat.act(x, state, key) for x in (self.old, self.new)]

        return self._transport(draws, None)

    @functools.cached_property
    def config_distance(self) -> Estimate:
        """Estimates D_p, which is D if both configurations get the current policy's action."""

        def draws(state: Vector, action_key: PRNGKeyArray, key: PRNGKeyArray) -> list[Vector]:
            action = self.flat.act(self.old, state, action_key)
            return [self.flat.react(x, state, action, key)[0] for x in (self.old, self.new)]

        return self._transport(draws, self.distance)

    def policy_lipschitz(self, params: PyTree) -> Array:
        """Estimates L_π, the Lipschitz constant of the policy of these params."""
        return self._largest_mean(
            lambda state, key: self._slope(
                lambda x: self.flat.act(params, x, key), state, True, False
            )
        )

    def config_lipschitz(self, params: PyTree) -> Array:
        """Estimates L_p, the Lipschitz constant of the next state in the state and the action.

        The distances between states and between actions are added, so it is the larger of the two
        partial constants. Both policies' actions are tried.
        """

        def at(state: Vector, keys: Keys) -> Array:
            def with_noise(action: Vector, key: PRNGKeyArray) -> Array:
                by_state = self._slope(
                    lambda x: self.flat.react(params, x, action, key)[0], state, True, True
                )
                by_action = self._slope(
                    lambda x: self.flat.react(params, state, x, key)[0], action, False, True
                )
                return jnp.stack([by_state, by_action])

            actions = jnp.stack([self.flat.act(x, state, keys[0]) for x in (self.old, self.new)])
            return jax.vmap(jax.vmap(with_noise, (None, 0)), (0, None))(actions, keys).mean(1)

        return largest(jax.vmap(at)(self.region, self.noise).ravel(), 0)

    @functools.cached_property
    def u_lipschitz(self) -> Array:
        """Estimates the Lipschitz constant of u(s, a, s') = r(s, a, s') + γv(s').

        It is the largest of the three partial constants. Both s and s' are taken from the region.
        """

        def at(state: Vector, following: Vector, keys: Keys) -> Array:
            action = self.flat.act(self.old, state, keys[0])

            def u(state: Vector, action: Vector, following: Vector) -> Array:
                later = jax.vmap(self._value, (None, 0))(following, keys).mean()
                return (
                    self.flat.pay(self.old, state, action, following)
                    + self.simulator.discount * later
                )

            points = state, action, following
            gradients = jax.grad(u, (0, 1, 2))(*points)
            distances = self.distance, None, self.distance
            return jnp.stack(list(map(slope, (x[None] for x in gradients), points, distances)))

        return largest(
            jax.vmap(at)(jnp.roll(self.region, 1, 0), self.region, self.noise).ravel(), 0
        )

    def _visits(self, params: PyTree, key: PRNGKeyArray, count: int) -> States:
        """Draws `count` independent states from the discounted occupancy of these params.

        Each comes from its own episode, which is stopped at a geometric time that starts from 0, or
        at the horizon.
        """
        params = frozen(params)

        def episode(key: PRNGKeyArray) -> Vector:
            time_key, path_key = jax.random.split(key)
            weights = discount_weights(self.simulator, self.effort.horizon)
            # One uniform draw is below γ^t with probability γ^t, which makes the stopping time
            # geometric.
            goes_on = jax.random.uniform(time_key, (), weights.dtype) < weights[1:]

            def step(state: Vector, now: tuple[Array, Array]) -> tuple[Vector, None]:
                following, _ = self.flat.advance(params, state, path_key, now[0])
                return jnp.where(now[1], following, state), None

            start = self.flat.start(params, path_key)
            return jax.lax.scan(step, start, (jnp.arange(len(goes_on)), goes_on))[0]

        return frozen(jax.vmap(episode)(jax.random.split(key, count)))

    def _region(self, key: PRNGKeyArray) -> States:
        """Returns the states to probe: both pairs' visits, points between, and the user's own."""
        visit_key, blend_key = jax.random.split(key)
        count = self.effort.probes_of_each_kind
        old, new = self.occupancy[:count], self._visits(self.new, visit_key, count)
        parts = [old, new, old + jax.random.uniform(blend_key, (count, 1), old.dtype) * (new - old)]
        if self.effort.states is not None:
            parts.append(jax.vmap(self.flat.flatten)(self.effort.states))
        if parts[-1].shape[1:] != old.shape[1:]:
            raise ValueError(f"states must be a batch of states, each with {old.shape[1]} numbers.")
        return jnp.concatenate(parts)

    def _advantage(
        self, actor: PyTree, mover: PyTree, state: Vector, key: PRNGKeyArray
    ) -> tuple[Array, Array, Array]:
        """Samples the advantage at a state, by one step of each pair and the current pair after it.

        Returns:
            The sample, the size of what each later step adds to it, and a bound on its rounding
            error.
        """
        step_key, later_key = jax.random.split(key)
        old, old_reward = self.flat.step(self.old, self.old, state, step_key)
        new, new_reward = self.flat.step(actor, mover, state, step_key)
        later = jax.vmap(self.rewards_from, (0, None))(jnp.stack([old, new]), later_key)
        # Subtracting step by step keeps a small gain from being lost in two large values.
        differences = self.simulator.discount * (later[1] - later[0])
        first, sizes = new_reward - old_reward, magnitude(differences)
        # As in paired episodes, each reward is allowed four roundings, which can be far more than
        # the gain if the rewards share a large constant. The weights and the sum round by the step.
        level = jnp.abs(old_reward) + jnp.abs(new_reward) + jnp.abs(later).sum()
        rounding = growth(4, self.simulator.reward_dtype).astype(level.dtype) * level
        rounding += growth(3 * len(sizes) + 8, level.dtype) * (jnp.abs(first) + sizes.sum())
        return first + differences.sum(), sizes, frozen(rounding)

    def _residual(self, params: PyTree, state: Vector, key: PRNGKeyArray) -> Array:
        """Samples the critic's Bellman residual r + γw(s') - w(s), under these params."""
        following, reward = self.flat.step(params, params, state, key)
        later, now = (self._value(x, key) for x in (following, state))
        return reward + self.simulator.discount * later - now

    def _steepest_mean(self, sample: Callable[[Vector, PRNGKeyArray], Array]) -> Array:
        """Returns the largest gradient norm in the region of a function's mean over the noise."""

        def at(state: Vector, keys: Keys) -> Array:
            mean = jax.vmap(jax.grad(sample), (None, 0))(state, keys).mean(0)
            return slope(mean[None], state, self.distance)

        return largest(jax.vmap(at)(self.region, self.noise), 0)

    def _value(self, state: Vector, key: PRNGKeyArray) -> Array:
        """Samples the current pair's value of a state, by one rollout or from the critic."""
        return self.rewards_from(state, key).sum()

    def rewards_from(self, state: Vector, key: PRNGKeyArray) -> Float[Array, " steps"]:
        """Returns the discounted rewards of a rollout of the current pair from this state.

        With a critic there is no rollout, and the only entry is the critic's value.
        """
        if self.effort.critic is not None:
            value = jnp.asarray(self.effort.critic(self.flat.unflatten(state)), state.dtype)
            if value.size != 1:
                raise ValueError(f"critic must return one number, not an array {value.shape}.")
            return value.reshape(1)
        step = functools.partial(self.flat.advance, self.old)
        times = jnp.arange(self.effort.horizon)
        rewards = jax.lax.scan(lambda x, time: step(x, key, time), state, times)[1]
        return discount_weights(self.simulator, self.effort.horizon) * rewards

    def _transport(self, draws: Callable[..., list[Vector]], distance: Distance) -> Estimate:
        """Estimates the mean over the occupancy of the Wasserstein distance between two draws.

        `draws(state, action_key, key)` gives one draw for each pair. Matching those that share
        their noise is one transport plan, which is cheap to evaluate at every state. At some of the
        states, Sinkhorn's plan between two clouds of draws shows what share of that cost is really
        needed.
        """
        measure = functools.partial(apart, distance)

        def matched(state: Vector, key: PRNGKeyArray) -> Array:
            return measure(*draws(state, *jax.random.split(key)))

        def clouds(state: Vector, keys: Keys) -> tuple[Array, Array]:
            old, new = jax.vmap(draws, (None, None, 0))(state, jax.random.split(keys[0])[0], keys)
            points = jnp.concatenate([old, new])
            costs = jax.vmap(jax.vmap(measure, (None, 0)), (0, None))(points, points)
            signed = jnp.repeat(jnp.array([1, -1], costs.dtype), len(keys)) / len(keys)
            planned = transport.bracket(signed[None], costs, _SINKHORN_ITERATIONS).upper[0]
            in_step = jax.vmap(measure)(old, new).mean()
            return jnp.where(planned < in_step, planned, in_step), in_step

        whole = Estimate.of(jax.vmap(matched)(self.occupancy, self._keys))
        count = self.effort.probes_of_each_kind
        needed, in_step = jax.vmap(clouds)(self.occupancy[:count], self.noise[:count])
        moves = in_step.mean() > 0
        unit = jnp.where(moves, in_step.mean(), 1)
        share = jnp.where(moves, needed.mean() / unit, 1)
        # This is the delta method, for a ratio of means and then for a product.
        share_error = Estimate.of(needed - share * in_step).error / unit
        errors = jnp.stack([share * whole.error, share_error * whole.mean])
        return Estimate(share * whole.mean, norm(errors))

    def _largest_mean(self, at: Callable[[Vector, PRNGKeyArray], Array]) -> Array:
        """Returns the largest over the region of the mean over the noise of `at(state, key)`.

        For a Lipschitz constant in Wasserstein distance, each Jacobian's norm must be taken before
        that mean.
        """
        return largest(jax.vmap(jax.vmap(at, (None, 0)))(self.region, self.noise).mean(1), 0)

    def _slope(
        self, function: Callable[[Vector], Vector], point: Vector, of_state: bool, to_state: bool
    ) -> Array:
        """Returns the operator norm of a function's Jacobian at a point.

        `of_state` and `to_state` say whether its input and its output are states, which have the
        system's distance. Actions have the Euclidean one.
        """
        jacobian, image = jax.jacfwd(lambda x: (function(x),) * 2, has_aux=True)(point)
        distances = [self.distance if is_state else None for is_state in (of_state, to_state)]
        return slope(jacobian, point, distances[0], image, distances[1])
