"""One process of test_batch's runs on several devices."""

import json
import sys
from functools import partial

import jax
import numpy as np

import confbound as cb
from tests import oracle

BOUND = partial(cb.certify, lookahead=0)


def batch(count):
    mdp, pair, _ = oracle.random_step(0)
    candidates = [oracle.random_step(seed)[2] for seed in range(count)]
    return cb.evaluate(mdp, pair), jax.tree.map(lambda *x: np.stack(x), *candidates)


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
    print(json.dumps({"devices": used, "lower": np.asarray(certificates.lower).tolist()}))
