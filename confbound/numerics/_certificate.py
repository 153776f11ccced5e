"""The result types that every bound shares, and the few ways in which a claim may be changed."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.dtypes import canonicalize_dtype
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from confbound.numerics._arrays import concrete, float_dtype, is_traced
from confbound.numerics._inputs import as_array
from confbound.numerics._rounding import growth, underflow

Basis = Literal["proved", "statistical", "estimated", "as printed"]
Subject = Literal["model", "worlds", "simulator", "log", "wins"]


def is_guaranteed(basis: Basis) -> bool:
    """Returns whether a claim on this basis may be called certified."""
    return basis in ("proved", "statistical")


class Interval(NamedTuple):
    """Two ends that enclose an exact value.

    Attributes:
        lower: At most the value.
        upper: At least the value.

    Examples:
        >>> import confbound as cb
        >>> lower, upper = cb.Interval(1.0, 3.0)
        >>> upper - lower
        2.0
    """

    lower: Float[Array, "*batch"]
    upper: Float[Array, "*batch"]


class WorldSet(eqx.Module):
    """The uncertainty (ambiguity) set of a robust certificate, whose members are called worlds.

    Attributes:
        uncertainty: The `robust.Uncertainty` that declares them.
        worst_action_values: A lower bound on the candidate's q in all worlds, less one constant.
        is_common: Whether a batch holds one `uncertainty` for all, without the batch's axes.
    """

    uncertainty: Any
    worst_action_values: Float[Array, "*batch S A"]
    is_common: bool = eqx.field(static=True, default=False)


class Compliance(NamedTuple):
    """Where an update stands with its constraints, on the same basis as its certificate.

    Attributes:
        margins: The candidate's return is at least this far above each level.
        breaches: The current params are at least this far below it. 0 if that is not certified.
        repairs: Whether the update was accepted for reducing a breach, whatever its gain.
    """

    margins: Float[Array, "*batch constraints"]
    breaches: Float[Array, "*batch constraints"]
    repairs: Bool[Array, "*batch"]


class Certificate(eqx.Module):
    """The claim that `lower <= J(candidate) - J(current) <= upper`.

    It is never NaN. If `applies` is false, the estimate is not finite, or the penalty is NaN or
    negative, it claims nothing: `applies` is false and the interval is (-∞, ∞).

    A batch of certificates can be indexed, like an array.

    Attributes:
        estimate: The middle of the interval, in units of return.
        penalty: Its half-width.
        applies: Whether the input was valid and the bound's hypothesis held.
        basis: What the claim rests on. Only "proved" and "statistical" are guarantees, and on any
            other basis `improves` is false. A bound of your own is "estimated" until you say more.
        about: Whose return it brackets: the "model" that was given, all the "worlds" in a set
            around it, a "simulator", or whatever produced a "log" of steps or returns. With
            "wins" it brackets no return, but the chance of winning a trial less that of losing.
        details: The constants that were used, by name. Not a stable interface.
        worlds: For a robust certificate, its `.uncertainty` and the `.worst_action_values` of the
            candidate. Otherwise None.
        compliance: For an update under constraints, its `.margins` above their levels, the
            `.breaches` of them by the current params, and whether it `.repairs` one. Otherwise
            None.

    Examples:
        >>> import confbound as cb
        >>> certificate = cb.Certificate(estimate=2.0, penalty=0.5, basis="proved")
        >>> float(certificate.lower), float(certificate.upper), bool(certificate.improves)
        (1.5, 2.5, True)
        >>> bool(cb.Certificate(estimate=2.0, penalty=0.5, basis="estimated").improves)
        False
    """

    estimate: Float[Array, "*batch"]
    penalty: Float[Array, "*batch"]
    applies: Bool[Array, "*batch"]
    basis: Basis = eqx.field(static=True)
    about: Subject = eqx.field(static=True)
    details: dict[str, Any]
    worlds: WorldSet | None
    compliance: Compliance | None

    def __init__(
        self,
        estimate: ArrayLike,
        penalty: ArrayLike,
        *,
        applies: ArrayLike = True,
        basis: Basis = "estimated",
        about: Subject = "model",
        details: dict[str, Any] | None = None,
        worlds: WorldSet | None = None,
        compliance: Compliance | None = None,
    ) -> None:
        if basis not in get_args(Basis):
            raise ValueError(f"basis must be one of {get_args(Basis)}, not {basis!r}.")
        if about not in get_args(Subject):
            raise ValueError(f"about must be one of {get_args(Subject)}, not {about!r}.")
        if worlds is not None and not (isinstance(worlds, WorldSet) and about == "worlds"):
            raise ValueError('worlds must come from a robust certificate, with about="worlds".')
        dtype = float_dtype(as_array("estimate", estimate), as_array("penalty", penalty))
        estimate = as_array("estimate", estimate, dtype)
        penalty = as_array("penalty", penalty, dtype)
        self.applies = jnp.asarray(applies, bool) & jnp.isfinite(estimate) & (penalty >= 0)
        self.estimate = jnp.where(self.applies, estimate, 0)
        self.penalty = jnp.where(self.applies, penalty, jnp.inf)
        self.basis = basis
        self.about = about
        self.details = dict(details or {})
        self.worlds = worlds
        self.compliance = compliance

    @property
    def lower(self) -> Float[Array, "*batch"]:
        """The return improves by at least this much."""
        return _without_narrowing(self.estimate) - _without_narrowing(self.penalty)

    @property
    def upper(self) -> Float[Array, "*batch"]:
        """The return improves by at most this much."""
        return _without_narrowing(self.estimate) + _without_narrowing(self.penalty)

    @property
    def improves(self) -> Bool[Array, "*batch"]:
        """Whether the candidate is certified to be strictly better. An estimate never is."""
        return (self.lower > 0) & is_guaranteed(self.basis)

    def __len__(self) -> int:
        if not self.applies.ndim:
            raise TypeError("This is one Certificate, not a batch.")
        return len(self.applies)

    def __getitem__(self, index: Any) -> "Certificate":
        """Indexes a batch like an array. Details that the whole batch shares stay as they are."""
        shape = (len(self), *self.applies.shape[1:])
        if not is_traced(index):
            # NumPy raises IndexError where JAX would give the nearest candidate's certificate.
            np.broadcast_to(False, shape)[index]
        # These are positions in the flattened batch. A traced index that is out of range gives -1.
        chosen = (
            jnp.arange(self.applies.size).reshape(shape).at[index].get(mode="fill", fill_value=-1)
        )

        def pick(leaf: Any) -> Any:
            if not eqx.is_array(leaf) or leaf.shape[: len(shape)] != shape:
                return leaf
            return jnp.asarray(leaf).reshape(-1, *leaf.shape[len(shape) :])[chosen]

        # An uncertainty that the batch shares has no batch axes, whatever its shape suggests.
        common = self.worlds.uncertainty if self.worlds and self.worlds.is_common else None
        picked = jax.tree.map(pick, self, is_leaf=lambda node: node is common)
        # A traced index cannot raise, so one that is out of range gets a certificate with no claim.
        return picked if not is_traced(index) else widened(picked, 0, applies=chosen >= 0)

    def __iter__(self) -> Iterator["Certificate"]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        raise TypeError("A Certificate is neither true nor false. Use its `.improves`.")

    def __repr__(self) -> str:
        if not eqx.is_array(self.estimate):
            return super().__repr__()
        text = f"lower={self.lower}, upper={self.upper}, basis={self.basis!r}"
        if self.about == "wins":
            text += ", about='wins'"
        if self.compliance is not None:
            text += "".join(f", {name}={x}" for name, x in self.compliance._asdict().items())
        if names := violated_names(self):
            advice = str(self.details.get("advice", ""))
            text += f", violated={names}" + (f", advice={advice!r}" if advice else "")
        return f"Certificate({text})"


def checked_certificate(certificate: object) -> Certificate:
    """Returns what a user's bound gave, and raises unless that is a `Certificate`."""
    if not isinstance(certificate, Certificate):
        raise ValueError(f"bound must return a Certificate, not {type(certificate).__name__}.")
    return certificate


