"""Certifies 1,000 candidate policies under `jit`, and checks them against exact evaluation."""

import jax
import jax.numpy as jnp

import confbound as cb

jax.config.update("jax_enable_x64", True)
problem = cb.problems.random_mdp(jax.random.key(0), states=10, actions=3)
pair = problem.pair
current = cb.evaluate(problem.mdp, pair)


@jax.jit
def judge(policies: jax.Array) -> tuple[cb.Certificate, jax.Array]:
    def exact_return(policy: jax.Array) -> jax.Array:
        return cb.evaluate(problem.mdp, cb.Pair(policy, pair.config)).expected_return

    # Only the policy has a leading axis, so the candidates share the configuration.
    certificates = cb.certify_batch(current, cb.Pair(policies, pair.config))
    return certificates, jax.vmap(exact_return)(policies) - current.expected_return


noise = 0.5 * jax.random.normal(jax.random.key(1), (1000, *pair.policy.shape))
certificates, gains = judge(jax.nn.softmax(jnp.log(pair.policy) + noise))

inside = (certificates.lower <= gains) & (gains <= certificates.upper)
best = certificates.lower.argmax()
print(f"truly better: {(gains > 0).sum()} of {len(gains)}")
print(f"certified better: {certificates.improves.sum()}")
print(f"true gain inside the interval: {inside.sum()}")
print(f"best: candidate {best}, which gains {certificates.lower[best]:.4f}")
