"""Certificates from logs with features, in which the propensity of each action was recorded."""

from confbound._namespace import show_only_public_names
from confbound.offpolicy._baseline import fit_baseline
from confbound.offpolicy._certify import certify
from confbound.offpolicy._dataset import Dataset, keys_of as keys_of
from confbound.offpolicy._diagnosis import Diagnosis as Diagnosis, diagnose
from confbound.offpolicy._improve import improve
from confbound.offpolicy._network import Network as Network
from confbound.offpolicy._weights import Baseline

__all__ = ["Baseline", "Dataset", "certify", "diagnose", "fit_baseline", "improve"]

show_only_public_names(__name__)
