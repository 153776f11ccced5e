"""Many candidates at once: vectorised, in chunks, and spread over every device."""

from functools import partial

import equinox as eqx
import jax
from jaxtyping import PyTree

from confbound.bounds._certify import certify
from confbound.bounds._lookahead import MAX_FACTORED_STATES
from confbound.bounds._signature import Bound, as_bound
from confbound.model import Pair, as_arrays, check_pair
from confbound.numerics import (
    Certificate,
    elements_per_row,
    is_traced,
    known_true,
    map_chunks,
    over_devices,
    same_values,
    with_limits,
    without_limits,
)
from confbound.values import Evaluation, shares_config, up_to_date

# The bound, the current pair, and the parts of the candidates that have no batch axis.
_Common = tuple[Bound, Evaluation, PyTree]


def certify_batch(
    current: Evaluation, candidates: Pair, *, bound: Bound | None = None
) -> Certificate:
    """A `Certificate` of arrays, one entry for each candidate.

    The policy, the configuration or both have a leading axis; a part without one is shared.
    The work is split over the mesh of `jax.set_mesh`, or else over the devices that the input has
    been put on. Outside `jit`, `vmap` and `grad`, input that has been put nowhere is split over all
    devices. That includes other processes' under `jax.distributed`, where each passes the same
    input and gets the whole result.

    Args:
        current: The result of `evaluate`.
        candidates: A bad one raises if it is concrete. Traced, it alone fails to apply.
        bound: `certify` by default.
    """
    current = up_to_date(current)
    candidates = as_arrays(candidates, "candidates", current.mdp.terminal)
    # Arguments lose their identity on the way into `jit`, so None stands for the current one.
    config = None if _keeps_config(current, candidates) else candidates.config
    has_batch_axis = lambda x: x.ndim == 3, lambda x: x.ndim == 4
    batched, shared = eqx.partition((candidates.policy, config), has_batch_axis)
    sizes = {len(leaf) for leaf in jax.tree.leaves(batched)}
    if len(sizes) != 1 or 0 in sizes:
        shapes = [leaf.shape for leaf in jax.tree.leaves(candidates)]
        raise ValueError(
            "candidates must have one leading axis, not empty, on the policy [N, S, A], the "
            f"configuration [N, S, A, S] or both; the shapes are {shapes}."
        )
    if (bound is None or bound is certify) and _needs_no_kernels(current, batched[1]):
        bound = partial(certify, kernel_lipschitz=None)
    common = as_bound(bound), current, shared
    certificates = over_devices(_on_one_device, common, batched)
    if not known_true(certificates.applies):
        check_pair(current.mdp, candidates, "candidates")
    return with_limits(certificates, common[0], current)


def _keeps_config(current: Evaluation, candidates: Pair) -> bool:
    """A traced copy does not count, since a gradient in it may be wanted."""
    if shares_config(current, candidates):
        return True
    configs = candidates.config, current.pair.config
    return not is_traced(configs) and known_true(same_values(*configs))


def _needs_no_kernels(current: Evaluation, own_configs: PyTree) -> bool:
    """Whether the default bound only takes steps. For all policies, each is one product."""
    is_factorised = current.mdp.terminal is not None or len(current.v) <= MAX_FACTORED_STATES
    return not is_factorised and not jax.tree.leaves(own_configs)


def _on_one_device(common: _Common, batched: PyTree) -> Certificate:
    bound, current, shared = common
    # Checked once here, it passes at a glance for each candidate.
    current = up_to_date(current)

    @jax.vmap
    def judge(own: PyTree) -> Certificate:
        policy, config = eqx.combine(own, shared)
        candidate = Pair(policy, current.pair.config if config is None else config)
        return without_limits(bound(current, candidate))

    # Work on the shared arrays is repeated for each chunk, so a chunk should outweigh them.
    repeated = sum(leaf.size for leaf in jax.tree.leaves(shared))
    return map_chunks(judge, batched, elements_per_row(judge, batched), at_least=4 * repeated)
