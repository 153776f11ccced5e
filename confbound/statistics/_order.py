"""A test of whether two lists have each been sorted, which breaks any pairing between them.

In the order of their drawing, every arrangement of n samples is equally likely. An arrangement with
d descents consists of d + 1 rising runs, and is fixed by how many copies of each value go into each
run. If the value v occurs c(v) times, then the chance of d descents or fewer is therefore at most

    Π_v C(c(v) + d, d) / (n! / Π_v c(v)!)  =  Π_v (d + 1)(d + 2)…(d + c(v)) / n!.

That is tiny for a list that is sorted, whole or in batches, or grouped by value. Ties do no harm.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

_FALSE_ALARM = 1e-4


def are_both_sorted(lists: Float[Array, "2 n"], count: Int[Array, ""]) -> Bool[Array, ""]:
    """Returns whether both lists are fully sorted, or both look it and one is beyond doubt.

    Lists in the order of their drawing meet the second condition at most once in 10,000 times. Very
    short ones meet the first more often, but pairing those after sorting would be unsound too.
    One sorted list beside an unsorted one passes, since true pairs look so when sorted together.

    Args:
        count: How many entries of each list are samples. The rest is padding.
    """
    descents, log_chances = jax.vmap(_orderliness, (0, None))(lists, count)
    # This leaves out a constant list, beside which the order of the other does not matter.
    look_sorted = (log_chances <= math.log(3 / 4)).all()
    # Either of two lists can raise the alarm, by rising or by falling.
    is_beyond_doubt = (log_chances <= math.log(_FALSE_ALARM / 4)).any()
    return look_sorted & (is_beyond_doubt | (descents == 0).all())


def _orderliness(samples: Float[Array, " n"], count: Int[Array, ""]) -> tuple[Array, Array]:
    """Returns the number d of descents, and the log of the module's bound on its chance.

    If there are fewer ascents than descents, they are counted instead.
    """
    position = jnp.arange(len(samples))
    is_sample = position < count
    steps = jnp.where(is_sample[1:], jnp.diff(samples), 0)
    descents = jnp.minimum((steps < 0).sum(), (steps > 0).sum())
    ordered = jnp.sort(jnp.where(is_sample, samples, jnp.inf))
    earlier_copies = position - jnp.searchsorted(ordered, ordered)
    factors = (descents + earlier_copies + 1) / (position + 1)
    return descents, jnp.log(factors).sum(where=is_sample)
