"""The closed (recurrent) classes of a Markov chain, in which it can stay for ever.

The average reward depends on which classes can be reached, and they depend only on which
probabilities are positive. Certificates trust this structure, so it is found exactly. For a
concrete chain, SciPy finds the strongly connected components, and a class is one with no exit. For
a traced chain, labels are propagated along the possible moves until nothing changes.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from confbound.model._chain import Chain
from confbound.model._config import successors, weights, with_weights
from confbound.model._matrices import kernel_matrix
from confbound.model._mdp import ConfMDP
from confbound.model._reach import States, closure, searched
from confbound.numerics import frozen, is_positive, is_traced, some


class Classes(NamedTuple):
    """Where a chain can go, and where it can stay.

    Attributes:
        root: For a recurrent state, the last state of its class. For any other, itself.
        recurrent: The states that lie in a closed class.
        visited: Those that can be reached from the start.
        depth: About the most steps that it takes to cross the chain.
        lingering: The transient states that are reached, and can be left for a closed class only
            by a probability that may be a rounding error. Only a traced chain has any.
    """

    root: Int[Array, " S"]
    recurrent: States
    visited: States
    depth: Int[Array, ""]
    lingering: States

    @property
    def settled(self) -> States:
        """Marks the recurrent states that are reached. Only they have a share of the long run."""
        return self.recurrent & self.visited


def classes_of(mdp: ConfMDP, chain: Chain) -> Classes:
    """Finds the chain's closed classes, and the states that it reaches from the start.

    Sweeps cost the chain's size times its diameter, so a concrete chain is left to SciPy.
    """
    search = _by_sweeps if is_traced((mdp.initial, chain)) else _on_the_host
    return search(*frozen((mdp.initial, chain)))


def _on_the_host(initial: Array, chain: Chain) -> Classes:
    """Finds the classes of a concrete chain, as strongly connected components with no exit."""
    from scipy.sparse import csgraph

    states = np.arange(len(initial), dtype=np.int32)
    moves = kernel_matrix(chain.config, np.asarray(chain.policy))
    origin, target = moves.tocoo().coords
    count, group = csgraph.connected_components(moves, connection="strong")
    # This counts the moves that leave each component.
    exits = np.bincount(group[origin], group[origin] != group[target], count)
    recurrent = exits[group] == 0
    last = np.zeros(count, np.int32)
    np.maximum.at(last, group, states)
    visited, depth = searched(moves, np.asarray(initial) > 0)
    root = np.where(recurrent, last[group], states)
    return Classes(root, recurrent, visited, depth, np.zeros_like(visited))  # pyright: ignore[reportArgumentType]


@jax.jit
def _by_sweeps(initial: Array, chain: Chain) -> Classes:
    """Finds the classes of a traced chain, by propagating labels along its possible moves."""
    moves = chain.possible_moves().collapsed()
    possible, following = weights(moves.config)[:, 0] > 0, successors(moves.config)[:, 0]
    states = jnp.arange(len(initial), dtype=np.int32)

    def best_reachable(labels: Array, better: Any) -> Array:
        """Gives each state the best label that it can reach, by `jnp.maximum` or `jnp.minimum`.

        The least must not be found by negating the labels. CUDA 13.0's assembler loses the signs in
        a maximum of three negated integers.
        """

        def sweep(state: tuple[Array, Array]) -> tuple[Array, Array]:
            old = state[0]
            ahead = jnp.where(possible, old[following], old[:, None])
            new = better(old, better.reduce(ahead, axis=-1))
            # A label is itself a state that can be reached, so its own label counts too. This
            # pointer jumping shortens the search.
            new = better(new, new[new])
            return new, some(new != old)

        return jax.lax.while_loop(lambda state: state[1], sweep, (labels, jnp.array(True)))[0]

    def onward(states: States) -> States:
        """Marks the states that are one possible move from these."""
        return moves.push(states.astype(initial.dtype)) > 0

    last = best_reachable(states, jnp.maximum)
    # A state is a root if it is the last (highest-numbered) state reachable from every state that
    # it can reach. All of those can come back to it, so together they are its closed class.
    recurrent, across = closure(best_reachable(last, jnp.minimum) == states, onward)
    visited, inward = closure(is_positive(initial), onward)
    depth = jnp.maximum(across, inward).astype(np.int32)
    # A visited state lingers unless moves that are certainly possible lead it to a closed class.
    config = with_weights(chain.config, _is_certain(weights(chain.config)))
    certain = Chain(_is_certain(chain.policy), config, chain.row_terms, chain.column_terms)
    leaving, _ = closure(recurrent, lambda x: certain.backup(x.astype(initial.dtype)) > 0)
    root = jnp.where(recurrent, last, states)
    return Classes(root, recurrent, visited, depth, visited & ~leaving)


def _is_certain(probabilities: Array) -> Array:
    """Gives 1 where a probability is positive however it was compiled, and otherwise 0.

    A difference such as 0.4 - 0.6t can be 0 outside `jit`, and leave a remainder inside it, where
    the product is not rounded. Such a remainder is below ε, and a multiple of about ε².
    """
    eps = float(jnp.finfo(probabilities.dtype).eps)
    may_be_remainder = (eps**3 < probabilities) & (probabilities < eps)
    return ((probabilities > 0) & ~may_be_remainder).astype(probabilities.dtype)