def violated_names(certificate: Certificate) -> list[str]:
    """Lists the assumptions, such as declared constants, that were seen to fail."""
    flags = certificate.details.get("violated")
    if not isinstance(flags, dict) or is_traced(flags):
        return []
    return [name for name, flag in flags.items() if np.any(flag)]


def between_ends(
    lower: Array,
    upper: Array,
    *,
    applies: ArrayLike,
    basis: Basis,
    details: dict[str, Any],
    about: Subject = "model",
    worlds: WorldSet | None = None,
) -> Certificate:
    """Builds the certificate that the gain lies between `lower` and `upper`.

    Rounding or chance can leave the ends crossed, and they are then taken in the other order.
    """
    width = jnp.where(upper >= lower, upper - lower, lower - upper)
    fields = {"basis": basis, "about": about, "details": details, "worlds": worlds}
    return Certificate((lower + upper) / 2, width / 2, applies=applies, **fields)


def between_floats(lower: float, upper: float, basis: Basis) -> Certificate:
    """Builds a certificate about a log from float64 ends, widened for JAX's default dtype."""
    dtype = canonicalize_dtype(float)
    # This covers storing the middle and the half-width in that dtype, and recovering the ends.
    rounding = float(growth(8, dtype)) * max(abs(lower), abs(upper)) + underflow(dtype)
    penalty = abs(upper - lower) / 2 + rounding
    return Certificate(
        np.float64((lower + upper) / 2), np.float64(penalty), basis=basis, about="log"
    )


