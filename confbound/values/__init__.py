"""The values of a pair, and the advantages of a candidate over it."""

from confbound.values._advantages import Advantages, advantages
from confbound.values._allowance import (
    Flow,
    flow_residual,
    gain_error,
    occupancy_error,
    paper_allowance,
    penalty_error,
    recompilation_error,
    residual_allowance,
    robust_allowance,
    step_precision,
)
from confbound.values._baseline import Baseline, Critic, mean_reward
from confbound.values._change import Change, conform_step, on_change, shares_config
from confbound.values._evaluation import (
    UNCHANGED_EPSILONS,
    Evaluation,
    baseline_of,
    chain_of,
    evaluate,
    evaluate_quietly,
    is_reconfigured,
    is_solved_on_host,
    reconfigured,
    up_to_date,
)
from confbound.values._solution import solve_episodes
from confbound.values._solve import Method, solvers

__all__ = [
    "UNCHANGED_EPSILONS",
    "Advantages",
    "Baseline",
    "Change",
    "Critic",
    "Evaluation",
    "Flow",
    "Method",
    "advantages",
    "baseline_of",
    "chain_of",
    "conform_step",
    "evaluate",
    "evaluate_quietly",
    "flow_residual",
    "gain_error",
    "is_reconfigured",
    "is_solved_on_host",
    "mean_reward",
    "occupancy_error",
    "on_change",
    "paper_allowance",
    "penalty_error",
    "recompilation_error",
    "reconfigured",
    "residual_allowance",
    "robust_allowance",
    "shares_config",
    "solve_episodes",
    "solvers",
    "step_precision",
    "up_to_date",
]
