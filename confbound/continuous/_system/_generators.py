"""Notices when Python draws a random number while a user's function is traced.

Such a draw is compiled in as a constant, so every episode would get the same one. The jaxpr need
not show it, since `rng.random() < 0.2` is mostly False in every trace. But it changes the state of
its generator, so the states are compared before and after. A generator that is made without a seed
has no state to compare yet, but is seen to ask the operating system for one.
"""

import contextlib
import gc
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

import jax
import numpy as np

Result = TypeVar("Result")

_KINDS = np.random.Generator, np.random.RandomState, random.Random
# NumPy gets its seeds from the first of these, by way of `secrets.randbits`.
_ENTROPY = {id(x.__code__) for x in (random.SystemRandom.getrandbits, random.SystemRandom.random)}

# JAX reuses a trace only under the same value of this context.
_context = jax.make_user_context()


def global_states() -> bytes:
    """Returns the states of NumPy's and Python's global generators, to compare them later."""
    return pickle.dumps((np.random.get_state(legacy=False), random.getstate()))


def traced_afresh(call: Callable[[], Result]) -> tuple[Result, bool]:
    """Returns the result of a call that traces, and whether it drew a random number.

    JAX remembers the trace of a jitted function, a branch or a loop's body, and does not run their
    Python again. Here it does. Finding the generators takes about 0.1 s for a million objects.
    """
    kinds = {kind for base in _KINDS for kind in _family_of(base)}
    generators = [x for x in gc.get_objects() if type(x) in kinds]

    def states() -> bytes:
        # After `gc.freeze`, the global generators are not among the objects.
        return global_states() + pickle.dumps(list(map(_state_of, generators)))

    before = states()
    with _context(object()), _requests_for_entropy() as requests:
        result = call()
    return result, states() != before or bool(requests)


@contextlib.contextmanager
def _requests_for_entropy() -> Iterator[list[str]]:
    """Lists this thread's requests for the operating system's random numbers.

    Python has room for one profiler, so none are seen while the user's own is running.
    """
    requests = []

    def note(frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and id(frame.f_code) in _ENTROPY:
            requests.append(frame.f_code.co_name)

    with contextlib.ExitStack() as stack:
        if sys.getprofile() is None:
            stack.callback(sys.setprofile, None)
            sys.setprofile(note)
        yield requests


def _family_of(kind: type) -> list[type]:
    """Lists a class and all that derive from it. Looking these up is quicker than `isinstance`."""
    return [kind, *(x for child in kind.__subclasses__() for x in _family_of(child))]


def _state_of(generator: Any) -> Any:
    """Returns a generator's state. That of a `SystemRandom` never changes."""
    if isinstance(generator, random.Random):
        return random.Random.getstate(generator)
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state
