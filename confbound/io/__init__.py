"""Problems and logs from other libraries and from tables, and files to hand to someone else."""

from confbound._namespace import show_only_public_names
from confbound.io._arrays import from_mdpax, from_mdptoolbox, from_quantecon
from confbound.io._build import start_distribution as start_distribution
from confbound.io._candidates import read_config
from confbound.io._csv import read_csv
from confbound.io._decisions import (
    is_decisions as is_decisions,
    read_decisions,
    read_logged as read_logged,
)
from confbound.io._files import listing as listing, replacing as replacing
from confbound.io._formats import TABLE_ENDINGS as TABLE_ENDINGS, ending as ending
from confbound.io._gymnasium import from_gymnasium
from confbound.io._judged import read_judged as read_judged
from confbound.io._log import read_log, with_labels_of as with_labels_of
from confbound.io._log_columns import (
    is_log as is_log,
    require_known_headings as require_known_headings,
)
from confbound.io._policy import (
    read_allowed as read_allowed,
    read_policy,
    read_reward as read_reward,
    write_policy,
)
from confbound.io._rules import Rule as Rule, apply_policy, write_rule as write_rule
from confbound.io._saved import load, save
from confbound.io._uncertain import (
    guessed_rewards as guessed_rewards,
    read_counts as read_counts,
    read_uncertain,
    uncertain_columns as uncertain_columns,
)

__all__ = [
    "apply_policy",
    "from_gymnasium",
    "from_mdpax",
    "from_mdptoolbox",
    "from_quantecon",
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
