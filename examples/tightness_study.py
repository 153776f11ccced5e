"""Measure how loose each bound is, on 1,000 random MDPs and 5 discounts, in one compiled call."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib import pyplot

import confbound as cb

jax.config.update("jax_enable_x64", True)
DISCOUNTS = np.array([0.5, 0.8, 0.9, 0.95, 0.99])
BOUNDS = {
    "total_variation": cb.bounds.total_variation,
    "coupled": cb.bounds.coupled,
    "certify, lookahead 0": partial(cb.certify, lookahead=0),
    "certify, lookahead 1": partial(cb.certify, lookahead=1),
}


def shortfalls(key: jax.Array, discount: jax.Array) -> dict[str, jax.Array]:
    """Returns the share of the true gain that each bound fails to certify, on one random MDP.

    The candidate lies a tenth of the way from the current policy to the greedy one.
    """
    problem = cb.problems.random_mdp(key, states=8, actions=3, discount=discount, roughness=0.1)
    current = cb.evaluate(problem.mdp, problem.pair)
    greedy = cb.Pair(jax.nn.one_hot(current.q.argmax(-1), 3), current.pair.config)
    study = cb.tightness(current, greedy, bounds=BOUNDS, sizes=[0.1])
    return {name: 1 - c.lower[0] / study.improvement[0] for name, c in study.certificates.items()}


over_problems = jax.vmap(shortfalls, in_axes=(0, None))
over_discounts = jax.jit(jax.vmap(over_problems, in_axes=(None, 0)))
results = over_discounts(jax.random.split(jax.random.key(0), 1000), jnp.asarray(DISCOUNTS))

figure, ax = pyplot.subplots(figsize=(7, 4), layout="constrained")
horizons = 1 / (1 - DISCOUNTS)
for name in BOUNDS:
    # A bound that does not apply falls short by infinity, so the quantiles are not interpolated.
    low, median, high = np.quantile(results[name], [0.1, 0.5, 0.9], axis=1, method="nearest")
    ax.plot(horizons, median, "o-", label=name)
    ax.fill_between(horizons, low, high, alpha=0.2)
    print(
        f"{name}: applies in {np.isfinite(results[name]).sum()} of {results[name].size}, "
        f"above the truth in {(results[name] < 0).sum()}, median at 0.99: {median[-1]:.1e}"
    )
ax.set(xscale="log", yscale="log", xlabel="discount", ylabel="share of the true gain given away")
ax.set_xticks(horizons, map(str, DISCOUNTS))
ax.minorticks_off()
ax.set_title("Median, and 10% to 90%, over 1,000 random MDPs")
ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
figure.savefig("tightness_study.png", dpi=120)
