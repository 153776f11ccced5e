"""Problems from other libraries and from tables, and files to hand to someone else."""

from confbound.io._candidates import read_config
from confbound.io._csv import read_csv
from confbound.io._gymnasium import from_gymnasium
from confbound.io._load import load
from confbound.io._matrices import from_mdptoolbox, from_quantecon
from confbound.io._policy import read_policy, write_policy
from confbound.io._save import save

__all__ = [
    "from_gymnasium",
    "from_mdptoolbox",
    "from_quantecon",
    "load",
    "read_config",
    "read_csv",
    "read_policy",
    "save",
    "write_policy",
]
