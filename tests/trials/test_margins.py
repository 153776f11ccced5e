"""The margins of a sequential test, for outcomes that float32 or the range cannot hold."""

import numpy as np
import pytest

import confbound as cb
from tests.single import wide

pytestmark = [pytest.mark.optimised, pytest.mark.usefixtures("in_32_bits")]


@pytest.fixture(autouse=True)
def fresh_plans():
    """`tests/mutation.py` must see each margin being computed."""
    cb.trials._state.plan_of.cache_clear()


def after(current, candidate, count=300, **options):
    test = cb.trials.sequential(budget=count, **options)
    state = test.init()
    for _ in range(count):
        state, certificate = test.step(state, current, candidate)
    return certificate


def test_outcomes_that_float32_cannot_tell_apart():
    assert wide(after(1e6, 1e6 + 0.03, return_range=(1e6, 1e6 + 1)).upper) >= 0.03


def test_outcomes_that_are_flushed_to_zero():
    found = after(0, 1e-39, return_range=(0, 2e-39))
    assert wide(found.lower) <= 1e-39 <= wide(found.upper) < 1e-20


def test_wins_that_float32_cannot_tell_apart():
    assert after(1e9, 1e9 + 1, wins=True).lower > 0.9


def test_outcomes_that_have_rounded_to_just_outside_the_range():
    plan = cb.trials._state.plan_of(
        cb.trials.sequential(budget=1, return_range=(0, 1)).init()._settings, np.dtype(float)
    )
    least, greatest = plan.accepted
    assert plan.width < greatest - least <= plan.width + plan.rounding
    assert after(-9e-7, 1 + 9e-7, return_range=(0, 1)).improves
