"""A test of whether lists have been sorted, which breaks their pairing and their order in time.

In the order of their drawing, every arrangement of n samples is equally likely. An arrangement with
d descents consists of d + 1 rising runs, and is fixed by how many copies of each value go into each
run. If the value v occurs c(v) times, then the chance of d descents or fewer is therefore at most

    Π_v C(c(v) + d, d) / (n! / Π_v c(v)!)  =  Π_v (d + 1)(d + 2)…(d + c(v)) / n!.

That is tiny for a list that is sorted, whole or in batches, or grouped by value. Ties do no harm.

A little noise hides an order from the descents, as when a list is sorted by a rounded value or by a
correlate. So a second test marks each sample as high or low, and forecasts each mark from those
just before it. Divide the chance that the forecasts give to the whole list by its chance under a
random arrangement. That likelihood ratio has a mean of at most 1, so by Markov's inequality it
reaches 1/α with a chance of at most α. The same holds for the mean of several such ratios.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

# Each of two lists can raise an alarm in three ways: by rising, by falling, or by being forecast.
_CHANCE_OF_EACH_ALARM = 2.5e-5
# The forecasts look back over so many samples. Short windows see a list that is sorted in batches.
_WINDOWS = (1, 4, 16, 64)


def are_both_sorted(lists: Float[Array, "2 n"], count: Int[Array, ""]) -> Bool[Array, ""]:
    """Returns whether both lists are fully sorted, or both look it and one is beyond doubt.

    Lists in the order of their drawing meet the second condition at most 1.5 times in 10,000. Very
    short ones meet the first more often, but pairing those after sorting would be unsound too.
    One sorted list beside one in random order passes, since a pairing at random does no harm.

    Args:
        count: How many entries of each list are samples. The rest is padding.
    """
    descents, log_chances = _evidence(lists, count)
    # This leaves out a constant list, beside which the order of the other does not matter.
    look_sorted = (log_chances <= math.log(3 / 4)).all()
    is_beyond_doubt = (log_chances <= math.log(_CHANCE_OF_EACH_ALARM)).any()
    return look_sorted & (is_beyond_doubt | (descents == 0).all())


def is_any_sorted(lists: Float[Array, "lists n"]) -> Bool[Array, ""]:
    """Returns whether one of the lists is beyond doubt not in the order of its drawing.

    That is all it takes to mislead a bet that stops early. The chance of a false alarm is at most
    1.5 in 10,000, as for `are_both_sorted`.
    """
    _, log_chances = _evidence(lists, jnp.array(lists.shape[1]))
    return (log_chances <= math.log(2 * _CHANCE_OF_EACH_ALARM / len(lists))).any()


def _evidence(lists: Float[Array, "lists n"], count: Int[Array, ""]) -> tuple[Array, Array]:
    """Returns each list's descents, and the log of a bound on the chance of so orderly a list."""
    descents, log_chances = jax.vmap(_orderliness, (0, None))(lists, count)
    log_ratios = jax.vmap(_predictability, (0, None))(lists, count)
    # The inverse of a likelihood ratio bounds a chance too, and the stronger test counts.
    return descents, jnp.minimum(log_chances, -log_ratios)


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
    # The k-th copy of a value gives the factor d + k, and the positions make up n!.
    factors = (descents + earlier_copies + 1) / (position + 1)
    return descents, jnp.log(factors).sum(where=is_sample)


def _predictability(samples: Float[Array, " n"], count: Int[Array, ""]) -> Float[Array, ""]:
    """Returns the log of the module's likelihood ratio, averaged over thresholds and windows."""
    is_sample = jnp.arange(len(samples)) < count
    least = samples.min(where=is_sample, initial=jnp.inf)
    greatest = samples.max(where=is_sample, initial=-jnp.inf)
    # Neither threshold depends on the order. The second sets rare large values apart.
    thresholds = jnp.stack([samples.mean(where=is_sample), least / 2 + greatest / 2])
    is_high = (samples > thresholds[:, None]) & is_sample
    by_window = jax.vmap(_log_likelihood_ratio, (None, None, 0))
    log_ratios = jax.vmap(by_window, (0, None, None))(is_high, count, jnp.array(_WINDOWS))
    return jax.nn.logsumexp(log_ratios) - math.log(log_ratios.size)


def _log_likelihood_ratio(
    is_high: Bool[Array, " n"], count: Int[Array, ""], window: Int[Array, ""]
) -> Float[Array, ""]:
    """Compares forecasts from the last `window` marks with those of a random arrangement."""
    position = jnp.arange(len(is_high))
    highs = is_high.sum()
    earlier_highs = jnp.cumsum(is_high) - is_high

    def alike(high: Array, among: Array) -> Array:
        """Counts the marks that equal the one at each position, if `high` of `among` are high."""
        return jnp.where(is_high, high, among - high)

    start = jnp.maximum(position - window, 0)
    recent = alike(earlier_highs - earlier_highs[start], position - start)
    # The share in the whole list counts as one more sample, so that no forecast is 0.
    forecast = (recent + alike(highs, count) / count) / (position - start + 1)
    # In a random arrangement, the next mark is drawn evenly from those that are left.
    at_random = alike(highs - earlier_highs, count - position) / (count - position)
    return jnp.log(forecast / at_random).sum(where=position < count)
