"""A problem with everything needed to improve it and to talk about it."""

from collections.abc import Callable, Iterable

import equinox as eqx
from jaxtyping import Array, PyTree

from confbound.model._mdp import ConfMDP
from confbound.model._pair import Pair, as_arrays
from confbound.numerics import as_labels


class Problem(eqx.Module):
    """An MDP, a family of pairs, where to start in it, and names for things.

    The loaders of `io` and the functions of `problems` return one.

    Attributes:
        mdp: The rewards, the discount and the start.
        family: A function `params -> Pair`, which says what may change.
        params: The starting parameters.
        state_labels: One text for each state. By default "0", "1" and so on.
        action_labels: The same for the actions.
        config_labels: The names of the configurations that a mixture family mixes, or empty.
        costs: Whether to report returns as costs. The MDP's rewards are minus those costs, and
            every value and certificate is still about rewards.

    Examples:
        >>> import confbound as cb
        >>> mdp = cb.ConfMDP([0.0, 1.0], 0.9, [1.0, 0.0])
        >>> pair = cb.Pair([0, 0], [[[1.0, 0.0], [0.0, 1.0]], [[0.0, 1.0], [1.0, 0.0]]])
        >>> problem = cb.Problem(mdp, *cb.families.tabular(mdp, pair), ["off", "on"])
        >>> problem.state_labels, problem.action_labels
        (('off', 'on'), ('0', '1'))
    """

    mdp: ConfMDP
    family: Callable[[PyTree], Pair]
    params: PyTree
    state_labels: tuple[str, ...] = eqx.field(static=True)
    action_labels: tuple[str, ...] = eqx.field(static=True)
    config_labels: tuple[str, ...] = eqx.field(static=True)
    costs: bool = eqx.field(static=True)

    def __init__(
        self,
        mdp: ConfMDP,
        family: Callable[[PyTree], Pair],
        params: PyTree,
        state_labels: Iterable[object] | None = None,
        action_labels: Iterable[object] | None = None,
        config_labels: Iterable[object] = (),
        costs: bool = False,
    ) -> None:
        self.mdp, self.family, self.params = mdp, family, params
        states, actions = eqx.filter_eval_shape(_policy, family, params).shape
        self.state_labels = as_labels("state_labels", state_labels, states)
        self.action_labels = as_labels("action_labels", action_labels, actions)
        self.config_labels = tuple(map(str, config_labels))
        self.costs = bool(costs)

    @property
    def pair(self) -> Pair:
        """The starting pair, `family(params)`."""
        return self.family(self.params)


def _policy(family: Callable[[PyTree], Pair], params: PyTree) -> Array:
    return as_arrays(family(params), "family(params)").policy
