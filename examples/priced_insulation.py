"""How much insulation is worth buying? While it is free, the thermostat takes all there is."""

from functools import partial

import jax
import jax.numpy as jnp

import confbound as cb

jax.config.update("jax_enable_x64", True)
problem = cb.problems.thermostat()
bound = partial(cb.certify, kernel_lipschitz=None)  # This is quicker to compile.


def thickness(params: dict) -> jax.Array:
    """Returns the insulation's thickness, as a share of the most that fits."""
    return jax.nn.sigmoid(params["config"])


def cost(price: jax.Array, params: dict) -> jax.Array:
    return price * thickness(params) ** 2


print(f"Today: thickness {thickness(problem.params):.2f}")
for price in (0.0, 2.0, 20.0):
    # With the price as an array in a Partial, all three runs share one compilation.
    priced = jax.tree_util.Partial(cost, jnp.array(price))
    result = cb.improve(
        problem.mdp, problem.family, problem.params, bound=bound, cost=priced, tolerance=1e-3
    )
    print(
        f"At a price of {price:g}: thickness {thickness(result.params):.2f}, "
        f"certified net gain {jnp.floor(100 * result.certified.sum()) / 100:.2f}"
    )
