"""Numbers as text. A bound is rounded outwards, so that what is printed is still true."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Decimal, localcontext
from typing import SupportsFloat


def nearest(value: SupportsFloat) -> str:
    return _rounded(float(value), ROUND_HALF_EVEN)


def down(value: SupportsFloat) -> str:
    return _rounded(float(value), ROUND_FLOOR)


def up(value: SupportsFloat) -> str:
    return _rounded(float(value), ROUND_CEILING)


def _rounded(value: float, rounding: str) -> str:
    """Four decimals, or four digits where decimals would hide the sign or run too long."""
    if not math.isfinite(value):
        return str(value)
    if value == 0:
        return "0.0000"
    with localcontext(rounding=rounding):
        return format(Decimal(value), ".4f" if 1e-3 <= abs(value) < 1e9 else ".3e")
