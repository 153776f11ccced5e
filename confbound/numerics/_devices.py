"""A batch, spread over devices."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from confbound.numerics._arrays import is_traced, pinned
from confbound.numerics._chunks import pad_rows


def over_devices(function: Callable[[PyTree, PyTree], Any], common: PyTree, rows: PyTree) -> Any:
    """The compiled `function(common, rows)`, with each device taking its share of the rows.

    The devices are those of `jax.set_mesh`, or else those that the input has been put on. Input
    that is known to be free goes to all of them, in this process and others.
    """
    return _spread(function, common, rows, _mesh((rows, common)))


def _mesh(inputs: PyTree) -> Mesh | AbstractMesh | None:
    """None leaves the work where it is. JAX allows one set of devices for each computation."""
    arrays = [leaf for leaf in jax.tree.leaves(inputs) if isinstance(leaf, jax.Array)]
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    for mesh in meshes:
        if not mesh.empty:
            # Inside the user's own `shard_map`, the work has been split already.
            return None if mesh.manual_axes else mesh
    if jax.device_count() == 1:
        return None
    # Tracers hide where their arrays are, and inside `jit` even a constant's result is traced.
    if is_traced((arrays, pinned(0))) or any(x.committed for x in arrays):
        return None
    return Mesh(np.array(jax.devices()), ("rows",))


@eqx.filter_jit
def _spread(
    function: Callable[[PyTree, PyTree], Any],
    common: PyTree,
    rows: PyTree,
    mesh: Mesh | AbstractMesh | None,
) -> Any:
    if mesh is None:
        return function(common, rows)
    arrays, static = eqx.partition(common, eqx.is_array)
    whole = PartitionSpec()

    @jax.shard_map(mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    def gathered(arrays: PyTree, rows: PyTree) -> Any:
        device = jax.lax.axis_index(mesh.axis_names)
        padded = pad_rows(rows, mesh.size)
        share = jax.tree.map(lambda x: x.reshape(mesh.size, -1, *x.shape[1:])[device], padded)
        results = function(eqx.combine(arrays, static), share)
        return jax.lax.all_gather(results, mesh.axis_names, tiled=True)

    count = len(jax.tree.leaves(rows)[0])
    if mesh.explicit_axes:
        arrays, rows = jax.sharding.reshard((arrays, rows), NamedSharding(mesh, whole))
    return jax.tree.map(lambda x: x[:count], gathered(arrays, rows))
