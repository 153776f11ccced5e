"""The values of a pair, and the advantages of a candidate over it."""

from confbound.values._advantages import Advantages as Advantages, advantages as advantages
from confbound.values._allowance import (
    Flow as Flow,
    flow_residual as flow_residual,
    long_run_allowance as long_run_allowance,
    occupancy_error as occupancy_error,
    paper_allowance as paper_allowance,
    penalty_error as penalty_error,
    recompilation_error as recompilation_error,
    residual_allowance as residual_allowance,
    robust_allowance as robust_allowance,
    step_precision as step_precision,
)
from confbound.values._baseline import (
    BaselineValues as BaselineValues,
    CentredRewards as CentredRewards,
    Critic as Critic,
    gain_error as gain_error,
    mean_reward as mean_reward,
    residual_error as residual_error,
)
from confbound.values._candidate import (
    solve_candidate as solve_candidate,
    with_solved_candidate as with_solved_candidate,
)
from confbound.values._change import (
    Change as Change,
    conform_step as conform_step,
    on_change as on_change,
)
from confbound.values._evaluation import (
    Evaluation as Evaluation,
    baseline_of as baseline_of,
    checked_config as checked_config,
    evaluate as evaluate,
    evaluate_quietly as evaluate_quietly,
    shares_config as shares_config,
    trimmed as trimmed,
    up_to_date as up_to_date,
)
from confbound.values._reconfigured import (
    UNCHANGED_EPSILONS as UNCHANGED_EPSILONS,
    is_reconfigured as is_reconfigured,
    reconfigured as reconfigured,
)
from confbound.values._relative_iteration import (
    DAMPING as DAMPING,
    relative_value_iteration as relative_value_iteration,
)
from confbound.values._solve import (
    solve as solve,
    values_from as values_from,
    visits_from as visits_from,
)
from confbound.values._systems import Solution as Solution, pose as pose, settle as settle
