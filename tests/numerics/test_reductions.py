"""Long reductions, which are made in pairs so that XLA keeps each in one kernel."""

import jax
import numpy as np
import pytest

from confbound.numerics import depth, every, extremes, growth, peak, some, span, total


@pytest.mark.optimised
@pytest.mark.parametrize("count", [33, 65, 4096, 8100, 300_000])
def test_the_levels_of_a_sum_are_not_merged(count, in_32_bits):
    """One running sum would lose every term after the first."""
    terms = np.full(count, 0.99 * 2.0**-24, "f")
    terms[0] = 1
    exact = terms.sum(dtype=float)
    assert abs(float(jax.jit(total)(terms)) - exact) <= growth(depth(count), np.float32) * exact


def test_extremes_and_flags_match_numpy_and_keep_nan():
    values = np.random.default_rng(0).normal(size=(70, 3)) - 1
    assert extremes(values) == (values.min(), values.max())
    assert (span(values), peak(values)) == (np.ptp(values), np.abs(values).max())
    slope = 1.0 * (values == values.max()) - (values == values.min())
    np.testing.assert_array_equal(jax.jit(jax.grad(span))(values), slope)
    for flags in (values > 0, values > -9, values > 9):
        assert (every(flags), some(flags)) == (flags.all(), flags.any())
    values[40, 1] = np.nan
    assert np.isnan([*extremes(values), peak(values)]).all()
