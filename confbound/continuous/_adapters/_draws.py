"""What the jaxpr of `randomize` shows: where its draws go, and which entries it overwrites.

Both are taint analyses. The first follows each random number to the fields that it reaches. The
second follows the entries that a user has changed. Neither samples any draws, so a change that
matters only once in a million episodes still counts as having an effect.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal
from jaxtyping import Array, PRNGKeyArray, PyTree

from confbound.continuous._system._params import mask_of, named_leaves
from confbound.continuous._system._policies import any_key
from confbound.continuous._system._tracing import is_draw
from confbound.numerics import is_traced

# It maps params and a key to the params of one episode.
Draw = Callable[[PyTree, PRNGKeyArray], PyTree]

_INDEXING = "slice", "dynamic_slice", "gather", "split", "unstack"
_WRITING = "scatter", "scatter-add", "dynamic_update_slice", "select_n", "concatenate", "stack"
# These only move entries about, to places that their integer or boolean operands decide.
_MOVES = *_INDEXING, *_WRITING, "pad", "broadcast_in_dim", "reshape", "squeeze", "transpose"
_ARITHMETIC = "add", "sub", "mul", "div", "neg", "abs", "max", "min", "clamp", "pow", "integer_pow"
_ELEMENTWISE = *_ARITHMETIC, "exp", "log", "sqrt", "select_n", "convert_element_type", "copy"


def sources_of_noise(draw: Draw, params: PyTree) -> dict[str, frozenset[Hashable]]:
    """Maps the path of each array that `draw` returns to the random numbers that it is made from.

    Each part that is taken out of a random vector counts as a source of its own.
    """
    program, names = _traced(draw, params, {})
    sources: dict[Any, frozenset[Hashable]] = {}

    def of(variable: Any) -> frozenset[Hashable]:
        return frozenset() if isinstance(variable, Literal) else sources.get(variable, frozenset())

    for equation in program.eqns:
        name, inherited = equation.primitive.name, frozenset().union(*map(of, equation.invars))
        for place, output in enumerate(equation.outvars):
            sources[output] = inherited | ({output} if is_draw(name) else set())
            if inherited and name in _INDEXING:
                # The same part of a vector is the same source, however often it is taken.
                index = [x.val for x in equation.invars if isinstance(x, Literal)]
                sources[output] |= {(inherited, place, f"{name}{equation.params}{index}")}
    return dict(zip(names, map(of, program.jaxpr.outvars), strict=True))


def overwritten(draw: Draw, params: PyTree, changed: Mapping[str, Any]) -> dict[str, Array]:
    """Marks the changed entries whose drawn values owe nothing to any of the changes.

    `changed` has booleans for some leaves, by their paths. An entry that `draw` works out again
    from another changed one is not marked, as with a total mass that follows the mass of a part.
    Leaves that `draw` passes on untouched are left out of the result.
    """
    with jax.ensure_compile_time_eval():
        try:
            program, names = _traced(draw, params, changed)
        except TypeError:
            # A changed Python number sets a shape or picks a branch, so it does have an effect.
            arrays = named_leaves(eqx.filter(params, eqx.is_array))
            changed = {name: flags for name, flags in changed.items() if name in arrays}
            program, names = _traced(draw, params, changed)
        inputs = [name for name in named_leaves(params) if name in changed]
        variables = dict(zip(inputs, program.jaxpr.invars[1:], strict=True))
        taints = _spread(program, {variables[name]: changed[name] for name in inputs})
        return {
            name: changed[name] & (_taint_of(output, taints) == 0)
            for name, output in zip(names, program.jaxpr.outvars, strict=True)
            if name in variables
            and output is not variables[name]
            and output.aval.shape == variables[name].aval.shape
        }


def _traced(draw: Draw, params: PyTree, inputs: Mapping[str, Any]) -> tuple[ClosedJaxpr, list[str]]:
    """Traces `draw` as a function of its key and of these leaves, and names its results."""
    names = []
    varying, fixed = eqx.partition(params, mask_of(params, inputs))

    def call(key: PRNGKeyArray, varying: PyTree) -> list[Any]:
        # Indices and masks are worked out now, so that they stand in the jaxpr as constants.
        with jax.ensure_compile_time_eval():
            drawn = draw(eqx.combine(varying, fixed), key)
        leaves = named_leaves(eqx.filter(drawn, eqx.is_array_like))
        names.extend(leaves)
        return list(leaves.values())

    # This puts the equations of jitted functions, such as `jnp.where`, in line with the others.
    with jax.disable_jit():
        return jax.make_jaxpr(call)(any_key(), varying), names


def _taint_of(variable: Any, taints: dict[Any, Array]) -> Array:
    """Returns a variable's taint, which is 0 throughout if no change has reached it."""
    shape = variable.aval.shape
    if isinstance(variable, Literal) or variable not in taints:
        return jnp.zeros(shape, np.float32)
    return taints[variable]


def _spread(program: ClosedJaxpr, changed: dict[Any, Any]) -> dict[Any, Array]:
    """Follows changed entries through a jaxpr. A taint is positive wherever a change may show.

    An operation that is not understood taints the whole of its result. So an overwritten entry may
    go unnoticed, but no other entry is taken for one.
    """
    taints = {variable: jnp.asarray(x, np.float32) for variable, x in changed.items()}
    constants = zip(program.jaxpr.constvars, program.consts, strict=True)
    known = {variable: x for variable, x in constants if not is_traced(x)}

    def operand(variable: Any) -> Any:
        """Returns the taint of an operand that is data, and the value, if known, of an index."""
        if jnp.issubdtype(variable.aval.dtype, jnp.floating):
            return _taint_of(variable, taints).astype(variable.aval.dtype)
        return variable.val if isinstance(variable, Literal) else known.get(variable)

    for equation in program.eqns:
        name, inputs = equation.primitive.name, equation.invars
        if not (
            tainted := [taints[x] for x in inputs if not isinstance(x, Literal) and x in taints]
        ):
            continue
        operands = list(map(operand, inputs)) if name in _MOVES else [None]
        if all(x is not None for x in operands):
            moved = equation.primitive.bind(*operands, **equation.params)
            results = moved if equation.primitive.multiple_results else [moved]
        elif name in _ELEMENTWISE:
            results = [sum(tainted)]
        else:
            results = [sum(x.sum() for x in tainted)] * len(equation.outvars)
        for output, taint in zip(equation.outvars, results, strict=True):
            taints[output] = jnp.broadcast_to(taint, output.aval.shape).astype(np.float32)
    return taints
