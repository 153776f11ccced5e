"""The checked record of steps that both kinds of log are built on.

Every way in, whether arrays, a table or another library's dataset, ends in `logs.Log` or
`offpolicy.Dataset`, and those call the checks here. So each check is written once, and it judges
the values of a column, whatever its heading.
"""

from confbound.steps._assumptions import (
    ASSUMPTIONS as ASSUMPTIONS,
    Assume as Assume,
    assumptions as assumptions,
    how_to_assume as how_to_assume,
)
from confbound.steps._check import check_episodes as check_episodes
from confbound.steps._design import design_holds as design_holds, possible_strata as possible_strata
from confbound.steps._drift import (
    check_fixed_logging_policy as check_fixed_logging_policy,
    propensities_drift as propensities_drift,
)
from confbound.steps._episodes import (
    MISSING as MISSING,
    BadRow as BadRow,
    arrange as arrange,
    end_flags as end_flags,
    none_of as none_of,
    numbered as numbered,
)
from confbound.steps._groups import (
    combined as combined,
    in_order_of as in_order_of,
    next_in_group as next_in_group,
)
from confbound.steps._markov import check_markov as check_markov
from confbound.steps._propensities import (
    check_drawn_afresh as check_drawn_afresh,
    propensities_hold as propensities_hold,
)
from confbound.steps._provenance import (
    TrainingRows as TrainingRows,
    mark_trained as mark_trained,
    row_keys as row_keys,
    training_rows_of as training_rows_of,
)
from confbound.steps._record import Column as Column, Steps as Steps, as_columns as as_columns
