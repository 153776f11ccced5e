"""What we write and read back: problems as .npz files, and policies on features as tables."""

from confbound.io._saved._judged import read_judged as read_judged
from confbound.io._saved._load import load as load
from confbound.io._saved._rules import (
    Rule as Rule,
    apply_policy as apply_policy,
    write_rule as write_rule,
)
from confbound.io._saved._save import save as save
