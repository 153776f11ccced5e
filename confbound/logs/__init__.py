"""Certificates from a log of states, actions and rewards, for users who have no model."""

from confbound._namespace import show_only_public_names
from confbound.logs._certify import ReplayDiagnosis as ReplayDiagnosis, certify, diagnose, estimate
from confbound.logs._improve import improve
from confbound.logs._log import Log, with_more_labels as with_more_labels

__all__ = ["Log", "certify", "diagnose", "estimate", "improve"]

show_only_public_names(__name__)
