"""Signs that a log's episodes are not in the order of their starts."""

import math
import warnings

import numpy as np

# Episodes look sorted if their rank correlation with position is this near to the most possible,
_NEARLY_SORTED = 0.98
# and if there are so many other orders that chance is no explanation.
_ORDERS = 10**7


def warn_if_sorted(episode: np.ndarray, reward: np.ndarray, terminated: np.ndarray) -> None:
    last_rewards = np.zeros(episode.max() + 1)
    last_rewards[episode] = reward
    lengths = np.bincount(episode)
    keys = {
        "total reward": np.bincount(episode, reward),
        "last reward": last_rewards,
        "length": lengths,
    }
    # Episodes that are all followed to one date are shorter the later they start. Their length
    # then explains their rewards too, so only those that ended can show a wrong order.
    ended = np.bincount(episode, terminated) > 0
    followed_to_a_date = _sortedness(lengths[~ended]) <= -_NEARLY_SORTED
    telling = ended if followed_to_a_date else slice(None)
    for name, values in keys.items():
        if (
            _has_many_orders(values[telling])
            and abs(_sortedness(values[telling])) >= _NEARLY_SORTED
        ):
            warnings.warn(
                f"The episodes look sorted by their {name}. A certificate is valid only if they "
                "are in the order of their starts, with none left out.",
                stacklevel=3,
            )
            return


def _has_many_orders(values: np.ndarray) -> bool:
    counts = np.unique(values, return_counts=True)[1]
    return math.lgamma(len(values) + 1) - sum(map(math.lgamma, counts + 1)) >= math.log(_ORDERS)


def _sortedness(values: np.ndarray) -> float:
    """From -1 if they never rise to 1 if they never fall, and 0 if they are all the same."""
    _, kinds, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks = (counts.cumsum() - counts / 2)[kinds]
    positions = np.arange(len(values)) - (len(values) - 1) / 2
    return float(ranks @ positions / (np.sort(ranks) @ positions)) if len(counts) > 1 else 0.0
