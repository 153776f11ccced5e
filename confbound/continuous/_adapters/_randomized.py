"""Domain randomisation: each episode runs under physics of its own, drawn from the configuration.

The state keeps the key of the draw, and each step repeats it. So the state is still Markov, and the
two sides of a paired episode, which start from one key, get the same draw. The episodes remain
independent samples, and a certificate is about the mean return over all draws.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from confbound.continuous._adapters._adapter import AdaptedState, Adapter, config_of
from confbound.continuous._adapters._draws import overwritten, sources_of_noise
from confbound.continuous._system._params import changed_leaves, named_leaves
from confbound.continuous._system._policies import any_key
from confbound.continuous._system._simulator import Simulator
from confbound.continuous._system._tracing import with_traced_floats
from confbound.numerics import as_function, is_key

Randomize = Callable[[Any, PRNGKeyArray], Any]


class Randomized(Adapter):
    """An environment that runs each episode under `randomize(config, key)`."""

    def __init__(self, environment: Adapter, randomize: Randomize) -> None:
        self.environment = environment
        self.randomize = as_function("randomize", randomize)
        self._checked_programs = None

    def reset(self, params: PyTree, key: PRNGKeyArray) -> AdaptedState:
        physics_key, key = jax.random.split(key)
        state = self.environment.reset(self._drawn(params, physics_key), key)
        return state._replace(inner=(physics_key, state.inner))

    def step(
        self, params: PyTree, state: AdaptedState, action: Any, key: PRNGKeyArray
    ) -> AdaptedState:
        physics_key, inner = state.inner
        drawn = self._drawn(params, physics_key)
        following = self.environment.step(drawn, state._replace(inner=inner), action, key)
        return following._replace(inner=(physics_key, following.inner))

    def most_steps(self, config: Any) -> float:
        """Returns the limit on steps that all draws share. One that is drawn is not known."""
        limits = []

        def note(key: PRNGKeyArray) -> None:
            drawn = self._drawn({"policy": None, "config": config}, key)
            limits.append(self.environment.most_steps(config_of(drawn)))

        jax.eval_shape(note, any_key())
        return limits[0]

    def hides_last_observation(self) -> bool:
        return self.environment.hides_last_observation()

    def stock_arrays(self, config: Any) -> set[str]:
        return self.environment.stock_arrays(config)

    def check_configuration(self, simulator: Simulator, params: PyTree, new_params: PyTree) -> None:
        """Makes the environment's own check, and refuses draws that have no effect."""
        try:
            self.environment.check_configuration(simulator, params, new_params)
        except ValueError as error:
            error.add_note("If randomize overwrites that field, have it scale or shift the field.")
            raise
        # This check traces the environment again, which can take seconds. It would find the same
        # as last time unless the traced programs have changed.
        programs = simulator.starts[0], simulator.steps[0]
        if programs != self._checked_programs:
            self._check_draws(simulator, params)
            self._checked_programs = programs

    def lost_changes(self, params: PyTree, new_params: PyTree) -> dict[str, Array]:
        """Says for leaves that `randomize` writes to whether it overwrites a change to them."""
        old, new = ({"policy": None, "config": config_of(x)} for x in (params, new_params))
        # A dict of changes may name a field on one side only, so then both sides are looked at.
        is_covered = named_leaves(old).keys() <= named_leaves(new).keys()
        return self._lost(old, new) | ({} if is_covered else self._lost(new, old))

    def overwritten_entries(self, params: PyTree) -> dict[str, Array]:
        """Marks the entries whose drawn values owe nothing to these params, by their leaves."""
        floats = named_leaves(eqx.filter(params, eqx.is_inexact_array))
        every = {name: np.ones(leaf.shape, bool) for name, leaf in floats.items()}
        return overwritten(self._drawn, params, every)

    def _lost(self, old: PyTree, new: PyTree) -> dict[str, Array]:
        """Does the work of `lost_changes` for the leaves that `new` has."""
        before, after = named_leaves(old), named_leaves(eqx.filter(new, eqx.is_array_like))
        names = [x for x in changed_leaves(old, new) if x in after and not is_key(after[x])]
        alike = {x for x in names if x in before and np.shape(before[x]) == np.shape(after[x])}
        with jax.ensure_compile_time_eval():
            changed = {
                x: jnp.not_equal(before[x], after[x])
                if x in alike
                else np.ones(np.shape(after[x]), bool)
                for x in names
            }
            lost = overwritten(self._drawn, new, changed) if changed else {}
            # A leaf that cannot be compared is known to lose its change only if all of it is lost.
            return {x: flags.any() if x in alike else flags.all() for x, flags in lost.items()}

    def _check_draws(self, simulator: Simulator, params: PyTree) -> None:
        """Raises if a random number goes only into fields that the environment never reads.

        The certificate would then be about less varied physics than the user believes. An unread
        field is harmless if its numbers also reach one that is read, as when a drawn mass is added
        to the total mass.
        """
        plain = dataclasses.replace(
            simulator.system, reset=self.environment.reset, step=self.environment.step
        )
        with jax.ensure_compile_time_eval():
            drawn = self._drawn(params, any_key())
        reads = with_traced_floats(Simulator, plain, drawn).reads
        sources = sources_of_noise(self._drawn, params)
        used = frozenset().union(*(own for name, own in sources.items() if name in reads))
        if idle := [name for name, own in sources.items() if not own <= used]:
            raise ValueError(
                f"randomize draws params{min(idle)}, but the environment never reads it, so that "
                "would not vary. It may read another field that is worked out from this one. Work "
                "that field out from the same draw, or leave this one as it is."
            )

    def _drawn(self, params: PyTree, key: PRNGKeyArray) -> PyTree:
        """Returns the params of the episode whose physics have this key."""
        config = config_of(params)
        # The function gets containers of its own, since it may write into them.
        drawn = self.randomize(jax.tree.map(lambda leaf: leaf, config), key)
        if drawn is None or (isinstance(drawn, tuple) and not isinstance(config, tuple)):
            raise ValueError(
                "randomize(config, key) must return the configuration of one episode, not "
                f"{type(drawn).__name__}. It is given one key, and returns no batch or in_axes."
            )
        return {**params, "config": drawn}
