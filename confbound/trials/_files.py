"""A test's state in a JSON file, so that trials can go on another day.

The file holds the settings and the wealth of every bet. JSON writes each float exactly, so a test
that is saved and loaded gives the same certificates as one that never stopped.
"""

import json
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.dtypes import canonicalize_dtype

from confbound.numerics import ENABLE_FLOAT64, as_array
from confbound.trials._sequential import checked_settings
from confbound.trials._state import State, initial

# A change to the grid of means, or to the arrays of `State`, needs a new version.
_VERSION = 1
_MARK = "confbound_trials"
_MAX_BYTES = 2**28


def save(path: str | os.PathLike[str], state: State) -> None:
    """Writes a test's state to a JSON file. A crash while it writes leaves the old file whole.

    Always go on from the latest state. Going back to an earlier one would leave trials out.

    Examples:
        >>> import confbound as cb
        >>> test = cb.trials.sequential(budget=50, return_range=(0, 1))
        >>> cb.trials.save("test.json", test.step(test.init(), 0, 1)[0])
        >>> int(cb.trials.load("test.json").pairs)
        1
    """
    write(path, state)


def load(path: str | os.PathLike[str]) -> State:
    """Reads the state that `trials.save` wrote, for the `step` of a test with the same settings.

    Returns:
        The `State`.

    Examples:
        >>> import confbound as cb
        >>> test = cb.trials.sequential(budget=50, return_range=(0, 1))
        >>> cb.trials.save("test.json", test.init())
        >>> state, certificate = test.step(cb.trials.load("test.json"), 0, 1)
    """
    return read(path)[0]


def write(path: str | os.PathLike[str], state: State, **notes: Any) -> None:
    """Writes a state, with any notes that JSON can hold."""
    if not isinstance(state, State) or state.pairs.ndim:
        raise ValueError("state must be that of one test, from its init() or step().")
    contents = {
        _MARK: _VERSION,
        "settings": state._settings._asdict(),
        "dtype": state.certificate.estimate.dtype.name,
        "notes": notes,
        "arrays": [np.asarray(x).tolist() for x in jax.tree.leaves(state)],
    }
    draft = Path(f"{os.fspath(path)}.part")
    with draft.open("w") as file:
        file.write(json.dumps(contents))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def read(path: str | os.PathLike[str]) -> tuple[State, dict[str, Any]]:
    """Reads a state and its notes."""
    try:
        if (size := Path(path).stat().st_size) > _MAX_BYTES:
            raise ValueError(f"it has {size:,} bytes, and the limit is {_MAX_BYTES:,}")
        contents = json.loads(Path(path).read_bytes())
        if contents[_MARK] != _VERSION:
            raise ValueError(f"it has format version {contents[_MARK]}, so upgrade confbound")
        return _state_in(contents), dict(contents["notes"])
    except (KeyError, TypeError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is damaged, or was not written by trials.save.") from error
    except ValueError as error:
        raise ValueError(f"Cannot go on from {path}: {error}") from error


def _state_in(contents: dict[str, Any]) -> State:
    """Checks the saved settings, and puts the saved arrays in place of those of a new state."""
    given, dtype = contents["settings"], np.dtype(contents["dtype"])
    if dtype != canonicalize_dtype(dtype):
        raise ValueError(f"it was saved in 64-bit mode. Call {ENABLE_FLOAT64}.")
    settings = checked_settings(**given | ({"return_range": None} if given["wins"] else {}))
    simulations = jnp.zeros((1, 2, settings.tasks), dtype) if settings.simulator else None
    templates, structure = jax.tree.flatten(
        jax.eval_shape(lambda: initial(settings, dtype, simulations))
    )
    if [np.shape(x) for x in contents["arrays"]] != [x.shape for x in templates]:
        raise ValueError("its arrays are damaged.")
    saved = zip(contents["arrays"], templates, strict=True)
    return structure.unflatten(as_array("state", np.asarray(x, y.dtype)) for x, y in saved)
