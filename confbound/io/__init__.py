"""Problems and logs from other libraries and from tables, and files to hand to someone else."""

from confbound.io._files import replacing as replacing
from confbound.io._messages import listing as listing
from confbound.io.archives import load, save
from confbound.io.assembly import (
    read_allowed as read_allowed,
    read_policy,
    read_reward as read_reward,
    start_distribution as start_distribution,
    write_policy,
)
from confbound.io.libraries import from_gymnasium, from_mdpax, from_mdptoolbox, from_quantecon
from confbound.io.logs import (
    NOT_INDICES as NOT_INDICES,
    is_log as is_log,
    read_log,
    with_labels_of as with_labels_of,
)
from confbound.io.sheets import TABLE_ENDINGS as TABLE_ENDINGS, ending as ending
from confbound.io.tables import (
    guessed_rewards as guessed_rewards,
    read_config,
    read_counts as read_counts,
    read_csv,
    read_uncertain,
    uncertain_columns as uncertain_columns,
)

__all__ = [
    "from_gymnasium",
    "from_mdpax",
    "from_mdptoolbox",
    "from_quantecon",
    "load",
    "read_config",
    "read_csv",
    "read_log",
    "read_policy",
    "read_uncertain",
    "save",
    "write_policy",
]
