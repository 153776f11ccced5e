"""The result types that every bound shares."""

from typing import Any, Literal, NamedTuple, get_args

import equinox as eqx
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from confbound._arrays import float_dtype

Basis = Literal["proved", "statistical", "estimated", "as printed"]


class Interval(NamedTuple):
    """Two ends that enclose an exact value."""

    lower: Float[Array, "*batch"]
    upper: Float[Array, "*batch"]


class Certificate(eqx.Module):
    """The claim that `lower <= J(candidate) - J(current) <= upper`.

    It is never NaN. If `applies` is false, the estimate is not finite, or the penalty is NaN or
    negative, it claims nothing: `applies` is false and the interval is the whole line.

    Attributes:
        estimate: The middle of the interval, in units of return.
        penalty: Its half-width.
        applies: Whether the input was valid and the bound's hypothesis held.
        basis: What the claim rests on. A bound of your own is "estimated" until you say more.
        details: The constants that were used, by name. Not a stable interface.
    """

    estimate: Float[Array, "*batch"]
    penalty: Float[Array, "*batch"]
    applies: Bool[Array, "*batch"]
    basis: Basis = eqx.field(static=True)
    details: dict[str, Any]

    def __init__(
        self,
        estimate: ArrayLike,
        penalty: ArrayLike,
        *,
        applies: ArrayLike = True,
        basis: Basis = "estimated",
        details: dict[str, Any] | None = None,
    ) -> None:
        if basis not in get_args(Basis):
            raise ValueError(f"basis must be one of {get_args(Basis)}, not {basis!r}.")
        dtype = float_dtype(estimate, penalty)
        estimate, penalty = jnp.asarray(estimate, dtype), jnp.asarray(penalty, dtype)
        self.applies = jnp.asarray(applies, bool) & jnp.isfinite(estimate) & (penalty >= 0)
        self.estimate = jnp.where(self.applies, estimate, 0)
        self.penalty = jnp.where(self.applies, penalty, jnp.inf)
        self.basis = basis
        self.details = dict(details or {})

    @property
    def lower(self) -> Float[Array, "*batch"]:
        """The return improves by at least this much."""
        return self.estimate - self.penalty

    @property
    def upper(self) -> Float[Array, "*batch"]:
        """The return improves by at most this much."""
        return self.estimate + self.penalty

    @property
    def improves(self) -> Bool[Array, "*batch"]:
        """Whether the candidate is certified to be strictly better."""
        return self.lower > 0

    def __bool__(self) -> bool:
        raise TypeError("A Certificate is neither true nor false. Use its `.improves`.")

    def __repr__(self) -> str:
        if not eqx.is_array(self.estimate):
            return super().__repr__()
        return f"Certificate(lower={self.lower}, upper={self.upper}, basis={self.basis!r})"


def widened(certificate: Certificate, margin: ArrayLike, applies: ArrayLike = True) -> Certificate:
    """The same claim, weakened by a margin and a further condition."""
    return Certificate(
        certificate.estimate,
        certificate.penalty + margin,
        applies=certificate.applies & applies,
        basis=certificate.basis,
        details=certificate.details,
    )
