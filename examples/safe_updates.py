"""Safe updates with optax, on a model and a family of your own.

A queue holds up to 9 jobs. The policy admits or turns away each arrival, and the configuration
is the speed of the server.
"""

import jax
import jax.numpy as jnp
import optax

import confbound as cb

jax.config.update("jax_enable_x64", True)
JOBS = jnp.arange(10)
ADMIT = jnp.array([0.0, 1.0])
ARRIVAL = 0.4


def family(params: dict[str, jax.Array]) -> cb.Pair:
    """Maps the params, differentiably, to a policy [S, A] and a configuration [S, A, S]."""
    admit = jax.nn.sigmoid(params["threshold"] - JOBS)
    service = 0.2 + 0.3 * jax.nn.sigmoid(params["speed"])
    grow = (ARRIVAL * ADMIT)[:, None]
    # These are the transitions to a queue with one job more, as many, and one fewer.
    longer, same, shorter = (jnp.eye(10)[jnp.clip(JOBS + k, 0, 9), None] for k in (1, 0, -1))
    config = grow * longer + service * shorter + (1 - grow - service) * same
    return cb.Pair(jnp.stack([1 - admit, admit], -1), config)


# An admitted job pays 5, and each waiting job costs 0.3 a step.
mdp = cb.ConfMDP(
    reward=5 * ARRIVAL * ADMIT * (JOBS[:, None] < 9) - 0.3 * JOBS[:, None],
    discount=0.95,
    initial=jnp.eye(10)[0],
    state_metric=cb.metrics.line(JOBS),
)
params = {"threshold": jnp.array(-1.0, float), "speed": jnp.array(-2.0, float)}

# The optimiser gives only directions: the step size is searched for. `cb.improve` is this loop.
optimizer = optax.adam(0.1)
before = cb.evaluate(mdp, family(params)).expected_return
for update in range(1, 6):
    params, certificate = cb.safe_update(mdp, family, params, optimizer=optimizer, steps=3)
    if not certificate.improves:
        break
    after = cb.evaluate(mdp, family(params)).expected_return
    print(
        f"update {update}: return {after:.4f}, "
        f"certified gain {certificate.lower:.4f}, true gain {after - before:.4f}"
    )
    before = after
