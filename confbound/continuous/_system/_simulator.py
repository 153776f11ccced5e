"""A system that has been traced for some params. All episodes are run through it."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from confbound.continuous._system._calls import (
    as_scalar,
    call_by_name,
    declarations_of,
    policy_action,
    reaction,
    shapes_of,
    start_state,
    transition,
    user_distance,
)
from confbound.continuous._system._constraints import SimulatedConstraint, Tally
from confbound.continuous._system._declared import declared_constants, frozen_if_equal
from confbound.continuous._system._policies import any_key
from confbound.continuous._system._system import System, is_discount
from confbound.continuous._system._tracing import (
    Program,
    check_noise,
    trace,
    without_draws_in_python,
)
from confbound.numerics import (
    Interval,
    detached,
    float_dtype,
    is_key,
    select,
)


class Position(NamedTuple):
    """Where an episode stands. Once it is over, its state stays as it is.

    Attributes:
        alive: Whether it is still running.
        tallies: Its return so far under each constraint's reward.
    """

    state: PyTree
    alive: Bool[Array, ""]
    tallies: tuple[Tally, ...] = ()


class Simulator(eqx.Module):
    """Calls the user's functions, checks what they return, and casts it to fixed dtypes.

    `jit` knows a function by its identity, and would not notice a change to something that it
    closes over. So make a simulator for each call, outside of `jit`, and pass it in. Its programs
    are static, and have the call compiled again whenever they have changed.

    Attributes:
        dtype: That of the rewards, and of all that is computed from them.
        reward_dtype: That in which the system computes its rewards, which may be narrower.
        state_dtypes: One for each leaf of a state.
        starts, steps: The programs of a start and of a step, for each of the params.
        declarations: The program of the system's `constants` and `distance`.
    """

    system: System
    constraints: tuple[SimulatedConstraint, ...]
    dtype: np.dtype = eqx.field(static=True)
    reward_dtype: np.dtype = eqx.field(static=True)
    state_dtypes: tuple[Any, ...] = eqx.field(static=True)
    starts: tuple[Program, ...] = eqx.field(static=True)
    steps: tuple[Program, ...] = eqx.field(static=True)
    declarations: Program = eqx.field(static=True)

    def __init__(
        self, system: System, *all_params: PyTree, constraints: tuple[SimulatedConstraint, ...] = ()
    ) -> None:
        """Traces and checks the system for each of the params, and finds dtypes that suit all."""
        if derive_for := getattr(system.constants, "for_system", None):
            # Constants that were derived from code must be about the code that is run.
            system = eqx.tree_at(lambda x: x.constants, system, derive_for(system))
        code = system, constraints, all_params
        programs, (state, rewards) = without_draws_in_python(lambda: _traced(*code), code)
        check_noise(
            programs, frozen_noise=system.frozen_noise, pure_callbacks=system.pure_callbacks
        )
        self.starts, self.steps = programs[: len(all_params)], programs[len(all_params) :]
        self.declarations = trace(declarations_of, system, all_params, state)[0]
        self.system = system
        self.state_dtypes = tuple(leaf.dtype for leaf in jax.tree.leaves(state))
        floats = [x for x in self.state_dtypes if jnp.issubdtype(x, jnp.floating)]
        self.dtype = float_dtype(*floats, *(reward.dtype for reward in rewards))
        paid = [x.dtype for x in rewards if jnp.issubdtype(x.dtype, jnp.floating)]
        self.reward_dtype = min([self.dtype, *paid], key=lambda dtype: dtype.itemsize)
        self.constraints = tuple(constraint.in_dtype(self.dtype) for constraint in constraints)

    @property
    def discount(self) -> Float[Array, ""]:
        """Returns γ, or a harmless 0 in place of a traced value that is invalid."""
        discount = self.system.discount.astype(self.dtype)
        return jnp.where(is_discount(self.system, discount), discount, 0)

    @property
    def reads(self) -> frozenset[str]:
        """Returns the paths of the arrays among the params that either side depends on."""
        return frozenset().union(*(program.reads for program in self.starts + self.steps))

    @property
    def sides_differ(self) -> bool:
        """Says whether the two sides run different programs, and not one on different arrays."""
        return any(old.differs_from(new) for old, new in (self.starts, self.steps))

    def start(self, params: PyTree, key: PRNGKeyArray) -> Position:
        """Starts the episode that has this key."""
        state = self._cast(detached(start_state, self.system, params, key))
        return Position(
            state, jnp.array(True), tuple(constraint.start() for constraint in self.constraints)
        )

    def advance(
        self, params: PyTree, position: Position, key: PRNGKeyArray, time: Array | int
    ) -> tuple[Position, Float[Array, ""]]:
        """Returns the next position and the reward, which is 0 once the episode is over.

        `key` is the episode's. Equal keys and times give equal noise, whatever the params.
        """
        arguments = (self.system, self.constraints), params, position.state, key, time
        state, reward, ended, others = detached(transition, *arguments)
        state = self._cast(state)
        reward = reward.astype(self.dtype)
        if self.system.time_limit is not None:
            ended |= time + 1 >= self.system.time_limit
        goes_on = position.alive & ~ended
        if self.system.terminated is not None:
            # The state stays from the step that ends the episode on, so no step starts at an end.
            state = select(goes_on, state, position.state)
        tallies = tuple(
            constraint.add(tally, other, position.alive, goes_on)
            for constraint, tally, other in zip(
                self.constraints, position.tallies, others, strict=True
            )
        )
        return Position(state, goes_on, tallies), jnp.where(position.alive, reward, 0)

    def act(self, params: PyTree, state: PyTree, key: PRNGKeyArray) -> PyTree:
        """Draws the action of a policy that has no memory."""
        return detached(policy_action, self.system, params, state, key)

    def react(
        self, params: PyTree, state: PyTree, action: PyTree, key: PRNGKeyArray
    ) -> tuple[PyTree, Float[Array, ""]]:
        """Returns the next state and the reward that follow a given action."""
        step = detached(reaction, self.system, params, state, action, key)
        return self._cast(step.following), step.reward.astype(self.dtype)

    def pay(self, params: PyTree, state: PyTree, action: PyTree, following: PyTree) -> Array:
        """Returns the reward of a given transition."""
        reward = detached(call_by_name, self.system, "reward", params, state, action, following)
        return as_scalar("reward", reward).astype(self.dtype)

    def constrained_returns(self, position: Position) -> list[Interval]:
        """Encloses the episode's whole return under each constraint's reward."""
        tallies = zip(self.constraints, position.tallies, strict=True)
        return [constraint.ends(tally, position.alive) for constraint, tally in tallies]

    def distance(self, state: PyTree, other: PyTree) -> Float[Array, ""]:
        """Returns the distance between two states, in the system's metric or the Euclidean one."""
        if self.system.distance is None:
            return norm(flattened(state, self.dtype) - flattened(other, self.dtype))
        # A user's metric is often a norm, whose gradient is NaN where the two states are equal.
        ends = jax.tree.map(frozen_if_equal, (state, other), (other, state))
        return detached(user_distance, self.system, *ends).astype(self.dtype)

    def constants(self, params: PyTree, new_params: PyTree) -> dict[str, Array]:
        """Returns the constants that are declared for this update, by name."""
        return detached(declared_constants, self.system.constants, params, new_params, self.dtype)

    def _cast(self, state: PyTree) -> PyTree:
        """Casts a state to the dtypes that every state of this simulator has."""
        leaves, structure = jax.tree.flatten(state)
        cast = [
            leaf if is_key(leaf) else jnp.asarray(leaf, dtype)
            for leaf, dtype in zip(leaves, self.state_dtypes, strict=True)
        ]
        return jax.tree.unflatten(structure, cast)


