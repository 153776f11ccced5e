"""Two simple rules for single decisions, which a trained policy has to beat.

One takes the same action everywhere. The other is greedy in a sparse linear model of each action's
reward. Gradient ascent on importance weights finds neither if most features are noise. Both are
fitted on training rows, and only proposed: the user's policy imitates them, and is then judged.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from confbound.offpolicy._dataset import Dataset
from confbound.offpolicy._findings import OffPolicyQuestion
from confbound.offpolicy._network import Network

# A longer log is thinned for the model of the reward, so that its features fit in memory.
_MOST_NUMBERS = 2**24
_MOST_TERMS = 32
# The result is compared with every constant rule, which takes one pass over the log for each.
_MOST_ACTIONS = 1024


def has_simple_rules(data: Dataset) -> bool:
    """Says whether the rows are single decisions, each a choice among actions numbered from 0."""
    if data.episodes.order is not None or getattr(data.action, "ndim", None) != 1:
        return False
    action = np.asarray(data.action)
    return action.dtype.kind in "biu" and action.min() >= 0 and 0 < action.max() < _MOST_ACTIONS


def best_action(question: OffPolicyQuestion) -> int:
    """Returns the action that seems best to take everywhere.

    Each is scored by its weighted mean reward less a standard error, so that an action with a few
    lucky rows does not win.
    """
    data = question.data
    action = np.asarray(data.action, int)
    reward = np.asarray(data.reward, float) - float(question.task.least)
    weights = 1 / data.propensity.astype(float)
    if data.episodes.unit is not None:
        weights /= np.bincount(data.episodes.unit)[data.episodes.unit]
    totals, squares = np.bincount(action, weights), np.bincount(action, weights**2)
    seen = np.flatnonzero(totals)
    means = np.bincount(action, weights * reward)[seen] / totals[seen]
    totals, roots = totals[seen], np.sqrt(squares[seen])
    # The weights total less if the logging policy rules the action out in some rows. There it
    # counts at the least of the range, as it will in the certificate.
    support = np.minimum((totals + 4 * roots) / int(data.episodes.count), 1)
    return int(seen[(support * means - reward.std() * roots / totals).argmax()])


def simple_rules(data: Dataset, action: int, key: PRNGKeyArray) -> tuple[Network, Network | None]:
    """Returns the rule that always takes `action`, and the one from a model of the reward.

    Each takes the action with the highest score. The second is None if no feature seems to bear on
    which action is best.
    """
    size = sum(part.size for part in jax.tree.leaves(data.observation))
    rows = np.arange(0, len(data), 1 + size // _MOST_NUMBERS)
    observation = jax.tree.map(lambda x: np.asarray(x)[rows], data.observation)
    taken, reward = np.asarray(data.action, int)[rows], np.asarray(data.reward, float)[rows]
    count = max(int(taken.max()), action) + 1
    network = Network.on(observation, [], count, key)
    features = np.asarray(eqx.filter_jit(eqx.filter_vmap(network.hidden))(observation), float)

    def rule(weights: np.ndarray, biases: np.ndarray) -> Network:
        layer = jax.tree.map(jnp.full_like, network.layers[0], (weights, biases))
        return eqx.tree_at(lambda x: x.layers[0], network, layer)

    weights, biases = np.zeros((features.shape[1], count)), np.full(count, -np.inf)
    constant = rule(weights, np.arange(count) == action)
    # What the features do to every action alike is taken out first, since it is only noise here.
    reward = reward - features @ _forward_selection(features, reward, 1)[0]
    for each in np.unique(taken):
        own = taken == each
        weights[:, each], biases[each] = _forward_selection(features[own], reward[own], count)
    return constant, rule(weights, biases) if weights.any() else None


def _forward_selection(
    features: Float[np.ndarray, "rows inputs"], target: Float[np.ndarray, " rows"], models: int
) -> tuple[Float[np.ndarray, " inputs"], float]:
    """Fits least squares on the features that stand out, and returns the weights and the bias.

    Features enter one at a time, for as long as the best one explains more than the best of so many
    useless ones would in any of these `models`. That is the risk inflation criterion.
    """
    rows, inputs = features.shape
    means = features.mean(0)
    centred, residual = features - means, target - target.mean()
    threshold = 2 * np.log(max(inputs, 2) * models)
    # These are the features' squared lengths, less their parts along those that have entered.
    lengths = (centred**2).sum(0)
    chosen, basis = [], np.zeros((rows, 0))
    for _ in range(min(inputs, _MOST_TERMS, rows // 4)):
        explained = (residual @ centred) ** 2 / np.where(lengths > 1e-6 * rows, lengths, np.inf)
        if not explained.max() > threshold * np.mean(residual**2) + 1e-12 * (target @ target):
            break
        chosen.append(explained.argmax())
        direction = centred[:, chosen[-1]] - basis @ (basis.T @ centred[:, chosen[-1]])
        direction /= np.linalg.norm(direction)
        basis = np.c_[basis, direction]
        residual = residual - direction * (direction @ residual)
        lengths = lengths - (direction @ centred) ** 2
    weights = np.zeros(inputs)
    weights[chosen] = np.linalg.lstsq(centred[:, chosen], target - target.mean(), rcond=None)[0]
    return weights, target.mean() - means @ weights
