"""The loop and the step-size search, on numbers whose answers can be read off."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import confbound as cb
from confbound.search import Ascent, Height, Verdict, ascend, search, search_sizes

APPLIES, SILENT = cb.Certificate(0.0, 0.0), cb.Certificate(0.0, 0.0, applies=False)


def by_steps(*steps):
    return lambda point, _: (None if step is None else point + step for step in steps)


def up_to_ten(point, candidate, _, is_final=False):
    return Verdict(candidate, APPLIES, candidate - point if candidate <= 10 else -np.inf, is_final)


def test_the_best_candidate_that_passes_is_taken_and_a_near_tie_goes_to_the_first():
    run = search(0, [by_steps(1, 4), by_steps(4.01, 20)], up_to_ten, max_updates=9)
    assert (run.point, run.certified, run.reason) == (10, (4, 4, 1, 1), "converged")
    assert [verdict.reached for verdict in run.refused] == [11, 14, 14.01, 30]


def test_later_proposers_wait_until_they_are_needed():
    def hasty(*arguments):
        return up_to_ten(*arguments, is_final=True)

    def never(*_):
        pytest.fail("It was asked.")

    run = search(0, [by_steps(1), never], hasty, max_updates=3)
    assert (run.point, run.reason) == (3, "reached max_updates")
    assert search(0, [by_steps(4, None), never], up_to_ten, max_updates=9).point == 8


def test_a_negligible_gain_is_not_taken():
    assert search(0, [by_steps(9, 0.5)], up_to_ten, max_updates=9, tolerance=0.1).point == 9


@pytest.mark.parametrize(
    ("verdict", "reason"),
    [
        (Verdict(1, SILENT, -np.inf, False), "the bound does not apply"),
        (Verdict(1, APPLIES, 1, True, "the bound was wrong"), "the bound was wrong"),
    ],
)
def test_a_judge_can_end_the_run(verdict, reason):
    run = search(0, [by_steps(1)], lambda *_: verdict, max_updates=9)
    assert (run.point, run.reason) == (0, reason)


@pytest.mark.parametrize("library", [np, jnp])
@pytest.mark.parametrize(
    ("options", "rung", "tried"),
    [({}, 5, 6), ({"patience": 0}, 1, 2), ({"patience": 1}, 2, 4), ({"shortest": 5.5}, -1, 1)],
)
def test_sizes_are_searched_alike_in_python_and_compiled(library, options, rung, tried):
    gains = library.array([0, 9.0, 1, 2, 3, 2, -1])
    sizes = library.arange(6, 0, -1)
    found = search_sizes(lambda size, _: gains[size], sizes, 0.0, lambda x, y: x > y, **options)
    assert (found.rung, found.tried) == (rung, tried)


def test_an_ascent_stops_on_a_curved_constraint_at_its_best_point():
    def objective(x):
        return Height(x[0] + 2 * x[1], jnp.stack([1 - x @ x]))

    best, value = jax.jit(lambda x: ascend(objective, x, Ascent(None, 200)))(jnp.zeros(2))
    assert best @ best <= 1 and value == pytest.approx(5**0.5, rel=1e-3)
