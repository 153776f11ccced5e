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
from confbound.continuous._system._simulator import Simulator, norm
from confbound.continuous._theorems._estimates import BiasedEstimate, Estimate, geometric_tail
from confbound.continuous._theorems._flat import FlatSimulator
from confbound.continuous._theorems._slopes import Distance, Vector, apart, length, slope
from confbound.continuous._theorems._values import Values
from confbound.continuous._theorems._visits import States, Visits
from confbound.numerics import finite_or_zero, frozen, largest

Keys = PRNGKeyArray

_SINKHORN_ITERATIONS = 100
# Slopes are probed at this many actions, from the current policy's to the candidate's.
_PROBED_ACTIONS = 5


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
        late_keys = jax.random.split(jax.random.fold_in(key, 5), effort.probes_of_each_kind)
        self._old_visits, self._new_visits = (
            Visits(self.flat, x, effort.horizon, effort.samples, late_keys) for x in (old, new)
        )
        self.occupancy = self._old_visits.occupancy(occupancy_key, effort.samples)
        self.region = self._region(region_key)
        self.values = Values(self.flat, old, effort.horizon, effort.critic, self.occupancy[0])
        self._keys = jax.random.split(step_key, effort.samples)
        self.noise = jax.random.split(noise_key, (len(self.region), effort.rollouts))

    @functools.cached_property
    def advantage(self) -> BiasedEstimate:
        """Estimates 𝔸, the candidate's mean advantage over the current pair."""
        known_slope = self.advantage_slope if self.effort.critic is None else None
        return self.expected_advantage(self.new, self.new, known_slope)

    def expected_advantage(
        self, actor: PyTree, mover: PyTree, steepest: Array | None = None
    ) -> BiasedEstimate:
        """Estimates the mean advantage of the policy of `actor` in the configuration of `mover`.

        `steepest` is the Lipschitz constant of that advantage, if it has been estimated already.
        """
        advantage = functools.partial(self.values.advantage, actor, mover)
        values, sizes, rounding = jax.vmap(advantage)(self.occupancy, self._keys)
        if steepest is None:
            steepest = self._steepest_mean(lambda *where: advantage(*where)[0])
        # The horizon biases the mean twice: it hides the states that come after it, and it cuts
        # each rollout short. A critic needs no rollouts.
        count = self.effort.probes_of_each_kind
        lost = self.values.lost_in_states(actor, mover, self.occupancy[:count], self._keys[:count])
        bias = self._cut_bias(steepest) + rounding.mean() + lost
        if self.effort.critic is None:
            bias += geometric_tail(sizes.mean(0), self.effort.horizon)
        return BiasedEstimate(*Estimate.of(values), bias)

    @functools.cached_property
    def advantage_slope(self) -> Array:
        """Estimates ‖A‖_L, the Lipschitz constant of the advantage as a function of the state.

        For any critic w, with Bellman residuals e and e' under the current pair and the candidate,
        (1 - γ)Δ = μ·(e' - e) + (μ' - μ)·e'. The first term is 𝔸 as the critic sees it, so the
        slope that counts is that of e'. If w is the true value, then e = 0 and e' = A.
        """
        if self.effort.critic is not None:
            return self.residual_slope(self.new)
        return self._steepest_mean(
            lambda *where: self.values.advantage(self.new, self.new, *where)[0]
        )

    def residual_slope(self, params: PyTree) -> Array:
        """Estimates the Lipschitz constant of the critic's Bellman residual under these params."""
        return self._steepest_mean(functools.partial(self.values.residual, params))

    @functools.cached_property
    def kernel_lipschitz(self) -> Array:
        """Estimates ℓ, the Lipschitz constant of the candidate's step from state to state."""
        return self._stretch(self.new)

    @functools.cached_property
    def kernel_distance(self) -> BiasedEstimate:
        """Estimates D, the mean Wasserstein distance between the two pairs' next states."""

        def draws(state: Vector, _: PRNGKeyArray, key: PRNGKeyArray) -> list[Vector]:
            return [self.flat.step(x, x, state, key)[0] for x in (self.old, self.new)]

        return self._transport(draws, self.distance)

    @functools.cached_property
    def policy_distance(self) -> BiasedEstimate:
        """Estimates D_π, the mean Wasserstein distance between the two policies' actions."""

        def draws(state: Vector, _: PRNGKeyArray, key: PRNGKeyArray) -> list[Vector]:
            return [self.flat.act(x, state, key) for x in (self.old, self.new)]

        return self._transport(draws, None)

    @functools.cached_property
    def config_distance(self) -> BiasedEstimate:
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
        partial constants. Both policies' actions are tried, and some between them.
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

            actions = self._actions(state, keys[0])
            return jax.vmap(jax.vmap(with_noise, (None, 0)), (0, None))(actions, keys).mean(1)

        return largest(jax.vmap(at)(self.region, self.noise).ravel(), 0)

    @functools.cached_property
    def u_lipschitz(self) -> Array:
        """Estimates the Lipschitz constant of u(s, a, s') = r(s, a, s') + γv(s').

        It is the largest of the three partial constants. Both s and s' are taken from the region,
        and a from both policies and between them.
        """

        def at(state: Vector, following: Vector, keys: Keys) -> Array:
            def u(state: Vector, action: Vector, following: Vector) -> Array:
                later = jax.vmap(self.values.value, (None, 0))(following, keys).mean()
                return (
                    self.flat.pay(self.old, state, action, following)
                    + self.simulator.discount * later
                )

            def with_action(action: Vector) -> Array:
                points = state, action, following
                gradients = jax.grad(u, (0, 1, 2))(*points)
                distances = self.distance, None, self.distance
                return jnp.stack(list(map(slope, (x[None] for x in gradients), points, distances)))

            return jax.vmap(with_action)(self._actions(state, keys[0]))

        return largest(
            jax.vmap(at)(jnp.roll(self.region, 1, 0), self.region, self.noise).ravel(), 0
        )

    def _actions(self, state: Vector, key: PRNGKeyArray) -> Float[Array, "actions m"]:
        """Returns both policies' actions in a state, and evenly spaced ones between them."""
        old, new = (self.flat.act(x, state, key) for x in (self.old, self.new))
        return jnp.linspace(old, new, _PROBED_ACTIONS, dtype=old.dtype)

    def _stretch(self, params: PyTree) -> Array:
        """Estimates the Lipschitz constant of the step from state to state, under these params."""

        def at(state: Vector, key: PRNGKeyArray) -> Array:
            return self._slope(
                lambda x: self.flat.step(params, params, x, key)[0], state, True, True
            )

        return self._largest_mean(at)

    @functools.cached_property
    def _cut_shift(self) -> Array:
        """Estimates how far the sampled occupancy is from the whole one, with late states."""
        return self._old_visits.cut_shift(self._stretch(frozen(self.old)))

    def _cut_bias(self, steepest: Array) -> Array:
        """Returns what the late states can add to the mean of a function with this slope."""
        # A constant function has no bias, even if the shift is infinite.
        unbounded = ~jnp.isfinite(self._cut_shift) & (steepest > 0)
        return jnp.where(unbounded, jnp.inf, steepest * finite_or_zero(self._cut_shift))

    def _region(self, key: PRNGKeyArray) -> States:
        """Returns the states to probe: both pairs' visits, points between, and the user's own."""
        visit_key, blend_key = jax.random.split(key)
        count = self.effort.probes_of_each_kind
        old, new = self.occupancy[:count], self._new_visits.occupancy(visit_key, count)
        parts = [old, new, old + jax.random.uniform(blend_key, (count, 1), old.dtype) * (new - old)]
        # The two pairs take turns to give the states from beyond the horizon.
        parts += [self._old_visits.late_states[::2], self._new_visits.late_states[1::2]]
        if self.effort.states is not None:
            parts.append(jax.vmap(self.flat.flatten)(self.effort.states))
        if parts[-1].shape[1:] != old.shape[1:]:
            raise ValueError(f"states must be a batch of states, each with {old.shape[1]} numbers.")
        return jnp.concatenate(parts)

    def _steepest_mean(self, sample: Callable[[Vector, PRNGKeyArray], Array]) -> Array:
        """Returns the largest gradient norm in the region of a function's mean over the noise."""

        def at(state: Vector, keys: Keys) -> Array:
            mean = jax.vmap(jax.grad(sample), (None, 0))(state, keys).mean(0)
            return slope(mean[None], state, self.distance)

        return largest(jax.vmap(at)(self.region, self.noise), 0)

    def _transport(self, draws: Callable[..., list[Vector]], distance: Distance) -> BiasedEstimate:
        """Estimates the mean over the occupancy of the Wasserstein distance between two draws.

        `draws(state, action_key, key)` gives one draw for each pair. Matching those that share
        their noise is one transport plan, which is cheap to evaluate at every state. At some of the
        states, Sinkhorn's plan between two clouds of draws shows what share of that cost is really
        needed.
        """
        measure = functools.partial(apart, distance)

        def matched(state: Vector, key: PRNGKeyArray) -> Array:
            return measure(*draws(state, *jax.random.split(key)))

        def rounding(state: Vector, key: PRNGKeyArray) -> Array:
            points = draws(state, *jax.random.split(key))
            return self.values.state_rounding * sum(length(distance, x, jnp.abs(x)) for x in points)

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
        # The distance between two draws can be lost in their rounding.
        lost = jax.vmap(rounding)(self.occupancy, self._keys).mean()
        bias = frozen(lost + self._cut_bias(self._steepest_mean(matched)))
        return BiasedEstimate(share * whole.mean, norm(errors), bias)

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
