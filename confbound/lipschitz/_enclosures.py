"""Interprets a jaxpr in interval arithmetic, to enclose its values and derivatives on a box.

The function's own jaxpr is read, since that of its Jacobian would hide `floor`, `sign`, casts and
`stop_gradient`. Here a value that may jump within the box has unbounded derivatives (slopes), and
so has the result of an operation with no rule. So a finite result proves that the function is
Lipschitz.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jaxtyping import Array

from confbound.lipschitz import _calculus as calculus, _intervals as iv
from confbound.lipschitz._calculus import Enclosure
from confbound.lipschitz._walk import Symbol, evaluated, is_impure, name_of, walk
from confbound.numerics import FULL, Interval, select

# The branches of these functions agree where they meet, so they do not jump.
_CONTINUOUS = {f"jax {x}" for x in ("leaky_relu", "elu", "celu", "hard_tanh", "sparse_plus")}
_WHOLE = {*_CONTINUOUS, *iv.UNARY, "jax _uniform"}
_ALL = slice(None)
# These operations only move numbers about. The slice picks the operands that are moved, and the
# other operands are indices.
_MOVES = {
    **dict.fromkeys(["broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "tile"], _ALL),
    **dict.fromkeys(["slice", "split", "concatenate", "stack", "unstack", "pad", "copy"], _ALL),
    **dict.fromkeys(["stop_gradient", "optimization_barrier", "name"], _ALL),
    "dynamic_slice": slice(1),
    "gather": slice(1),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
}
_SUMS = {"reduce_sum": _ALL, "cumsum": _ALL, "scatter-add": slice(0, 3, 2)}
_RISING_STEPS = ("floor", "ceil", "round", "sign")
_LOGIC = ("and", "or", "reduce_and", "reduce_or")


@dataclasses.dataclass
class Encloser:
    """The interpreter, for derivatives of one dtype along a fixed number of directions.

    Attributes:
        blame: For each operation, whether it has made a slope unbounded.
        is_continuous: Whether the program is known not to jump at its branches.
    """

    dtype: Any
    directions: int
    blame: dict[str, Array] = dataclasses.field(default_factory=dict)
    is_continuous: bool = False

    def run(self, program: Any, arguments: Sequence[Any]) -> list[Enclosure]:
        """Encloses the results of a jaxpr, whose arguments are enclosures or constants."""
        return [self.lifted(x) for x in self.follow(program, arguments)]

    def follow(self, program: Any, arguments: Sequence[Any]) -> list[Any]:
        """Does the same, but leaves a result that depends on no enclosure as a plain array."""
        return walk(program, arguments, self._apply, _WHOLE)

    def lifted(self, array: Any) -> Enclosure:
        """Turns a constant into an enclosure with derivative 0, and leaves an enclosure alone."""
        if isinstance(array, Enclosure):
            return array
        if isinstance(array, jax.Ref) or not _is_real(jax.typeof(array).dtype):
            return self.anything(array, False)
        array = jnp.asarray(array)
        if not jnp.issubdtype(array.dtype, jnp.floating):
            return self.stepping(iv.point(array), False)
        flat = self.stepping(
            iv.unbounded_where(jnp.isnan(array), iv.point(self._wide(array))), False
        )
        return Enclosure(flat.value, flat.slope, jnp.isnan(array).any())

    def stepping(self, value: Interval, jumps: Any) -> Enclosure:
        """Encloses a step function: its derivative is 0, and unbounded where it `jumps`."""
        return Enclosure(value, self._jumping(jnp.broadcast_to(jumps, value.lower.shape)))

    def anything(self, like: Any, moves: Any) -> Enclosure:
        """Encloses an array of which nothing is known but its type, and where it may vary."""
        slope = self._jumping(jnp.broadcast_to(moves, like.shape))
        if jnp.issubdtype(like.dtype, jnp.floating):
            ends, dtype = (-jnp.inf, jnp.inf), self.dtype
        elif jnp.issubdtype(like.dtype, jnp.integer):
            ends, dtype = (jnp.iinfo(like.dtype).min, jnp.iinfo(like.dtype).max), like.dtype
        elif like.dtype == np.bool:
            ends, dtype = (False, True), bool
        else:
            return Enclosure(None, slope)
        return Enclosure(Interval(*(jnp.full(like.shape, x, dtype) for x in ends)), slope)

    def _jumping(self, jumps: Array) -> Interval:
        """Returns derivatives that are unbounded where `jumps` is true, and 0 elsewhere."""
        flat = jnp.zeros((*jumps.shape, self.directions), self.dtype)
        return iv.unbounded_where(jumps[..., None], iv.point(flat))

    def _wide(self, array: Any) -> Array:
        return jnp.asarray(array, self.dtype)

    def _apply(self, equation: JaxprEqn, given: list[Any]) -> list[Enclosure]:
        """Encloses one equation's results, by its rule if it has one.

        It then allows for NaN and for division by a zero of either sign, and records any blame.
        """
        name = name_of(equation)
        operands = [self.lifted(x) for x in given]
        moves = _any([x.moves.any() for x in operands]) | is_impure(equation)
        flips = _any([x.may_flip.any() for x in operands])
        unknown = [self.anything(x.aval, moves | flips) for x in equation.outvars]
        has_rule = name in ("scan", "cond") or not is_impure(equation)
        results = (has_rule and self._ruled(name, equation, operands, given)) or unknown
        if (flips := _divisor_may_flip(name, equation, operands)) is not None:
            slope = iv.unbounded_where(flips[..., None], results[0].slope)
            results = [dataclasses.replace(results[0], slope=slope)]
        takes_nan = _any([x.may_be_nan for x in operands])
        results = [_after_nan(*each, takes_nan) for each in zip(results, unknown, strict=True)]
        if name not in ("scan", *_CONTINUOUS):
            is_culprit = _is_unbounded(results) & ~_is_unbounded(operands)
            self._accuse({name: is_culprit})
        follows = moves | _any([x.follows for x in operands])
        return [dataclasses.replace(x, follows=follows) for x in results]

    def _accuse(self, blame: dict[str, Array]) -> None:
        """Records the operations that have made a derivative unbounded."""
        for name, flags in blame.items():
            self.blame[name] = self.blame.get(name, False) | flags.any()

    def _ruled(
        self, name: str, equation: JaxprEqn, operands: list[Enclosure], given: list[Any]
    ) -> list[Enclosure] | None:
        """Applies the rule for an operation, or returns None if there is none.

        Args:
            operands: The operands as enclosures.
            given: The same operands as they came, which shows the ones that are constants.
        """
        if name == "scan":
            return self._scan(equation, operands)
        if name == "jax _uniform":
            return [self._uniform(equation, operands)]
        kinds = [x.aval.dtype for x in (*equation.invars, *equation.outvars)]  # pyright: ignore
        if not all(map(_is_real, kinds)):
            return None
        if name in _CONTINUOUS:
            inner = dataclasses.replace(self, is_continuous=True)
            return inner.run(equation.params["jaxpr"], given)
        if name == "cond":
            branches = [self.run(x, given[1:]) for x in equation.params["branches"]]
            return [self._choice(operands[0], cases) for cases in zip(*branches, strict=True)]
        if name == "select_n" and not isinstance(given[0], Symbol):
            return [_fixed_choice(operands[0].value.lower, operands[1:])]
        if name == "scatter" and equation.params["update_jaxpr"] is not None:
            return None
        if name in ("dot_general", "conv_general_dilated") and jnp.issubdtype(
            kinds[-1], jnp.floating
        ):
            return [self._bilinear(equation, list(map(self._as_floats, operands)), given)]
        is_float = all(jnp.issubdtype(kind, jnp.floating) for kind in (kinds[0], kinds[-1]))
        if name in _MOVES or (name in _SUMS and is_float):
            return self._linear(name, equation, operands)
        result = self._logical(name, equation, operands)
        if result is None and is_float:
            result = self._arithmetic(name, equation, operands, given)
        if result is not None:
            shape = equation.outvars[0].aval.shape  # pyright: ignore
            value = Interval(*(jnp.broadcast_to(x, shape) for x in result.value))
            slope = (jnp.broadcast_to(x, (*shape, self.directions)) for x in result.slope)
            return [Enclosure(value, Interval(*slope), result.may_be_nan)]
        if any(jnp.issubdtype(kind, jnp.floating) for kind in kinds):
            return None
        # Any operation on integers can simply be run, provided that they are known exactly.
        exact = [self.lifted(x) for x in evaluated(equation, [x.value.lower for x in operands])]
        return self._if_settled(operands, operands, exact, equation)

    def _uniform(self, equation: JaxprEqn, operands: list[Enclosure]) -> Enclosure:
        """Encloses a uniform draw as low + share·(high - low), for any share in [0, 1]."""
        key = operands[0]
        low, high = map(self._as_floats, operands[1:])
        share = self.anything(equation.outvars[0].aval, key.moves.any())
        share = Enclosure(Interval(*(jnp.clip(x, 0, 1) for x in share.value)), share.slope)
        width = calculus.add(high, calculus.negative(low))
        drawn = calculus.add(low, calculus.multiply(share, width))
        limits = low.value.lower, jnp.maximum(low.value.upper, high.value.upper)
        return Enclosure(Interval(*(jnp.clip(x, *limits) for x in drawn.value)), drawn.slope)

    def _if_settled(
        self,
        operands: list[Enclosure],
        integers: list[Enclosure],
        results: list[Enclosure],
        equation: JaxprEqn,
    ) -> list[Enclosure]:
        """Keeps `results` if the integers are known exactly, and otherwise knows nothing.

        The results must have been computed from the lower ends of those integers.
        """
        if not integers:
            return results
        moves = _any([x.moves.any() for x in operands])
        is_open = _any([~x.is_settled.all() for x in integers])
        return select(is_open, [self.anything(x.aval, moves) for x in equation.outvars], results)

    def _linear(self, name: str, equation: JaxprEqn, operands: list[Enclosure]) -> list[Enclosure]:
        """Encloses an operation that moves or adds up entries, by running it on each end."""
        places = range(len(operands))[(_MOVES | _SUMS)[name]]

        def moved(*arrays: Array) -> list[Array]:
            """Runs the operation on these arrays, with the indices at their lower ends."""
            if name == "scatter-add":
                # The equation's own adder is for its own dtype.
                options = {k: x for k, x in equation.params.items() if not k.startswith("update_")}
                return [
                    jax.lax.scatter_add(arrays[0], operands[1].value.lower, arrays[1], **options)
                ]
            chosen = dict(zip(places, arrays, strict=True))
            return evaluated(
                equation, [chosen.get(i, x.value.lower) for i, x in enumerate(operands)]
            )

        def enclosed(intervals: list[Interval]) -> list[Interval]:
            """Applies the operation to both ends, which is right since it is monotone."""
            lower, upper = (moved(*ends) for ends in zip(*intervals, strict=True))
            if name == "gather" and jnp.issubdtype(lower[0].dtype, jnp.floating):
                # An index that is out of bounds reads a constant, which may be NaN.
                return [iv.unbounded_where(jnp.isnan(lower[0]), Interval(lower[0], upper[0]))]
            if name in _MOVES:
                return list(map(Interval, lower, upper))
            (size,) = moved(*(iv.absolute(x).upper for x in intervals))
            return [iv.outwards(lower[0], upper[0], sum(x.lower.size for x in intervals), size)]

        values = enclosed([operands[i].value for i in places])
        slopes = jax.vmap(enclosed, -1, -1)([operands[i].slope for i in places])
        if name == "gather":
            constant = moved(jnp.zeros_like(operands[0].value.lower, self.dtype))[0] != 0
            slopes = [select(constant[..., None], self._jumping(~constant), slopes[0])]
        indices = [x for i, x in enumerate(operands) if i not in places]
        return self._if_settled(operands, indices, list(map(Enclosure, values, slopes)), equation)

    def _logical(
        self, name: str, equation: JaxprEqn, operands: list[Enclosure]
    ) -> Enclosure | None:
        """Encloses a comparison, a choice or a cast, or returns None for any other operation."""
        x, y = operands[0], operands[-1]
        if name == "select_n":
            return self._choice(x, operands[1:])
        if name in ("max", "min"):
            return calculus.larger(x, y) if name == "max" else calculus.smaller(x, y)
        if name in ("lt", "le", "gt", "ge"):
            compare = getattr(jax.lax, name)
            ends = compare(x.value.lower, y.value.upper), compare(x.value.upper, y.value.lower)
            value = Interval(ends[0] & ends[1], ends[0] | ends[1])
        elif name in ("eq", "ne"):
            may = (x.value.lower <= y.value.upper) & (y.value.lower <= x.value.upper)
            must = may & x.is_settled & y.is_settled
            value = Interval(must, may) if name == "eq" else Interval(~may, ~must)
        elif name == "not" and x.value.lower.dtype == np.bool:
            value = Interval(~x.value.upper, ~x.value.lower)
        elif name in _RISING_STEPS or (name in _LOGIC and x.value.lower.dtype == np.bool):
            ends = zip(*(each.value for each in operands), strict=True)
            value = Interval(*(evaluated(equation, end)[0] for end in ends))
        elif name == "convert_element_type":
            return self._cast(x, equation.params["new_dtype"])
        else:
            return None
        moves = x.moves.any() if name.startswith("reduce") else x.moves | y.moves
        return self.stepping(value, moves & (value.lower != value.upper))

    def _as_floats(self, x: Enclosure) -> Enclosure:
        """Converts an enclosure to the working dtype. Large integers may round on the way."""
        may_round = jnp.issubdtype(x.value.lower.dtype, jnp.integer)
        ends = self._wide(x.value.lower), self._wide(x.value.upper)
        return Enclosure(iv.outwards(*ends) if may_round else Interval(*ends), x.slope)

    def _cast(self, x: Enclosure, new: Any) -> Enclosure | None:
        """Encloses a change of dtype. A cast to integers or booleans is a step function."""
        if jnp.issubdtype(new, jnp.floating):
            # Half precision is too coarse a staircase to pass for a slope.
            if jnp.finfo(new).bits < 32:
                return None
            return self._as_floats(x)
        lower, upper = x.value
        if new == np.bool:
            value = Interval((lower > 0) | (upper < 0), (lower != 0) | (upper != 0))
            return self.stepping(value, x.moves & (value.lower != value.upper))
        value = Interval(lower.astype(new), upper.astype(new))
        limits = jnp.iinfo(new)
        fits = (self._wide(lower) >= limits.min / 2) & (self._wide(upper) <= limits.max / 2)
        cast = self.stepping(value, x.moves & (value.lower != value.upper))
        return calculus.where(fits, cast, self.anything(value.lower, x.moves))

    def _choice(self, index: Enclosure, cases: Sequence[Enclosure]) -> Enclosure:
        """Encloses the case that an index picks, which may jump if the index may change."""
        first, last = (end.astype("int32") for end in index.value)
        chosen = cases[0]
        for number, case in enumerate(cases[1:], 1):
            both = Enclosure(iv.hull(chosen.value, case.value), iv.hull(chosen.slope, case.slope))
            chosen = calculus.where(
                first >= number, case, calculus.where(last >= number, both, chosen)
            )
        jumps = index.moves & ~index.is_settled & (not self.is_continuous)
        slope = iv.unbounded_where(jumps[..., None], chosen.slope)
        return Enclosure(chosen.value, slope, _any([case.may_be_nan for case in cases]))

    def _arithmetic(
        self, name: str, equation: JaxprEqn, operands: list[Enclosure], given: list[Any]
    ) -> Enclosure | None:
        """Encloses an arithmetic operation on floats, or returns None if it has no rule."""
        x, y = operands[0], operands[-1]
        if name == "neg":
            return calculus.negative(x)
        if name in iv.UNARY:
            return calculus.unary(name, x)
        if name in ("add", "add_any", "sub"):
            return calculus.add(x, calculus.negative(y) if name == "sub" else y)
        if name == "mul":
            return calculus.unary("square", x) if given[0] is given[1] else calculus.multiply(x, y)
        if name == "div":
            return calculus.multiply(x, calculus.power(y, -1))
        if name == "integer_pow" and equation.params["y"] != 0:
            return calculus.power(x, equation.params["y"])
        if name == "pow":
            return self._power(x, y)
        if name == "clamp":
            return calculus.smaller(calculus.larger(operands[1], x), y)
        if name in ("reduce_max", "reduce_min"):
            axes = tuple(equation.params["axes"])
            if name == "reduce_max":
                return calculus.largest(x, axes)
            return calculus.negative(calculus.largest(calculus.negative(x), axes))
        return None

    def _power(self, x: Enclosure, y: Enclosure) -> Enclosure:
        """Encloses x**y, as exp(y log x) where x is positive.

        Elsewhere the exponent must be a constant, such as the 2.0 in x**2.0.
        """
        logarithm = calculus.multiply(self._as_floats(y), calculus.unary("log", x))
        raised = calculus.unary("exp", logarithm)
        exponent = self._wide(y.value.lower)
        is_whole = exponent % 1 == 0
        # For these exponents, subtracting 1 is exact.
        is_plain = (is_whole | (exponent >= 1)) & (jnp.abs(exponent) < 2**23)
        is_plain &= y.is_settled & ~y.moves & (is_whole | (x.value.lower >= 0))
        unknown = self.anything(raised.value.lower, x.moves | y.moves)
        otherwise = calculus.where(is_plain, calculus.constant_power(x, exponent), unknown)
        return calculus.where(x.value.lower > 0, raised, otherwise)

    def _bilinear(
        self, equation: JaxprEqn, operands: list[Enclosure], given: list[Any]
    ) -> Enclosure:
        """Encloses a matrix product or a convolution."""
        x, y = operands
        exact = {"precision": (FULL, FULL), "preferred_element_type": None}
        product = functools.partial(equation.primitive.bind, **equation.params | exact)
        terms = y.value.lower.size
        if equation.primitive.name == "dot_general":
            summed = equation.params["dimension_numbers"][0][1]
            terms = math.prod(y.value.lower.shape[axis] for axis in summed)
        varies = isinstance(given[0], Symbol), isinstance(given[1], Symbol)
        enclosed = functools.partial(iv.bilinear, product, terms=terms, varies=varies)
        slopes = []
        if varies[0]:
            slopes.append(jax.vmap(enclosed, (-1, None), -1)(x.slope, y.value))
        if varies[1]:
            slopes.append(jax.vmap(enclosed, (None, -1), -1)(x.value, y.slope))
        value = enclosed(x.value, y.value)
        moving = _any([each.moves.any() for each in operands])
        slope = functools.reduce(iv.add, slopes)
        return Enclosure(value, Interval(*(jnp.where(moving, end, 0) for end in slope)))

    def _scan(self, equation: JaxprEqn, operands: list[Enclosure]) -> list[Enclosure]:
        """Encloses a `lax.scan`, by scanning its body's enclosure."""
        options = equation.params
        # Later versions of JAX group the operands in a tree.
        if "ft_in" in options:
            fixed, carried, _ = (len(list(x)) for x in options["ft_in"].update(operands).unpack())
        else:
            fixed, carried = options["num_consts"], options["num_carry"]

        def step(carry: list[Enclosure], rows: list[Enclosure]) -> tuple[list[Enclosure], Any]:
            inner = dataclasses.replace(self, blame={})
            results = inner.run(options["jaxpr"], [*operands[:fixed], *carry, *rows])
            return results[:carried], (results[carried:], inner.blame)

        start = operands[fixed : fixed + carried]
        for_each_step = functools.partial(jnp.broadcast_to, shape=options["length"])
        rows = [
            Enclosure(x.value, x.slope, *map(for_each_step, (x.may_be_nan, x.follows)))
            for x in operands[fixed + carried :]
        ]
        order = {"length": options["length"], "reverse": options["reverse"]}
        last, (stacked, blame) = jax.lax.scan(step, start, rows, **order)
        self._accuse(blame)
        return [*last, *(Enclosure(x.value, x.slope, x.may_be_nan.any()) for x in stacked)]


