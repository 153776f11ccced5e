"""Write a bound of your own, which is any function `(current, candidate) -> Certificate`."""

import jax
import jax.numpy as jnp

import confbound as cb

jax.config.update("jax_enable_x64", True)


def worst_state(current: cb.Evaluation, candidate: cb.Pair) -> cb.Certificate:
    """Computes the total-variation bound from the largest change at any state, not the mean."""

    def kernel(pair: cb.Pair) -> jax.Array:
        return (pair.policy[..., None] * pair.config).sum(1)

    advantages, discount = cb.advantages(current, candidate), current.mdp.discount
    move = jnp.abs(kernel(candidate) - kernel(current.pair)).sum(-1).max() / 2
    # The basis stays "estimated": unlike the library's bounds, this allows nothing for rounding.
    return cb.Certificate(
        estimate=advantages.coupled / (1 - discount),
        penalty=discount * jnp.ptp(advantages.coupled_by_state) * move / (1 - discount) ** 2,
        applies=advantages.valid,
    )


problem = cb.problems.random_mdp(jax.random.key(0), states=10, actions=3)
result = cb.improve(problem.mdp, problem.family, problem.params, bound=worst_state, max_updates=20)
print(f"{len(result.certificates)} updates, basis: {result.basis}")
# An estimate certifies nothing, so `result.certified` is -inf. Its claims are kept apart.
print(f"claimed gain {sum(claim.lower for claim in result.certificates):.4f}")
print(f"true gain {result.returns[-1] - result.returns[0]:.4f}")

current = cb.evaluate(problem.mdp, problem.pair)
bounds = {"worst_state": worst_state, "total_variation": cb.bounds.total_variation}
ax = cb.plot.tightness(cb.tightness(current, result.pair, bounds=bounds))
ax.figure.savefig("own_bound.png", dpi=120)
