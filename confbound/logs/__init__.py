"""Certificates from logs, when nobody has the model."""

from confbound.logs._certify import certify, diagnose, estimate
from confbound.logs._diagnosis import Diagnosis as Diagnosis
from confbound.logs._improve import improve
from confbound.logs._log import Log, with_more_labels as with_more_labels

__all__ = ["Log", "certify", "diagnose", "estimate", "improve"]
