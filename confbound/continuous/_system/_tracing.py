"""What a jaxpr shows of a user's function: what it reads, and where its noise comes from.

A certificate takes its episodes for independent samples. They are so only if each draws its noise
from its own key, so a system that draws from anything else is refused here. The method is a taint
analysis: the episode's key is followed through the jaxpr to every primitive that draws.
"""

import collections
import contextlib
import enum
import hashlib
import itertools
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Literal
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import PyTree

from confbound.continuous._system._generators import global_states, traced_afresh
from confbound.continuous._system._params import named_leaves
from confbound.numerics import digest_of_constants, inner_programs

Result = TypeVar("Result")

# These primitives of `jax.random` only make or convert keys.
_KEYS = {f"random_{name}" for name in ("seed", "split", "fold_in", "clone", "wrap", "unwrap")}
_LOOPS = ("scan", "while")
_NOT_JAX = ("gym", "gymnasium", "torch")
# These are the latest functions, with their programs, that were found to draw nothing in Python.
_cleared: collections.deque[Any] = collections.deque(maxlen=64)

USE_RETURNS = (
    "For a Gymnasium environment, or a policy in NumPy or PyTorch, run the episodes yourself and "
    "give their returns to confbound.certify_returns. If the environment has a table of "
    "transitions, confbound.io.from_gymnasium reads that."
)


class Hazard(enum.Enum):
    """A way in which episodes may come to share their noise. Each value is its error message."""

    RBG = (
        'The system draws from a key of the kind "rbg" or "unsafe_rbg", which vmap does not keep '
        "apart between episodes. Derive its keys from the one that reset, policy or step is given, "
        "and do not pass impl= to jax.random."
    )
    KEYLESS = (
        "The system draws with jax.lax.rng_uniform, which takes no key, so many episodes would "
        "share one draw. Use jax.random.uniform, with the key that reset, policy or step is given."
    )
    CALLBACK = (
        "The system gets values from Python through a callback, such as jax.pure_callback. "
        "Episodes run side by side, so they would share any state or random numbers in it. Pass "
        "the callback its state and its noise as arguments, and draw that noise with jax.random. "
        "Once its result depends on its arguments alone, give the system pure_callbacks=True. For "
        "a simulator that must stay in Python, use confbound.trials.run."
    )
    FROZEN = (
        "The system's noise is frozen: it draws from a key that is the same in every episode, such "
        "as one that is closed over, among the params, or made from a fixed seed. Draw from the "
        "key that reset, policy or step is given. In Flax, keep nnx.Rngs among the params, pass "
        'rngs=nnx.Rngs(key) to nnx.Dropout, or pass rngs={"dropout": key} to apply. If the draw is '
        "meant to stay, as a fixed random map is, give the system frozen_noise=True. The "
        "certificate is then about that one draw."
    )


class Noise(NamedTuple):
    """Records where a program's random numbers come from.

    Attributes:
        varies: For each array of its result, whether that depends on the episode's key.
        hazards: The ways in which it may get random numbers that are not the episode's own.
    """

    varies: tuple[bool, ...]
    hazards: frozenset[Hazard]


class Program(NamedTuple):
    """Records what one of the user's functions computes now, as far as a trace of it shows.

    Attributes:
        operations: A digest of its jaxpr.
        numbers: A digest of the constants that it has captured.
        reads: The names of the arrays among the params that its result depends on.
        captures: The names of those that it does not read from the params, but closes over.
    """

    operations: bytes
    numbers: bytes
    reads: frozenset[str]
    captures: frozenset[str]
    noise: Noise

    def differs_from(self, other: "Program") -> bool:
        """Says whether the two compute different functions of their arguments."""
        return self.operations != other.operations or self.numbers != other.numbers


def trace(
    function: Callable[..., Any],
    system: PyTree,
    params: PyTree,
    *inputs: PyTree,
    varies: Sequence[bool] = (),
) -> tuple[Program, PyTree]:
    """Traces `function(system, params, *inputs)`, and returns its program and its result's shapes.

    `varies` says which of the arrays among the inputs depend on the episode's key.
    """
    closed, result, _ = eqx.filter_make_jaxpr(function)(system, params, *inputs)
    # Eliminating dead code shows which of the inputs the result really depends on.
    live, used = dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals))
    arrays = named_leaves(eqx.filter(params, eqx.is_array))
    # The jaxpr's inputs are the system's arrays, then those of the params, and then the rest.
    first = len(jax.tree.leaves(eqx.filter(system, eqx.is_array)))
    varying = itertools.compress(closed.jaxpr.invars[first + len(arrays) :], varies)
    reads = frozenset(itertools.compress(arrays, used[first:]))
    constants = set(map(id, closed.consts))
    program = Program(
        operations=hashlib.sha256(f"{used}{live}".encode()).digest(),
        numbers=digest_of_constants(ClosedJaxpr(live, closed.consts)),
        reads=reads,
        captures=frozenset(name for name, x in arrays.items() if id(x) in constants) - reads,
        noise=_noise_of(live, set(varying)),
    )
    return program, result


