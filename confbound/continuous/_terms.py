"""The terms of the paper's theorems, sampled from a simulator. docs/theory.md has the symbols.

States and actions are flat vectors here. Both pairs always get the same noise, so that every
difference between them vanishes with the step.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from confbound import transport
from confbound.continuous._limits import discount_weights
from confbound.continuous._simulator import Position, Simulator, norm
from confbound.continuous._slopes import Distance, Vector, apart, jumps, slope
from confbound.numerics import frozen, growth, largest, magnitude

States = Float[Array, "states n"]
Keys = PRNGKeyArray

_SINKHORN_ITERATIONS = 100
# Each is used in many places, and traced once.
_act = eqx.filter_jit(Simulator.act)
_react = eqx.filter_jit(Simulator.react)
_advance = eqx.filter_jit(Simulator.advance)


class Effort(eqx.Module):
    """The options of `terms`, which documents them."""

    samples: int = eqx.field(static=True)
    horizon: int = eqx.field(static=True)
    probes: int = eqx.field(static=True)
    rollouts: int = eqx.field(static=True)
    critic: Callable[[PyTree], Any] | None
    states: PyTree | None


class Estimate(NamedTuple):
    """A mean over independent episodes, and its standard error."""

    mean: Float[Array, ""]
    error: Float[Array, ""]

    @staticmethod
    def of(values: Float[Array, " episodes"]) -> "Estimate":
        # Taken about one of the values, the mean rounds by far less than its standard error.
        first = frozen(values[0])
        mean = first + (values - first).mean()
        return Estimate(mean, norm(values - mean) / max(1, len(values) - 1))


class Advantage(NamedTuple):
    """An `Estimate`, and about the most by which the horizon and rounding can bias it."""

    mean: Float[Array, ""]
    error: Float[Array, ""]
    bias: Float[Array, ""]


class Survey:
    """Samples the terms for one update, each when it is first asked for.

    Attributes:
        occupancy: One state from each of `samples` episodes of the current pair.
        region: The states at which slopes are looked for.
    """

    def __init__(
        self, simulator: Simulator, old: PyTree, new: PyTree, effort: Effort, key: PRNGKeyArray
    ) -> None:
        self.simulator = simulator
        self.old = old
        self.new = new
        self.effort = effort
        occupancy_key, region_key, step_key, noise_key, self._start_key = jax.random.split(key, 5)
        state = simulator.start(old, key).state
        action = simulator.act(old, state, key)
        self.unflatten = _unflattening(state)
        self._unflatten_action = _unflattening(action)
        self.has_float_actions = all(map(eqx.is_inexact_array, jax.tree.leaves(action)))
        self.distance: Distance = None if simulator.system.distance is None else self._distance
        self.occupancy = self._visits(old, occupancy_key, effort.samples)
        self.region = self._region(region_key)
        self._keys = jax.random.split(step_key, effort.samples)
        self._noise = jax.random.split(noise_key, (len(self.region), effort.rollouts))

    @functools.cached_property
    def advantage(self) -> Advantage:
        """𝔸."""
        return self.expected_advantage(self.new, self.new)

    def expected_advantage(self, actor: PyTree, mover: PyTree) -> Advantage:
        """That of one step with the policy of `actor` and the configuration of `mover`."""
        advantage = functools.partial(self._advantage, actor, mover)
        values, sizes, rounding = jax.vmap(advantage)(self.occupancy, self._keys)
        late_states = 2 * self.simulator.discount**self.effort.horizon * magnitude(values).mean()
        late_steps = 0 if self.effort.critic is not None else _continuation(sizes.mean(0))
        return Advantage(*Estimate.of(values), bias=late_states + late_steps + rounding.mean())

    @functools.cached_property
    def advantage_slope(self) -> Array:
        """‖A‖_L, or what takes its place if a critic stands in for the current pair's value.

        For any critic w, with Bellman residuals e and e' under the current pair and the candidate,
        (1 - γ)Δ = μ·(e' - e) + (μ' - μ)·e'. The first term is 𝔸 as the critic sees it, so the
        slope that counts is that of e'. If w is the true value, then e = 0 and e' = A.
        """
        if self.effort.critic is not None:
            return self.residual_slope(self.new)
        return self._steepest_mean(lambda *where: self._advantage(self.new, self.new, *where)[0])

    def residual_slope(self, params: PyTree) -> Array:
        """That of the critic's Bellman residual under these params."""
        return self._steepest_mean(functools.partial(self._residual, params))

    @functools.cached_property
    def kernel_lipschitz(self) -> Array:
        """ℓ."""

        def at(state: Vector, key: PRNGKeyArray) -> Array:
            return self._slope(
                lambda x: self._step(self.new, self.new, x, key)[0], state, True, True
            )

        return self._largest_mean(at)

    @functools.cached_property
    def kernel_distance(self) -> Estimate:
        """D."""

        def draws(state: Vector, _: PRNGKeyArray, key: PRNGKeyArray) -> list[Vector]:
            return [self._step(x, x, state, key)[0] for x in (self.old, self.new)]

        return self._transport(draws, self.distance)

    @functools.cached_property
    def policy_distance(self) -> Estimate:
        """D_π."""

        def draws(state: Vector, _: PRNGKeyArray, key: PRNGKeyArray) -> list[Vector]:
            return [self._act(x, state, key) for x in (self.old, self.new)]

        return self._transport(draws, None)

    @functools.cached_property
    def config_distance(self) -> Estimate:
        """D_p."""

        def draws(state: Vector, action_key: PRNGKeyArray, key: PRNGKeyArray) -> list[Vector]:
            action = self._act(self.old, state, action_key)
            return [self._react(x, state, action, key)[0] for x in (self.old, self.new)]

        return self._transport(draws, self.distance)

    def policy_lipschitz(self, params: PyTree) -> Array:
        """L_π."""
        return self._largest_mean(
            lambda state, key: self._slope(lambda x: self._act(params, x, key), state, True, False)
        )

    def config_lipschitz(self, params: PyTree) -> Array:
        """L_p, for the sum of the distances between states and between actions."""

        def at(state: Vector, keys: Keys) -> Array:
            def with_noise(action: Vector, key: PRNGKeyArray) -> Array:
                by_state = self._slope(
                    lambda x: self._react(params, x, action, key)[0], state, True, True
                )
                by_action = self._slope(
                    lambda x: self._react(params, state, x, key)[0], action, False, True
                )
                return jnp.stack([by_state, by_action])

            actions = jnp.stack([self._act(x, state, keys[0]) for x in (self.old, self.new)])
            return jax.vmap(jax.vmap(with_noise, (None, 0)), (0, None))(actions, keys).mean(1)

        return largest(jax.vmap(at)(self.region, self._noise).ravel(), 0)

    @functools.cached_property
    def u_lipschitz(self) -> Array:
        """‖u‖ for u(s, a, s') = r(s, a, s') + γv(s'). The states of the region stand for s' too."""

        def at(state: Vector, following: Vector, keys: Keys) -> Array:
            action = self._act(self.old, state, keys[0])

            def u(state: Vector, action: Vector, following: Vector) -> Array:
                later = jax.vmap(self._value, (None, 0))(following, keys).mean()
                return (
                    self._pay(self.old, state, action, following) + self.simulator.discount * later
                )

            points = state, action, following
            gradients = jax.grad(u, (0, 1, 2))(*points)
            distances = self.distance, None, self.distance
            return jnp.stack(list(map(slope, (x[None] for x in gradients), points, distances)))

        return largest(
            jax.vmap(at)(jnp.roll(self.region, 1, 0), self.region, self._noise).ravel(), 0
        )

    def starts_differ(self) -> Bool[Array, ""]:
        keys = jax.random.split(self._start_key, self.effort.samples)
        old, new = (jax.vmap(functools.partial(self._start, x))(keys) for x in (self.old, self.new))
        return (old != new).any()

    def rewards_differ(self) -> Bool[Array, ""]:
        def at(state: Vector, key: PRNGKeyArray) -> Array:
            action = self._act(self.new, state, key)
            following, _ = self._react(self.new, state, action, key)
            return self._pay(self.old, state, action, following) != self._pay(
                self.new, state, action, following
            )

        return jax.vmap(at)(self.region, self._noise[:, 0]).any()

    def step_jumps(self) -> Bool[Array, ""]:
        """Whether either pair's next state or reward does, between two states of the region."""

        def between(start: Vector, end: Vector, key: PRNGKeyArray) -> Array:
            steps = (
                functools.partial(self._step, x, x, key=key) for x in frozen((self.old, self.new))
            )
            return jnp.array([self._either_jumps(step, start, end) for step in steps]).any()

        return self._on_any_segment(between)

    def critic_jumps(self) -> Bool[Array, ""]:
        """Whether it does, as a table or a `stop_gradient` would, so that its slope says little."""
        if self.effort.critic is None:
            return jnp.array(False)
        return self._on_any_segment(
            lambda start, end, key: jumps(lambda x: self._rewards_from(x, key), start, end)
        )

    def actions_jump(self) -> Bool[Array, ""]:
        """Whether a policy does, or what follows does between the two policies' actions."""

        def between(start: Vector, end: Vector, key: PRNGKeyArray) -> Array:
            acts = [functools.partial(self._act, x, key=key) for x in frozen((self.old, self.new))]
            found = [jumps(act, start, end) for act in acts]
            for params in frozen((self.old, self.new)):
                react = functools.partial(self._react, params, start, key=key)
                found.append(self._either_jumps(react, acts[0](start), acts[1](start)))
            return jnp.array(found).any()

        return self._on_any_segment(between)

    def _either_jumps(self, step: Callable[[Vector], Any], start: Vector, end: Vector) -> Array:
        """The next state, or the reward."""
        moves = jumps(lambda x: step(x)[0], start, end, self.distance)
        return moves | jumps(lambda x: step(x)[1][None], start, end)

    def _on_any_segment(self, test: Callable[[Vector, Vector, PRNGKeyArray], Array]) -> Array:
        return jax.vmap(test)(self.region, jnp.roll(self.region, 1, 0), self._noise[:, 0]).any()

    def _visits(self, params: PyTree, key: PRNGKeyArray, count: int) -> States:
        """Each episode is stopped at a geometric time that starts from 0, or at the horizon."""
        params = frozen(params)

        def episode(key: PRNGKeyArray) -> Vector:
            time_key, path_key = jax.random.split(key)
            weights = discount_weights(self.simulator, self.effort.horizon)
            goes_on = jax.random.uniform(time_key, (), weights.dtype) < weights[1:]

            def step(state: Vector, now: tuple[Array, Array]) -> tuple[Vector, None]:
                following, _ = self._advance(params, state, path_key, now[0])
                return jnp.where(now[1], following, state), None

            start = self._start(params, path_key)
            return jax.lax.scan(step, start, (jnp.arange(len(goes_on)), goes_on))[0]

        return frozen(jax.vmap(episode)(jax.random.split(key, count)))

    def _region(self, key: PRNGKeyArray) -> States:
        """Both pairs' visits and points between them, and any states that the user has added."""
        visit_key, blend_key = jax.random.split(key)
        count = min(-(-self.effort.probes // 3), self.effort.samples)
        old, new = self.occupancy[:count], self._visits(self.new, visit_key, count)
        parts = [old, new, old + jax.random.uniform(blend_key, (count, 1), old.dtype) * (new - old)]
        if self.effort.states is not None:
            parts.append(jax.vmap(self._flat)(self.effort.states))
        if parts[-1].shape[1:] != old.shape[1:]:
            raise ValueError(f"states must be a batch of states, each with {old.shape[1]} numbers.")
        return jnp.concatenate(parts)

    def _advantage(
        self, actor: PyTree, mover: PyTree, state: Vector, key: PRNGKeyArray
    ) -> tuple[Array, Array, Array]:
        """One sample of A: a step of either pair, and from there the current pair.

        Also the size of what each later step adds to it, and the most that rounding changes it by.
        """
        step_key, later_key = jax.random.split(key)
        old, old_reward = self._step(self.old, self.old, state, step_key)
        new, new_reward = self._step(actor, mover, state, step_key)
        later = jax.vmap(self._rewards_from, (0, None))(jnp.stack([old, new]), later_key)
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
        """One sample of the critic's Bellman residual r + γw(s') - w(s), under these params."""
        following, reward = self._step(params, params, state, key)
        later, now = (self._value(x, key) for x in (following, state))
        return reward + self.simulator.discount * later - now

    def _steepest_mean(self, sample: Callable[[Vector, PRNGKeyArray], Array]) -> Array:
        """The largest slope, over the region, of a function's mean over the noise."""

        def at(state: Vector, keys: Keys) -> Array:
            mean = jax.vmap(jax.grad(sample), (None, 0))(state, keys).mean(0)
            return slope(mean[None], state, self.distance)

        return largest(jax.vmap(at)(self.region, self._noise), 0)

    def _value(self, state: Vector, key: PRNGKeyArray) -> Array:
        return self._rewards_from(state, key).sum()

    def _rewards_from(self, state: Vector, key: PRNGKeyArray) -> Float[Array, " steps"]:
        """Discounted, under the current pair. A critic gives their sum at once."""
        if self.effort.critic is not None:
            value = jnp.asarray(self.effort.critic(self.unflatten(state)), state.dtype)
            if value.size != 1:
                raise ValueError(f"critic must return one number, not an array {value.shape}.")
            return value.reshape(1)
        step = functools.partial(self._advance, self.old)
        times = jnp.arange(self.effort.horizon)
        rewards = jax.lax.scan(lambda x, time: step(x, key, time), state, times)[1]
        return discount_weights(self.simulator, self.effort.horizon) * rewards

    def _transport(self, draws: Callable[..., list[Vector]], distance: Distance) -> Estimate:
        """The mean, under the occupancy, of W between the two draws from a state.

        Matching them draw by draw is one plan, which costs little to price at every state. At some
        of them, Sinkhorn's plan between two clouds shows what share of that cost is needed.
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
        count = min(-(-self.effort.probes // 3), self.effort.samples)
        needed, in_step = jax.vmap(clouds)(self.occupancy[:count], self._noise[:count])
        moves = in_step.mean() > 0
        unit = jnp.where(moves, in_step.mean(), 1)
        share = jnp.where(moves, needed.mean() / unit, 1)
        share_error = Estimate.of(needed - share * in_step).error / unit
        errors = jnp.stack([share * whole.error, share_error * whole.mean])
        return Estimate(share * whole.mean, norm(errors))

    def _largest_mean(self, at: Callable[[Vector, PRNGKeyArray], Array]) -> Array:
        """Each Jacobian's norm is taken before the mean over the noise."""
        return largest(jax.vmap(jax.vmap(at, (None, 0)))(self.region, self._noise).mean(1), 0)

    def _slope(
        self, function: Callable[[Vector], Vector], point: Vector, of_state: bool, to_state: bool
    ) -> Array:
        jacobian, image = jax.jacfwd(lambda x: (function(x),) * 2, has_aux=True)(point)
        distances = [self.distance if is_state else None for is_state in (of_state, to_state)]
        return slope(jacobian, point, distances[0], image, distances[1])

    def _flat(self, tree: PyTree) -> Vector:
        return ravel_pytree(tree)[0].astype(self.simulator.dtype)

    def _distance(self, one: Vector, other: Vector) -> Array:
        return self.simulator.distance(self.unflatten(one), self.unflatten(other))

    def _start(self, params: PyTree, key: PRNGKeyArray) -> Vector:
        return self._flat(self.simulator.start(params, key).state)

    def _advance(
        self, params: PyTree, state: Vector, key: Keys, time: Array
    ) -> tuple[Vector, Array]:
        position = Position(self.unflatten(state), jnp.array(True))
        following, reward = _advance(self.simulator, params, position, key, time)
        return self._flat(following.state), reward

    def _act(self, params: PyTree, state: Vector, key: PRNGKeyArray) -> Vector:
        return self._flat(
            _act(self.simulator, params, self.unflatten(state), jax.random.fold_in(key, 0))
        )

    def _react(
        self, params: PyTree, state: Vector, action: Vector, key: Keys
    ) -> tuple[Vector, Array]:
        given = self.unflatten(state), self._unflatten_action(action)
        following, reward = _react(self.simulator, params, *given, jax.random.fold_in(key, 1))
        return self._flat(following), reward

    def _step(self, actor: PyTree, mover: PyTree, state: Vector, key: Keys) -> tuple[Vector, Array]:
        return self._react(mover, state, self._act(actor, state, key), key)

    def _pay(self, params: PyTree, state: Vector, action: Vector, following: Vector) -> Array:
        given = self.unflatten(state), self._unflatten_action(action), self.unflatten(following)
        return self.simulator.pay(params, *given)


def _continuation(sizes: Float[Array, " steps"]) -> Float[Array, ""]:
    """The sum of the terms after these, if they fall as the last did. `inf` if those did not."""
    part = max(1, len(sizes) // 4)
    last, earlier = sizes[-part:].sum(), sizes[-2 * part : -part].sum()
    falls = last < earlier
    ratio = frozen(last / jnp.where(falls, earlier - last, 1))
    return jnp.where(falls | (last == 0), last * ratio, jnp.inf)


def _unflattening(tree: PyTree) -> Callable[[Vector], PyTree]:
    flat, unflatten = ravel_pytree(tree)
    return lambda vector: unflatten(vector.astype(flat.dtype))