def _without_narrowing(array: Array) -> Any:
    """Hands a float64 array to NumPy if 64-bit mode is off.

    JAX would round it to the nearest float32, which may move an end of the interval inwards.
    """
    known = concrete(array) if array.dtype != canonicalize_dtype(array.dtype) else None
    return array if known is None else known


def widened(
    certificate: Certificate,
    margin: ArrayLike,
    applies: ArrayLike = True,
    details: dict[str, Any] | None = None,
) -> Certificate:
    """Adds `margin` to the half-width. The result applies only where `applies` is true as well."""
    return dataclasses.replace(
        certificate,
        penalty=certificate.penalty + margin,
        applies=certificate.applies & applies,
        details=certificate.details | (details or {}),
    )


def complying(certificate: Certificate, compliance: Compliance, is_allowed: Array) -> Certificate:
    """Attaches the state of the constraints to a certificate.

    If they rule out a candidate that gains, its certificate no longer applies, so that it cannot be
    taken for an improvement.

    Args:
        is_allowed: Whether the constraints permit the candidate.
    """
    is_ruled_out = (certificate.lower > 0) & ~is_allowed
    unmet = {f"constraints[{i}]": is_ruled_out & (x < 0) for i, x in enumerate(compliance.margins)}
    violated = certificate.details.get("violated", {}) | unmet
    details = certificate.details | {"violated": violated}
    applies = certificate.applies & ~is_ruled_out
    return dataclasses.replace(certificate, applies=applies, details=details, compliance=compliance)


def without_limits(certificate: Certificate) -> Certificate:
    """Drops an uncertainty set that has limits on each probability, before `vmap` returns it.

    The limits are as large as a configuration, and `vmap` would copy them for each candidate.
    `is_common` tells `with_limits` to put the set back.
    """
    worlds = certificate.worlds
    if worlds is None or worlds.uncertainty.lower is None:
        return certificate
    stripped = WorldSet(None, worlds.worst_action_values, is_common=True)
    return eqx.tree_at(lambda x: x.worlds, certificate, stripped)


def with_limits(batch: Certificate, bound: Callable[..., Certificate], current: Any) -> Certificate:
    """Puts back one copy of the limits that `without_limits` took from a batch.

    The limits describe the current pair, so all candidates share them. They are recovered by
    calling `bound`, which made the batch, once more on the `current` evaluation.
    """
    if batch.worlds is None or not batch.worlds.is_common:
        return batch
    worlds = dataclasses.replace(batch.worlds, uncertainty=_declared(bound, current))
    return eqx.tree_at(lambda x: x.worlds, batch, worlds)


@eqx.filter_jit
def _declared(bound: Callable[..., Any], current: Any) -> Any:
    """Returns the uncertainty of a robust bound. Under `jit`, nothing else is computed."""
    return bound(current, current.pair).worlds.uncertainty
