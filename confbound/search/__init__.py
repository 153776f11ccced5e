"""The search that models, simulators and logs share: propose, judge, accept.

A proposer suggests candidates by any means, and is never trusted. A judge certifies each candidate,
and is never skipped. So a fault in a proposer can cost a gain, but cannot make a certificate false.
"""

from confbound.search._ascent import GOOD_ENOUGH, Ascent, Height, ascend
from confbound.search._constraints import Constraint, FirstFailure, checked_constraints
from confbound.search._costs import Cost, Price
from confbound.search._directions import Point, Sliding
from confbound.search._improvement import Improvement, Reason
from confbound.search._loop import Proposer, Run, Verdict, check_stopping_rule, search
from confbound.search._sizes import choose, repeat, search_sizes

__all__ = [
    "GOOD_ENOUGH",
    "Ascent",
    "Constraint",
    "Cost",
    "FirstFailure",
    "Height",
    "Improvement",
    "Point",
    "Price",
    "Proposer",
    "Reason",
    "Run",
    "Sliding",
    "Verdict",
    "ascend",
    "check_stopping_rule",
    "checked_constraints",
    "choose",
    "repeat",
    "search",
    "search_sizes",
]
