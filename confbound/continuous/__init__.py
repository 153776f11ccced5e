"""Certified updates from a simulator."""

from confbound._namespace import show_only_public_names
from confbound.continuous._adapters import from_brax, from_gymnax
from confbound.continuous._certify import certify, certify_batch
from confbound.continuous._derivation import constants_on_box
from confbound.continuous._guard import guard
from confbound.continuous._improve import improve, safe_update
from confbound.continuous._limits import declares_limits as declares_limits
from confbound.continuous._networks import lipschitz_bound, shift_bound
from confbound.continuous._params import check_alike as check_alike, part_way as part_way
from confbound.continuous._system import Constants, Problem, System
from confbound.continuous._theorems import coupled, decoupled, terms

__all__ = [
    "Constants",
    "Problem",
    "System",
    "certify",
    "certify_batch",
    "constants_on_box",
    "coupled",
    "decoupled",
    "from_brax",
    "from_gymnax",
    "guard",
    "improve",
    "lipschitz_bound",
    "safe_update",
    "shift_bound",
    "terms",
]

show_only_public_names(__name__)
