"""What every metric can do, with rounding allowed for: transport, and the steepest slope."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int

from confbound.numerics import (
    MAX_OPERATIONS,
    Interval,
    chunk_elements,
    growth,
    magnitude,
    map_chunks,
    refuse_large,
    round_up,
    total,
    underflow,
)

_REFINED_TOGETHER = 32
_MAX_SLOPES = 2**30


class Metric(eqx.Module):
    """A metric on the points 0, ..., size - 1. Build one with the functions of this module.

    Attributes:
        size: The number of points. Nothing else is public.

    Examples:
        >>> import confbound as cb
        >>> cb.metrics.grid((2, 3)).size
        6
    """

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The number of points."""

    @abc.abstractmethod
    def distance(self, i: Int[Array, "..."], j: Int[Array, "..."]) -> Float[Array, "..."]:
        """Broadcast distances, in the widest float available."""

    @abc.abstractmethod
    def diameter(self) -> Float[Array, ""]:
        """At least the largest distance."""

    @abc.abstractmethod
    def bracket(self, signed: Float[Array, "batch n"]) -> Interval:
        """W₁ between each row's positive and negative parts, before any allowance for rounding.

        A row whose mass is not zero may be balanced in any way that changes no more than that.
        """

    @abc.abstractmethod
    def restrict(self, points: Int[Array, " k"]) -> "Metric":
        """The metric among some points. Of repeated ones, only the first may carry weight."""

    def is_valid(self) -> Bool[Array, ""]:
        return jnp.array(True)

    def roundings(self, dtype: DTypeLike) -> float:
        """How inexact a distance is once cast to `dtype`, counted in roundings."""
        return 4

    def diameter_bound(self, dtype: DTypeLike) -> Float[Array, ""]:
        return round_up(self.diameter().astype(dtype), self.roundings(dtype))

    def bracket_roundings(self) -> int:
        """How inexact `bracket` is, relative to the diameter times the row's L1 norm."""
        return self.size + 8

    @property
    def bracket_is_cheap(self) -> bool:
        return False

    def quick_upper(self, signed: Float[Array, "batch n"]) -> Float[Array, " batch"]:
        """An upper end for `bracket` in linear time."""
        return total(magnitude(signed)) / 2 * self.diameter().astype(signed.dtype)

    @property
    def pair_count(self) -> int:
        """How many pairs of points decide a Lipschitz constant."""
        return self.size * (self.size - 1) // 2

    def pair(self, number: Int[Array, " k"]) -> tuple[Array, Array, Array]:
        """The two points and the distance of each numbered pair."""
        first = number % self.size
        second = (first + 1 + number // self.size) % self.size
        return first, second, self.distance(first, second)

    def seminorm(self, values: Float[Array, "n columns"], error: ArrayLike = 0) -> Array:
        """At least the Lipschitz constant of any column within `error` of one of these."""
        return steepest(_ValueSlopes(self, values, jnp.asarray(error, values.dtype)))

    def transport(
        self, signed: Float[Array, "*batch n"], error: ArrayLike, *, quick: bool = False
    ) -> Interval:
        """Encloses W₁(z₊, z₋) for every z of mass zero within L1 distance `error` of a row."""
        dtype, rows = signed.dtype, signed.reshape(-1, self.size)
        if quick:
            raw = Interval(jnp.zeros(len(rows), dtype), self.quick_upper(rows))
        else:
            raw = map_chunks(self.bracket, rows, elements_per_row=8 * self.size)
        lower, upper = (end.reshape(signed.shape[:-1]) for end in raw)
        mass = total(jnp.abs(signed))
        inexact = growth(self.bracket_roundings() + self.roundings(dtype), dtype)
        diameter, flushed = self.diameter().astype(dtype), jnp.where(mass > 0, underflow(dtype), 0)
        slack = jax.lax.stop_gradient((error + inexact * mass + flushed) * diameter + flushed)
        overflowed = ~jnp.isfinite(upper + slack)
        return Interval(
            jnp.where((lower > slack) & ~overflowed, lower - slack, 0),
            jnp.where(overflowed, jnp.inf, upper + slack),
        )


class Slopes(eqx.Module):
    """Rise over distance, for each deciding pair of points of a domain and each column."""

    domain: eqx.AbstractVar[Metric]

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]:
        """The number of columns, and how many numbers one slope reads."""

    @property
    @abc.abstractmethod
    def dtype(self) -> DTypeLike: ...

    @abc.abstractmethod
    def rise(self, first: Array, second: Array, column: Array, *, quick: bool) -> Array:
        """Upper bounds on the rises. The quick ones may be looser, unless `quick_is_tight`."""

    @property
    def quick_is_tight(self) -> bool:
        return True

    @property
    def count(self) -> int:
        return self.domain.pair_count * self.shape[0]

    def __call__(self, numbers: Array, *, quick: bool) -> Array:
        first, second, distance = self.domain.pair(numbers // self.shape[0])
        rise = self.rise(first, second, numbers % self.shape[0], quick=quick)
        info, distance = jnp.finfo(self.dtype), distance.astype(self.dtype)
        # Beyond this range, products with a distance could underflow unaccounted for.
        usable = (distance > info.eps**2) & (distance < info.eps**-2)
        slope = rise / jnp.where(usable, distance, 1) + jnp.where(rise > 0, info.tiny, 0)
        return jnp.where(usable, slope, jnp.inf)


class _ValueSlopes(Slopes):
    domain: Metric
    values: Float[Array, "n columns"]
    error: Float[Array, ""]

    @property
    def shape(self) -> tuple[int, int]:
        return 1, self.values.shape[1]

    @property
    def dtype(self) -> DTypeLike:
        return self.values.dtype

    def rise(self, first: Array, second: Array, column: Array, *, quick: bool) -> Array:
        return magnitude(self.values[first] - self.values[second]).max(-1) + 2 * self.error


def steepest(slopes: Slopes) -> Array:
    """An upper bound on the largest slope, or 0 if there is none."""
    if slopes.count == 0:
        return jnp.zeros((), slopes.dtype)
    refuse_large(
        f"A Lipschitz constant over {slopes.count:.3g} pairs of points",
        "Use a line, grid or graph metric, where only neighbours count, or use `certify` with "
        "kernel_lipschitz=None, which needs no constant.",
        # Slopes are numbered in int32, so the limit is met no later than that runs out.
        operations=slopes.count * max(slopes.shape[1], MAX_OPERATIONS // _MAX_SLOPES),
    )
    return round_up(_maximum(slopes), slopes.domain.roundings(slopes.dtype) + 6)


@jax.custom_jvp
def _maximum(slopes: Slopes) -> Array:
    return _search(slopes)[0]


@_maximum.defjvp
def _maximum_jvp(primals: tuple[Slopes], tangents: tuple[Slopes]) -> tuple[Array, Array]:
    value, number = _search(jax.lax.stop_gradient(*primals))
    _, tangent = jax.jvp(lambda slopes: slopes(number[None], quick=False)[0], primals, tangents)
    return value, tangent


def _search(slopes: Slopes) -> tuple[Array, Array]:
    """The largest slope and its number."""
    chunks = -(-slopes.count // max(1, chunk_elements() // slopes.shape[1]))
    size = -(-slopes.count // chunks)

    def visit(chunk: Array | int, best: tuple[Array, Array]) -> tuple[Array, Array]:
        numbers = jnp.minimum(chunk * size + jnp.arange(size), slopes.count - 1).astype("int32")
        quick = slopes(numbers, quick=True)
        if slopes.quick_is_tight:
            return _update(best, quick, numbers)

        # Only slopes whose quick bound is above the best so far can matter.
        def refine(state: tuple[Array, tuple[Array, Array]]) -> tuple[Array, tuple[Array, Array]]:
            pending, best = state
            bounds, top = jax.lax.top_k(pending, min(size, _REFINED_TOGETHER))
            refined = jnp.minimum(bounds, slopes(numbers[top], quick=False))
            return pending.at[top].set(0), _update(best, refined, numbers[top])

        best = jnp.where(jnp.isnan(quick).any(), jnp.inf, best[0]), best[1]
        return jax.lax.while_loop(lambda s: s[0].max() > s[1][0], refine, (quick, best))[1]

    start = jnp.zeros((), slopes.dtype), jnp.zeros((), "int32")
    return visit(0, start) if chunks == 1 else jax.lax.fori_loop(0, chunks, visit, start)


def _update(best: tuple[Array, Array], values: Array, numbers: Array) -> tuple[Array, Array]:
    value = jnp.where(jnp.isnan(values), jnp.inf, values).max()
    return jnp.maximum(value, best[0]), jnp.where(
        value > best[0], numbers[values.argmax()], best[1]
    )


def row_distances(
    metric: Metric,
    support: Int[Array, "*rows k"] | None,
    signed: Float[Array, "*rows k"],
    error: ArrayLike,
    *,
    quick: bool = False,
) -> Float[Array, "*rows"]:
    """The upper ends of `metric.transport`. Without a support, a row covers all points."""
    if support is None:
        return metric.transport(signed, error, quick=quick).upper
    shape, slots = signed.shape[:-1], signed.shape[-1]
    # Adding up the weights of a repeated point rounds.
    error = error + growth(slots, signed.dtype) * jax.lax.stop_gradient(jnp.abs(signed).sum(-1))

    def spread_out(rows: tuple[Array, Array, Array]) -> Array:
        support, signed, error = rows
        table = jnp.zeros((len(signed), metric.size), signed.dtype)
        table = table.at[jnp.arange(len(signed))[:, None], support].add(signed)
        return metric.transport(table, error, quick=quick).upper

    def on_support(row: tuple[Array, Array, Array]) -> Array:
        support, signed, error = row
        first = (support[:, None] == support).argmax(0)
        merged = jnp.where(first == jnp.arange(slots)[:, None], signed, 0).sum(1)
        return metric.restrict(support).transport(merged, error, quick=quick).upper

    rows = support.reshape(-1, slots), signed.reshape(-1, slots), jnp.ravel(error)
    if slots >= metric.size or (metric.bracket_is_cheap and slots**2 >= metric.size):
        return map_chunks(spread_out, rows, metric.size + slots).reshape(shape)
    return map_chunks(jax.vmap(on_support), rows, slots**2).reshape(shape)


class RowSlopes(Slopes):
    """W₁ between rows, over the distance between the points that the rows belong to.

    Attributes:
        domain: The metric along `axis`, which is 0 or 1. The other axis holds the columns.
        target: The metric on which each row is a distribution.
        error: The most by which a row differs, in L1, from the one it stands for.
    """

    domain: Metric
    target: Metric
    support: Int[Array, "m n k"] | None
    rows: Float[Array, "m n k"]
    error: Float[Array, ""]
    axis: int = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, int]:
        width = self.rows.shape[-1]
        reads = width if self.support is None else min(4 * width**2, self.target.size + width)
        return self.rows.shape[1 - self.axis], reads

    @property
    def dtype(self) -> DTypeLike:
        return self.rows.dtype

    @property
    def quick_is_tight(self) -> bool:
        return self.target.bracket_is_cheap

    def rise(self, first: Array, second: Array, column: Array, *, quick: bool) -> Array:
        one, other = ((i, column) if self.axis == 0 else (column, i) for i in (first, second))
        # This covers the subtraction too: each row's error counts one addition more than it has.
        error = 2 * self.error
        if self.support is None:
            signed = self.rows[one] - self.rows[other]
            return row_distances(self.target, None, signed, error, quick=quick)
        support = jnp.concatenate([self.support[one], self.support[other]], -1)
        signed = jnp.concatenate([self.rows[one], -self.rows[other]], -1)
        return row_distances(self.target, support, signed, error, quick=quick)
