"""One process of test_batch's runs on several devices."""

import json
import sys
from functools import partial

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

import confbound as cb
from tests import oracle

BOUND = partial(cb.certify, lookahead=0)


def batch(count):
    mdp, pair, _ = oracle.random_step(0)
    candidates = [oracle.random_step(seed)[2] for seed in range(count)]
    return cb.evaluate(mdp, pair), jax.tree.map(lambda *x: np.stack(x), *candidates)


def cheap(current, candidate):
    """Where a batch runs does not depend on the bound, and this one compiles at once."""
    return cb.Certificate((current.q * candidate.policy).sum() + candidate.config[0, 0, 0], 0)


def placed(devices):
    """For candidates that the user has put somewhere: the lower bounds, and their devices' ids."""
    current, candidates = batch(7)

    def lower(candidates):
        return cb.certify_batch(current, candidates, bound=cheap).lower

    def under_grad(candidates):
        return jax.vjp(lower, candidates)[0]

    def as_constants(beside):
        return lower(candidates) + 0 * beside.policy[:, 0, 0]

    last = jax.device_put(candidates, jax.devices()[-1])
    found = [way(last) for way in (lower, jax.jit(lower), under_grad, jax.jit(as_constants))]
    found.append(jax.jit(simulated)(jax.device_put(np.linspace(-1, 1, 5), jax.devices()[-1])).lower)
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((devices - 1,), ("x",), axis_types=(kind,))
        found.append(jax.jit(lower)(jax.device_put(candidates, NamedSharding(mesh, P()))))
    return [(np.asarray(x).tolist(), sorted(each.id for each in x.devices())) for x in found]


def simulated(configs=(-1.0, -0.5, 0.0, 0.5, 1.0)):
    """With a horizon given, each candidate's episodes do not depend on those beside it."""
    room = cb.problems.continuous_thermostat()
    candidates = room.params | {"config": jax.numpy.asarray(configs)}
    options = {"samples": 64, "horizon": 30}
    return cb.continuous.certify_batch(
        room.system, room.params, candidates, jax.random.key(0), **options
    )


def logged(rows, sharding=None):
    """The lower end from a log, whose rows the user may have split up."""
    random = np.random.default_rng(0)
    action = random.integers(2, size=rows)
    fields = jax.device_put(
        (random.random(rows), action, 1.0 * action, np.full(rows, 0.5)), sharding
    )
    data = cb.offpolicy.Dataset(*fields)
    return float(
        cb.offpolicy.certify(data, jax.numpy.multiply, np.arange(2.0), return_range=(0, 1)).lower
    )


if __name__ == "__main__":
    port, processes, rank, devices = map(int, sys.argv[1:])
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", devices)
    if processes > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            processes,
            rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    certificates = cb.certify_batch(*batch(7), bound=BOUND)
    used = len(certificates.estimate.sharding.device_set)
    report = {"devices": used, "logged": [logged(601)]}
    lowers = [certificates.lower]
    if processes == 1:
        report["simulated"] = np.asarray(simulated().lower).tolist()
        for kind in (AxisType.Auto, AxisType.Explicit):
            with jax.set_mesh(jax.make_mesh((devices, 1), ("x", "y"), axis_types=(kind, kind))):
                lowers.append(cb.certify_batch(*batch(7), bound=BOUND).lower)
            mesh = jax.make_mesh((devices,), ("x",), axis_types=(kind,))
            report["logged"].append(logged(600, NamedSharding(mesh, P("x"))))
        report["placed"] = placed(devices)
    print(json.dumps(report | {"lowers": [np.asarray(x).tolist() for x in lowers]}))
