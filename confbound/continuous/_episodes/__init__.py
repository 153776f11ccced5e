"""Certificates from paired episodes, and the judge and the guard that are built on them.

`_certify` checks the input, and `_comparison` traces the system. `_limits` bounds how far apart two
paired returns can be, `_rollouts` runs the episodes, and `_experiment` turns them into an interval.
"""
