"""What a user declares about how wrong the model may be."""

from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from confbound.model import ConfMDP, live_states
from confbound.numerics import as_array, as_weights, concrete, float_dtype, locate

AXES = ("state", "action", "successor")
GUESSED = "The problem only guesses what some transitions pay that its table leaves out."


class Uncertainty(eqx.Module):
    """An uncertainty set: how far each true row p(s, a) may be from the model's.

    A model within the set is called a world. The rewards are known.

    Each row errs on its own, and the rows of terminal states do not err. A radius is one number or
    `[S, A]`. Given several kinds of set, the world is in all of them, and it is an error if
    they have no distribution in common.

    Args:
        relative: Each probability is within this share of the model's. The world reaches no
            successor that the model rules out.
        total_variation: So much of each row's probability may be anywhere, on any state.
        wasserstein: Each row is within this W₁ distance in the state metric. It too may reach any
            state, with less probability the further that is.
        lower, upper: Limits on each probability, in the shape of the configuration or of its
            `Sparse.probability`. The world reaches only successors whose upper limit is positive.
            The model need not lie within them. They describe the current configuration, so without
            `shared` a candidate that changes it gets no certificate.
        shared: Whether a row that the candidate changes keeps its error p - p̂. Otherwise it has
            an error of its own. A row whose probabilities change only by rounding always keeps it.
        elsewhere: With `lower` and `upper`, the probability that may be on any state besides.
        basis: "statistical" if the limits hold only with some confidence.

    Examples:
        >>> import confbound as cb
        >>> error = cb.robust.Uncertainty(relative=0.5, total_variation=0.25)
        >>> float(error.total_variation), error.wasserstein
        (0.25, None)
    """

    relative: Float[Array, "..."] | None
    total_variation: Float[Array, "..."] | None
    wasserstein: Float[Array, "..."] | None
    lower: Float[Array, "S A K"] | None
    upper: Float[Array, "S A K"] | None
    elsewhere: Float[Array, "..."] | None
    shared: bool = eqx.field(static=True)
    basis: Literal["proved", "statistical"] = eqx.field(static=True)

    def __init__(
        self,
        *,
        relative: ArrayLike | None = None,
        total_variation: ArrayLike | None = None,
        wasserstein: ArrayLike | None = None,
        lower: ArrayLike | None = None,
        upper: ArrayLike | None = None,
        shared: bool = False,
        elsewhere: ArrayLike | None = None,
        basis: Literal["proved", "statistical"] = "proved",
    ) -> None:
        if (lower is None) != (upper is None) or (lower is None and elsewhere is not None):
            raise ValueError("lower and upper must be given together, and elsewhere needs both.")
        if all(x is None for x in (relative, total_variation, wasserstein, lower)):
            raise ValueError("Give relative, total_variation, wasserstein, or lower and upper.")
        if basis not in ("proved", "statistical"):
            raise ValueError(f'basis must be "proved" or "statistical", not {basis!r}.')
        self.relative = _sizes("relative", relative, (0, 2))
        self.total_variation = _sizes("total_variation", total_variation, (0, 2))
        self.wasserstein = _sizes("wasserstein", wasserstein, (0, 2))
        self.elsewhere = _sizes("elsewhere", elsewhere, (0, 2))
        self.lower = _sizes("lower", lower, (3,))
        self.upper = _sizes("upper", upper, (3,))
        self.shared = bool(shared)
        self.basis = basis


def check_shapes(uncertainty: Any, shape: tuple[int, ...]) -> None:
    """Raises unless the uncertainty fits a configuration whose probabilities have `shape`."""
    if not isinstance(uncertainty, Uncertainty):
        raise ValueError(
            f"uncertainty must be a robust.Uncertainty, not {type(uncertainty).__name__}."
        )
    for name, array in vars(uncertainty).items():
        if eqx.is_array(array) and array.shape != shape[: array.ndim]:
            raise ValueError(f"{name} must have shape {shape[: array.ndim]}, not {array.shape}.")


def is_valid(uncertainty: Uncertainty) -> Bool[Array, ""]:
    """Returns whether all sizes are finite and not negative, even if they are traced."""
    return jnp.array([((x >= 0) & (x < jnp.inf)).all() for x in jax.tree.leaves(uncertainty)]).all()


def has_radius(uncertainty: Uncertainty) -> bool:
    """Returns whether a radius was given, and not only limits."""
    radii = uncertainty.relative, uncertainty.total_variation, uncertainty.wasserstein
    return any(radius is not None for radius in radii)


def used_rows(mdp: ConfMDP) -> Bool[Array, "S #A"]:
    """Marks the rows that a policy can use. The limits of the others may fail without harm."""
    return live_states(mdp)[:, None] & (True if mdp.available is None else mdp.available)


def _sizes(name: str, value: Any, axes: tuple[int, ...]) -> Array | None:
    """Checks a radius or limits, which must have one of the numbers of axes in `axes`."""
    if value is None:
        return None
    array = as_weights(name, value)
    array = as_array(name, array, float_dtype(array))
    if array.ndim not in axes:
        wanted = "one number or an array [S, A]" if 0 in axes else "an array [S, A, successors]"
        raise ValueError(f"{name} must be {wanted}, not shape {array.shape}.")
    known = concrete(array)
    if known is not None and (bad := ~(np.isfinite(known) & (known >= 0))).any():
        index, place = locate(bad, AXES[: array.ndim])
        raise ValueError(f"{name} is {known[index]:g}{place}, but must be finite and at least 0.")
    return array
