"""Configurable MDPs, pairs of a policy and a configuration, and the Markov chains they make."""

from confbound.model._chain import Chain as Chain
from confbound.model._classes import (
    Classes as Classes,
    classes_of as classes_of,
)
from confbound.model._config import (
    Config as Config,
    Packed as Packed,
    Sparse as Sparse,
    align as align,
    as_sparse as as_sparse,
    average as average,
    backup as backup,
    dense as dense,
    on_support as on_support,
    outcome_rewards as outcome_rewards,
    push as push,
    side_by_side as side_by_side,
    successors as successors,
    support as support,
    weights as weights,
    with_weights as with_weights,
    without_rewards as without_rewards,
)
from confbound.model._horizon import (
    Clock as Clock,
    Discounting as Discounting,
    EpisodeClock as EpisodeClock,
    LongRun as LongRun,
    LongRunGuess as LongRunGuess,
)
from confbound.model._matrices import (
    kernel_matrix as kernel_matrix,
    packed_rows as packed_rows,
)
from confbound.model._mdp import (
    ConfMDP as ConfMDP,
    StorageError as StorageError,
    action_metric as action_metric,
    as_rows as as_rows,
    criterion as criterion,
    depends_on_support as depends_on_support,
    live_states as live_states,
    mdp_is_valid as mdp_is_valid,
    metrics_are_valid as metrics_are_valid,
    safe_discount as safe_discount,
    safe_initial as safe_initial,
    storage_error_of as storage_error_of,
    with_dtype as with_dtype,
    with_error as with_error,
)
from confbound.model._pair import (
    Pair as Pair,
    absorbing as absorbing,
    absorbing_config as absorbing_config,
    absorbing_policy as absorbing_policy,
    allowed_actions as allowed_actions,
    as_arrays as as_arrays,
    check_pair as check_pair,
    check_policy as check_policy,
    config_is_valid as config_is_valid,
    conform as conform,
    pair_is_valid as pair_is_valid,
    policy_is_valid as policy_is_valid,
    respects_available as respects_available,
)
from confbound.model._problem import Problem as Problem
from confbound.model._reach import (
    Reach as Reach,
    check_ends as check_ends,
    closure as closure,
    reach_of as reach_of,
    searched as searched,
)
from confbound.model._rewards import (
    RepeatedReward as RepeatedReward,
    TransitionReward as TransitionReward,
    all_rewards as all_rewards,
    all_transitions as all_transitions,
    raw_rewards as raw_rewards,
    reward_sizes as reward_sizes,
    rewards as rewards,
)
from confbound.model._search import (
    Moves as Moves,
    components as components,
    distinct_moves as distinct_moves,
    one_by_one as one_by_one,
)
