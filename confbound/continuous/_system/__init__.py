"""A simulator as the user writes it, and the traced, checked form in which it is run.

`_system` and `_declared` hold what the user gives. `_simulator` is the only way to run it: it
traces the user's functions (`_tracing`) and calls them through `_calls`.
"""
