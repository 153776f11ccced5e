"""Problems and logs from other libraries and from tables, and files to hand to someone else."""

from confbound._namespace import show_only_public_names
from confbound.io._kinds import kind_of_table as kind_of_table
from confbound.io._logs import (
    read_decisions,
    read_log,
    read_logged as read_logged,
    with_labels_of as with_labels_of,
)
from confbound.io._messages import listing as listing
from confbound.io._models import (
    from_gymnasium,
    from_mdpax,
    from_mdptoolbox,
    from_quantecon,
    from_storm,
    guessed_rewards as guessed_rewards,
    read_allowed as read_allowed,
    read_config,
    read_counts as read_counts,
    read_csv,
    read_policy,
    read_reward as read_reward,
    read_uncertain,
    start_distribution as start_distribution,
    with_policy as with_policy,
    write_policy,
)
from confbound.io._saved import (
    Rule as Rule,
    apply_policy,
    load,
    read_judged as read_judged,
    save,
    write_rule as write_rule,
)
from confbound.io._tables import (
    TABLE_ENDINGS as TABLE_ENDINGS,
    ending as ending,
    replacing as replacing,
    with_headings as with_headings,
)
from confbound.io._trials import Trials as Trials, read_trials as read_trials

__all__ = [
    "apply_policy",
    "from_gymnasium",
    "from_mdpax",
    "from_mdptoolbox",
    "from_quantecon",
    "from_storm",
    "load",
    "read_config",
    "read_csv",
    "read_decisions",
    "read_log",
    "read_policy",
    "read_uncertain",
    "save",
    "write_policy",
]

show_only_public_names(__name__)