def _fixed_choice(index: Array, cases: Sequence[Enclosure]) -> Enclosure:
    """Encloses the case that a constant index picks, which takes far less work than `_choice`."""

    def picked(index: Array, intervals: list[Interval]) -> Interval:
        def end(*ends: Array) -> Array:
            alike = (x.astype(jnp.result_type(*ends)) for x in ends)
            return jax.lax.select_n(jnp.broadcast_to(index, ends[0].shape), *alike)

        return jax.tree.map(end, *intervals)

    value = picked(index, [case.value for case in cases])
    slope = picked(index[..., None], [case.slope for case in cases])
    return Enclosure(value, slope, _any([case.may_be_nan for case in cases]))


def _divisor_may_flip(name: str, equation: JaxprEqn, operands: list[Enclosure]) -> Array | None:
    """Marks where a division may meet a zero of either sign, and so jump from -inf to inf.

    The result is None for an operation that does not divide.
    """
    if name == "pow":
        return operands[0].may_flip & (operands[1].value.lower < 0)
    if name == "rsqrt" or (name == "integer_pow" and equation.params["y"] < 0):
        return operands[0].may_flip
    return operands[1].may_flip if name == "div" else None


def _is_real(dtype: Any) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))


def _any(flags: Sequence[Array]) -> Array:
    return functools.reduce(jnp.logical_or, flags, jnp.array(False))


def _is_unbounded(enclosures: Sequence[Enclosure]) -> Array:
    """Returns whether any of the derivatives has an infinite end."""
    return _any([jnp.isinf(end).any() for x in enclosures for end in x.slope])


def _after_nan(result: Enclosure, unknown: Enclosure, takes_nan: Array) -> Enclosure:
    """Allows for an operand that may be NaN, and notes whether the result may be.

    NaN spreads through floats, and can make anything of a comparison or a cast. It can arise only
    where a value has no bound.
    """
    if result.value is None:
        return result
    if not jnp.issubdtype(result.value.lower.dtype, jnp.floating):
        return calculus.where(takes_nan, unknown, result)
    is_unbounded = ~jnp.isfinite(jnp.stack(result.value)).all()
    return Enclosure(result.value, result.slope, takes_nan | result.may_be_nan | is_unbounded)