def _traced(
    system: System, constraints: tuple[SimulatedConstraint, ...], all_params: tuple[PyTree, ...]
) -> tuple[tuple[Program, ...], tuple[PyTree, PyTree]]:
    """Traces a start and a step for each of the params.

    Returns:
        The programs of the starts and then those of the steps, and the shapes of a state and of
        each side's reward.
    """
    key = jax.eval_shape(any_key)
    traces = [trace(start_state, system, params, key, varies=[True]) for params in all_params]
    starts, states = zip(*traces, strict=True)
    if len({str(shapes_of(state)) for state in states}) > 1:
        raise ValueError("reset must return states of one shape for both params.")
    # A key that the state carries is the episode's own only if reset made it from its key.
    by_leaf = zip(*(start.noise.varies for start in starts), strict=True)
    # The last input of a step is the episode's key itself.
    varies = [*map(all, by_leaf), True]
    # A loop needs fixed dtypes, but a leaf that starts as an integer may take several steps to
    # become a float. So the step is traced until the dtypes of the state stop widening.
    state, rules = jax.tree.map(_widest, *states), (system, constraints)
    while True:
        traces = [trace(transition, rules, x, state, key, varies=varies) for x in all_params]
        steps, results = zip(*traces, strict=True)
        following, rewards, *_ = zip(*results, strict=True)
        widened = jax.tree.map(_widest, state, *following)
        if jax.tree.leaves(widened) == jax.tree.leaves(state):
            return starts + steps, (state, rewards)
        state = widened


def _widest(*leaves: Any) -> jax.ShapeDtypeStruct:
    """Returns the shape of these leaves, with a dtype that can hold them all."""
    if is_key(leaves[0]):
        return leaves[0]
    dtype = jnp.result_type(*leaves)
    # A weak type, as of a Python number, is kept only if every leaf has one.
    weak = all(leaf.weak_type for leaf in leaves)
    return jax.ShapeDtypeStruct(leaves[0].shape, dtype, weak_type=weak)


def flattened(state: PyTree, dtype: np.dtype) -> Float[Array, " numbers"]:
    """Returns the numbers of a state in one vector, leaving out any random keys."""
    leaves = [leaf for leaf in jax.tree.leaves(state) if not is_key(leaf)]
    return jnp.concatenate([leaf.astype(dtype).ravel() for leaf in leaves])


def norm(vector: Array) -> Array:
    """Returns the Euclidean norm, with a gradient of 0 at 0, where JAX's own is NaN."""
    # The squares of tiny numbers would underflow, so such a vector is scaled up first.
    size = jax.lax.stop_gradient(jnp.abs(vector).max(initial=0))
    unit = jnp.where((size > 0) & (size < jnp.finfo(size.dtype).tiny ** 0.25), size, 1)
    square = jnp.sum((vector / unit) ** 2)
    return unit * jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


def discount_weights(simulator: Simulator, count: int) -> Float[Array, " count"]:
    """Returns γ^t for the first `count` steps. It uses products, whose rounding is known."""
    return jnp.cumprod(jnp.full(count, simulator.discount).at[0].set(1))