def without_draws_in_python(
    traces: Callable[[], tuple[tuple[Program, ...], Result]], code: PyTree
) -> tuple[tuple[Program, ...], Result]:
    """Returns the result of `traces()`, and raises if Python draws noise during such a call.

    Such a draw would be compiled in as a constant. A first trace may draw for an innocent reason,
    such as an import, or hide a draw in a part that JAX has traced before. So the functions are
    traced again from scratch, and must then draw nothing and have the same constants. That is slow,
    so it is done only when they or their programs are new, or a global generator has moved.

    Args:
        traces: Traces some functions, and returns their programs and any other result.
        code: A pytree that holds those functions.
    """
    before = global_states()
    programs, result = traces()
    leaves, structure = jax.tree.flatten(eqx.filter(code, eqx.is_array_like, inverse=True))
    identity = programs, structure, *leaves
    # With the hash in front, other entries are passed over without calling a user's `__eq__`.
    entry = hash(identity), identity
    if entry not in _cleared or global_states() != before:
        (again, _), has_drawn = traced_afresh(traces)
        if has_drawn or [x.numbers for x in programs] != [x.numbers for x in again]:
            raise ValueError(
                "The system's noise is frozen: it draws random numbers outside JAX, so every "
                "episode would get the one draw that was compiled. Draw them with jax.random, from "
                "the key that reset, policy or step is given. If it draws none, then another "
                "thread does, or a value has changed since a jitted function read it. Pause that "
                f"thread, or call jax.clear_caches(). {USE_RETURNS}"
            )
        _cleared.append(entry)
    return programs, result


def check_noise(programs: Sequence[Program], *, frozen_noise: bool, pure_callbacks: bool) -> None:
    """Raises unless each episode draws from its own key, or the user has declared otherwise."""
    is_waived = {Hazard.FROZEN: frozen_noise, Hazard.CALLBACK: pure_callbacks}
    for hazard in Hazard:
        if any(hazard in x.noise.hazards for x in programs) and not is_waived.get(hazard):
            raise ValueError(hazard.value)


def with_traced_floats(call: Callable[..., Result], *trees: PyTree) -> Result:
    """Calls `call(*trees)` with their Python floats as arrays or, if that fails, as they are.

    If that code cannot be traced either way, the error says what to use instead.
    """
    # A Python float is static under `jit`, so each new value would be compiled again.
    traced = jax.tree.map(lambda x: jnp.asarray(x) if type(x) is float else x, trees)
    needs_floats = jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError
    try:
        with contextlib.suppress(*needs_floats):
            return call(*traced)
        return call(*trees)
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        libraries = {str(frame.f_globals.get("__name__")).split(".")[0] for frame, _ in frames}
        needs_values = isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
        if not needs_values and libraries.isdisjoint(_NOT_JAX):
            raise
        raise ValueError(
            f"JAX could not trace the system's functions, and raised {type(error).__name__}. They "
            f"must be written in jax.numpy, with no Python branch on a state. {USE_RETURNS}"
        ) from error


def refuse_gymnasium(name: str, value: Any) -> None:
    """Raises if it is a Gymnasium environment, or a method of one."""
    kinds = type(getattr(value, "__self__", value)).__mro__
    # Gymnasium's functional environments are written in JAX, and have another base class.
    bases = (kind for kind in kinds if kind.__name__ in ("Env", "VectorEnv"))
    if any(kind.__module__.split(".")[0] in _NOT_JAX for kind in bases):
        raise ValueError(f"{name} is from Gymnasium, but it must be written in JAX. {USE_RETURNS}")


def is_draw(primitive: str) -> bool:
    """Says whether a primitive takes a key as its first operand, and gives random numbers.

    A new JAX may give a sampler a primitive of its own, as 0.12 does for `poisson`. So every
    `random_*` primitive counts as a draw, unless it is known only to handle keys.
    """
    is_sampler = primitive.startswith("random_") and primitive not in _KEYS
    return is_sampler or primitive in ("raw_bits", "rng_bit_generator")


def _noise_of(program: Any, varying: set[Any]) -> Noise:
    """Follows the variables that depend on the episode's key through a jaxpr, to each draw.

    `varying` starts as the inputs that depend on the key, and grows with each equation that reads
    one.
    """

    def vary(variables: Sequence[Any]) -> tuple[bool, ...]:
        return tuple(not isinstance(x, Literal) and x in varying for x in variables)

    hazards: set[Hazard] = set()
    for equation in program.eqns:
        name, inputs = equation.primitive.name, vary(equation.invars)
        hazards.update(_hazards_of(equation, inputs))
        outputs = (any(inputs),) * len(equation.outvars)
        bodies = [getattr(inner, "jaxpr", inner) for inner in inner_programs(equation)]
        for body in bodies:
            # Calls, branches and loops all pass their last operands on.
            inner = _noise_of(body, set(itertools.compress(body.invars[::-1], inputs[::-1])))
            hazards |= inner.hazards
            # A plain call, such as a jitted reset, is followed output by output.
            is_call = len(bodies) == 1 and name not in _LOOPS and len(body.invars) == len(inputs)
            if is_call and len(inner.varies) == len(outputs):
                outputs = inner.varies
        varying.update(itertools.compress(equation.outvars, outputs))
    return Noise(vary(program.outvars), frozenset(hazards))


def _hazards_of(equation: Any, varies: Sequence[bool]) -> Iterator[Hazard]:
    """Yields the hazards of one equation. `varies` says which operands depend on the key."""
    name = equation.primitive.name
    if is_draw(name) and not varies[0]:
        yield Hazard.FROZEN
    # Under `vmap`, XLA's generator reads only the first key of the batch.
    if name == "rng_bit_generator" or is_draw(name) and "rbg" in str(equation.invars[0].aval.dtype):
        yield Hazard.RBG
    if name == "rng_uniform":
        yield Hazard.KEYLESS
    # A callback with no result can only print or log. Those of Equinox's `error_if`, which Diffrax
    # and Lineax use, only raise an error.
    if name.endswith("callback") and equation.outvars:
        function = getattr(equation.params["callback"], "callback_func", None)
        if getattr(function, "__module__", None) != "equinox._errors":
            yield Hazard.CALLBACK
