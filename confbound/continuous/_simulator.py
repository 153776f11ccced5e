"""A system, traced for some params: the only place that calls the user's functions."""

import warnings
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from confbound.continuous._floors import Floor, Tally
from confbound.continuous._params import changed_leaves, is_float, named_leaves
from confbound.continuous._policies import (
    Opaque,
    Remembering,
    any_key,
    is_distribution,
    own_noise,
    sample_of,
)
from confbound.continuous._system import System, declared_constants, frozen_if_equal, is_discount
from confbound.continuous._tracing import Program, check_noise, trace, trace_each
from confbound.numerics import (
    Interval,
    as_array,
    detached,
    float_dtype,
    is_key,
    select,
)


class Position(NamedTuple):
    """Where an episode stands. Once it is over, its state stays as it is."""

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
    floors: tuple[Floor, ...]
    dtype: np.dtype = eqx.field(static=True)
    reward_dtype: np.dtype = eqx.field(static=True)
    state_dtypes: tuple[Any, ...] = eqx.field(static=True)
    starts: tuple[Program, ...] = eqx.field(static=True)
    steps: tuple[Program, ...] = eqx.field(static=True)
    declarations: Program = eqx.field(static=True)

    def __init__(self, system: System, *all_params: PyTree, floors: tuple[Floor, ...] = ()) -> None:
        """Finds the widest dtypes that any of these params computes in."""
        if derive_for := getattr(system.constants, "for_system", None):
            # Constants that were derived from code must be about the code that is run.
            system = eqx.tree_at(lambda x: x.constants, system, derive_for(system))
        key = jax.eval_shape(any_key)
        self.starts, states = trace_each(_start, system, all_params, key, varies=[True])
        if len({str(_layout(state)) for state in states}) > 1:
            raise ValueError("reset must return states of one shape for both params.")
        # A leaf that starts as an integer may take several steps to meet a float.
        state = jax.tree.map(_widest, *states)
        # A key that the state carries is the episode's own only if reset made it from its key.
        varies = [*map(all, zip(*(x.noise.varies for x in self.starts), strict=True)), True]
        rules = system, floors
        while True:
            self.steps, results = trace_each(
                _transition, rules, all_params, state, key, varies=varies
            )
            following, rewards, *_ = zip(*results, strict=True)
            widened = jax.tree.map(_widest, state, *following)
            if jax.tree.leaves(widened) == jax.tree.leaves(state):
                break
            state = widened
        check_noise(self.starts + self.steps, system.frozen_noise)
        self.declarations = trace(_declarations, system, all_params, state)[0]
        self.system = system
        self.state_dtypes = tuple(leaf.dtype for leaf in jax.tree.leaves(state))
        floats = [x for x in self.state_dtypes if jnp.issubdtype(x, jnp.floating)]
        self.dtype = float_dtype(*floats, *(reward.dtype for reward in rewards))
        paid = [x.dtype for x in rewards if jnp.issubdtype(x.dtype, jnp.floating)]
        self.reward_dtype = min([self.dtype, *paid], key=lambda dtype: dtype.itemsize)
        self.floors = tuple(floor.in_dtype(self.dtype) for floor in floors)

    @property
    def discount(self) -> Float[Array, ""]:
        """γ, or a harmless 0 in place of an invalid one."""
        discount = self.system.discount.astype(self.dtype)
        return jnp.where(is_discount(self.system, discount), discount, 0)

    @property
    def reads(self) -> frozenset[str]:
        """The names of the arrays among the params that an episode of either side depends on."""
        return frozenset().union(*(program.reads for program in self.starts + self.steps))

    @property
    def sides_differ(self) -> bool:
        """Whether the two sides run different programs, and not just one on different arrays."""
        return any(old.differs_from(new) for old, new in (self.starts, self.steps))

    def start(self, params: PyTree, key: PRNGKeyArray) -> Position:
        state = self._cast(detached(_start, self.system, params, key))
        return Position(state, jnp.array(True), tuple(floor.start() for floor in self.floors))

    def advance(
        self, params: PyTree, position: Position, key: PRNGKeyArray, time: Array | int
    ) -> tuple[Position, Float[Array, ""]]:
        """The next position, and the reward. Equal keys and times give equal noise."""
        arguments = (self.system, self.floors), params, position.state, key, time
        state, reward, ended, others = detached(_transition, *arguments)
        state = self._cast(state)
        reward = reward.astype(self.dtype)
        if self.system.time_limit is not None:
            ended |= time + 1 >= self.system.time_limit
        goes_on = position.alive & ~ended
        if self.system.terminated is not None:
            state = select(goes_on, state, position.state)
        tallies = tuple(
            floor.add(tally, other, position.alive, goes_on)
            for floor, tally, other in zip(self.floors, position.tallies, others, strict=True)
        )
        return Position(state, goes_on, tallies), jnp.where(position.alive, reward, 0)

    def act(self, params: PyTree, state: PyTree, key: PRNGKeyArray) -> PyTree:
        """The first half of a step, for a policy with no memory."""
        return detached(_action, self.system, params, state, key)

    def react(
        self, params: PyTree, state: PyTree, action: PyTree, key: PRNGKeyArray
    ) -> tuple[PyTree, Float[Array, ""]]:
        """The second half: the next state, and the reward."""
        step = detached(_reaction, self.system, params, state, action, key)
        return self._cast(step.following), step.reward.astype(self.dtype)

    def pay(self, params: PyTree, state: PyTree, action: PyTree, following: PyTree) -> Array:
        reward = detached(_call, self.system, "reward", params, state, action, following)
        return _as_scalar("reward", reward).astype(self.dtype)

    def floor_ends(self, position: Position) -> list[Interval]:
        """Encloses each floor's return."""
        tallies = zip(self.floors, position.tallies, strict=True)
        return [floor.ends(tally, position.alive) for floor, tally in tallies]

    def distance(self, state: PyTree, other: PyTree) -> Float[Array, ""]:
        if self.system.distance is None:
            return norm(flattened(state, self.dtype) - flattened(other, self.dtype))
        ends = jax.tree.map(frozen_if_equal, (state, other), (other, state))
        return detached(_distance, self.system, *ends).astype(self.dtype)

    def constants(self, params: PyTree, new_params: PyTree) -> dict[str, Array]:
        """Those that are declared for this update, by name."""
        return detached(declared_constants, self.system.constants, params, new_params, self.dtype)

    def _cast(self, state: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(state)
        cast = [
            leaf if is_key(leaf) else jnp.asarray(leaf, dtype)
            for leaf, dtype in zip(leaves, self.state_dtypes, strict=True)
        ]
        return jax.tree.unflatten(structure, cast)


def check_changes(simulator: Simulator, params: PyTree, new_params: PyTree) -> None:
    """Looks for leaves that differ between the two sides, and that no program depends on.

    If the simulator reads none of the numbers that differ, it would certify that the change does
    nothing, so that is an error. So is an array whose old value it closes over. The rest may well
    be a value head or a counter that a learner keeps beside its policy, and are only pointed out.
    """
    changed = changed_leaves(params, new_params)
    leaves = named_leaves(new_params)
    reads = simulator.reads
    # A leaf that is not an array can act only by changing the program itself.
    if simulator.sides_differ:
        reads |= {name for name, x in leaves.items() if not eqx.is_array(x)}
    has_effect = simulator.sides_differ or not reads.isdisjoint(changed)
    is_void = not has_effect and any(is_float(leaves[name]) for name in changed)
    # A traced leaf may be the same after all, so it is named only if nothing else can matter.
    idle = [x for x, known in changed.items() if x not in reads and (known or is_void)]
    names = ", ".join(f"params{name}" for name in idle[:3]) + " and more" * (len(idle) > 3)
    if is_void:
        raise ValueError(
            f"The two sides differ only in {names}, which the simulator never reads, so there is "
            "no change to judge. Have its functions read that from the params that they are given, "
            "and not from a value that they close over."
        )
    captured = simulator.starts[0].captures | simulator.steps[0].captures
    if stale := captured.intersection(idle):
        raise ValueError(
            f"The two sides differ in params{min(stale)}, but the simulator closes over the old "
            "value, and would run both with it. Read it from the params that the function is given."
        )
    if idle:
        warnings.warn(
            f"The two sides differ in {names}, which the simulator never reads, so that has no "
            "part in the gain. If it should, look for a function that closes over the old value.",
            stacklevel=4,
        )


def _declarations(system: System, all_params: tuple[PyTree, ...], state: PyTree) -> PyTree:
    """They are about an update, so one side alone has none."""
    if len(all_params) == 1:
        return None
    params, new_params = all_params
    constants = declared_constants(system.constants, params, new_params, float)
    state = state if system.carry is None else state.state
    return constants, None if system.distance is None else _distance(system, state, state)


def _distance(system: System, state: PyTree, other: PyTree) -> Array:
    return _as_scalar("distance", _call(system, "distance", None, state, other))


def _call(system: System, name: str, params: PyTree, *arguments: Any) -> Any:
    leading = (params,) if name in system.takes_params else ()
    return getattr(system, name)(*leading, *arguments)


def _start(system: System, params: PyTree, key: PRNGKeyArray) -> PyTree:
    # The steps fold the numbers from 0 up into the same key.
    key = jax.random.fold_in(key, np.uint32(2**32 - 1))
    with own_noise(params, key) as params:
        state = _as_state("the state from reset", _call(system, "reset", params, key))
    if not any(leaf.size for leaf in jax.tree.leaves(state)):
        raise ValueError("reset must return a state with at least one number.")
    return state if system.carry is None else Remembering(state, system.carry)


class _Step(NamedTuple):
    """`others` has the reward of each floor."""

    following: PyTree
    reward: Array
    ended: Array
    others: list[Array]


_Rules = tuple[System, tuple[Floor, ...]]


def _transition(
    rules: _Rules, params: PyTree, state: PyTree, key: PRNGKeyArray, time: Array | int = 0
) -> _Step:
    system = rules[0]
    # On a CPU each hash is a loop of its own to compile, so the two keys come from one.
    policy_key, step_key = jax.vmap(jax.random.fold_in, (None, 0))(key, 2 * time + jnp.arange(2))
    with own_noise(params, policy_key) as params:
        if system.carry is None:
            carry, action = None, system.policy(params, state, policy_key)
        else:
            carry, action = _recalled(system, params, state, policy_key)
            state = state.state
        if is_distribution(action) and not _takes_whole(rules, params, state, action, step_key):
            action = sample_of(action, policy_key)
        step = _taking(rules, params, state, action, step_key)
    return step if carry is None else step._replace(following=Remembering(step.following, carry))


def _recalled(system: System, params: PyTree, now: Remembering, key: PRNGKeyArray) -> PyTree:
    result = system.policy(params, now.carry, now.state, key)
    is_pair = type(result) is tuple and len(result) == 2
    if not (is_pair and _layout(result[0]) == _layout(now.carry)):
        raise ValueError(
            "With a carry, policy must return (carry, action), with a carry of shape "
            f"{_layout(now.carry)}."
        )
    return jax.tree.map(jnp.asarray, result[0]), result[1]


def _takes_whole(
    rules: _Rules, params: PyTree, state: PyTree, distribution: Any, key: PRNGKeyArray
) -> bool:
    """An action may be of any kind, so a system may be written for the distribution itself."""
    try:
        jax.eval_shape(lambda: _taking(rules, params, state, Opaque(distribution), key))
    # Code that wants an array fails in a way of its own.
    except Exception:
        return False
    return True


def _action(system: System, params: PyTree, state: PyTree, key: PRNGKeyArray) -> PyTree:
    with own_noise(params, key) as params:
        action = system.policy(params, state, key)
        if is_distribution(action) and _takes_whole((system, ()), params, state, action, key):
            raise ValueError("The theorems need actions, so step must not take a distribution.")
    return jax.tree.map(jnp.asarray, sample_of(action, key) if is_distribution(action) else action)


def _reaction(
    system: System, params: PyTree, state: PyTree, action: Any, key: PRNGKeyArray
) -> _Step:
    with own_noise(params, key) as params:
        return _taking((system, ()), params, state, action, key)


def _taking(rules: _Rules, params: PyTree, state: PyTree, action: Any, key: PRNGKeyArray) -> _Step:
    system, floors = rules
    following = _as_state("the state from step", system.step(params, state, action, key))
    if (layout := _layout(following)) != _layout(state):
        raise ValueError(
            f"step must return a state of shape {_layout(state)}, as reset does, not {layout}."
        )
    reward = _as_scalar("reward", _call(system, "reward", params, state, action, following))
    ended = jnp.array(False)
    if system.terminated is not None:
        ended = _as_scalar("terminated", _call(system, "terminated", params, following))
    others = [
        _as_scalar(f"constraints[{index}]'s function", floor.reward(state, action, following))
        for index, floor in enumerate(floors)
    ]
    return _Step(following, reward, ended.astype(bool), others)


def _as_state(name: str, state: Any) -> PyTree:
    """A plain list or tuple of floats of one shape is an array. Anything else is a pytree."""
    arrays = jax.tree.map(lambda x: x if is_key(x) else as_array(name, x), state)
    if type(arrays) in (list, tuple) and all(map(eqx.is_inexact_array, arrays)):
        return jnp.array(arrays) if len({x.shape for x in arrays}) == 1 else arrays
    return arrays


def _layout(state: PyTree) -> Any:
    return jax.tree.map(jnp.shape, state)


def _widest(*leaves: Any) -> jax.ShapeDtypeStruct:
    if is_key(leaves[0]):
        return leaves[0]
    dtype = jnp.result_type(*leaves)
    weak = all(leaf.weak_type for leaf in leaves)
    return jax.ShapeDtypeStruct(leaves[0].shape, dtype, weak_type=weak)


def flattened(state: PyTree, dtype: np.dtype) -> Float[Array, " numbers"]:
    leaves = [leaf for leaf in jax.tree.leaves(state) if not is_key(leaf)]
    return jnp.concatenate([leaf.astype(dtype).ravel() for leaf in leaves])


def _as_scalar(name: str, value: Any) -> Array:
    array = as_array(f"the result of {name}", value)
    if array.size != 1:
        raise ValueError(f"{name} must return one number, not an array {array.shape}.")
    return array.reshape(())


def norm(vector: Array) -> Array:
    """The Euclidean norm, with slope 0 at 0."""
    square = jnp.sum(vector**2)
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))
