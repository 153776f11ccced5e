"""Many candidates at once: vectorised, in chunks, and spread over every device."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from confbound._arrays import known_true
from confbound._certificate import Certificate
from confbound._chunks import elements_per_row, map_chunks, pad_rows
from confbound.bounds._residual import certify
from confbound.bounds._terms import Bound, as_pytree
from confbound.model import Pair
from confbound.model.pair import as_arrays, check_values
from confbound.values import Evaluation
from confbound.values.change import shares_config

_AXIS = "candidates"


def certify_batch(
    current: Evaluation, candidates: Pair, *, bound: Bound | None = None
) -> Certificate:
    """A `Certificate` of arrays, one entry for each candidate.

    The policy, the configuration or both have a leading axis; a part without one is shared.
    The work is split over all devices, those of other processes included under
    `jax.distributed`, where every process passes the same input and gets the whole result.

    Args:
        current: The result of `evaluate`.
        candidates: A bad one raises if it is concrete. Traced, it alone fails to apply.
        bound: `certify` by default.
    """
    candidates = as_arrays(candidates, "candidates")
    is_batched = jax.tree.map(lambda x: x.ndim == 4, candidates)
    is_batched = Pair(candidates.policy.ndim == 3, is_batched.config)
    batched, shared = eqx.partition(candidates, is_batched)
    sizes = {len(leaf) for leaf in jax.tree.leaves(batched)}
    if len(sizes) != 1 or 0 in sizes:
        shapes = [leaf.shape for leaf in jax.tree.leaves(candidates)]
        raise ValueError(
            "candidates must have one leading axis, not empty, on the policy [N, S, A], the "
            f"configuration [N, S, A, S] or both; the shapes are {shapes}."
        )
    if shares_config(current, candidates):
        # Arguments lose their identity on the way into `jit`, so it is put back there.
        batched, shared = Pair(batched.policy, None), Pair(None, None)  # pyright: ignore[reportArgumentType]
    arguments = as_pytree(certify if bound is None else bound), current, batched, shared
    mesh = Mesh(np.array(jax.devices()), (_AXIS,)) if jax.device_count() > 1 else None
    if mesh is not None and jax.process_count() == 1:
        arguments = eqx.filter_shard(arguments, NamedSharding(mesh, PartitionSpec()))
    certificates = _certify_batch(*arguments, mesh)
    if not known_true(certificates.applies):
        check_values(current.mdp, candidates, "candidates")
    return certificates


@eqx.filter_jit
def _certify_batch(
    bound: Bound, current: Evaluation, batched: Pair, shared: Pair, mesh: Mesh | None
) -> Certificate:
    arrays, static = eqx.partition((bound, current, shared), eqx.is_array)

    def on_one_device(arrays: Any, batched: Pair) -> Certificate:
        bound, current, shared = eqx.combine(arrays, static)
        if shared.config is None and batched.config is None:
            shared = Pair(shared.policy, current.pair.config)
        judge = jax.vmap(lambda part: bound(current, eqx.combine(part, shared)))
        # Work on a shared configuration that is new is repeated for each chunk.
        repeated = (
            0
            if shared.config is current.pair.config
            else sum(x.size for x in jax.tree.leaves(shared.config))
        )
        return map_chunks(judge, batched, elements_per_row(judge, batched), at_least=4 * repeated)

    if mesh is None:
        return on_one_device(arrays, batched)
    spread = jax.shard_map(
        lambda *parts: jax.lax.all_gather(on_one_device(*parts), _AXIS, tiled=True),
        mesh=mesh,
        in_specs=(PartitionSpec(), PartitionSpec(_AXIS)),
        out_specs=PartitionSpec(),
        check_vma=False,
    )
    count = len(jax.tree.leaves(batched)[0])
    return jax.tree.map(lambda x: x[:count], spread(arrays, pad_rows(batched, mesh.size)))
