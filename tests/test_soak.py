"""A seeded slice of `make soak`."""

import pytest

from tests.soak import BOUNDS, Shape, soak

RESIDUAL = "certify", "certify, lookahead 0"


@pytest.mark.parametrize(
    ("shape", "names", "exact"),
    [
        (Shape("line", 4, 2, 3), tuple(BOUNDS), False),
        (Shape("discrete", 5, 3, 3, slots=3, cut=True), (*RESIDUAL, "coupled"), False),
        (Shape("euclidean", 3, 1, 1, cut=True), ("coupled",), False),
        (Shape("line", 1, 3, 2), RESIDUAL, False),
        (Shape("line", 3, 2, 3), (*RESIDUAL, "total_variation"), True),
    ],
)
def test_no_certificate_misses(shape, names, exact):
    count = 150 if exact else 3000
    tally = soak(shape, count, seed=1, exact=exact, names=names)
    for name in names:
        assert tally[name, "missed"] == 0
        assert tally[name, "finite"] >= (count if name in RESIDUAL else count / 3)
    assert tally[names[0], "positive"] > count / 100
