"""Choose a queue's service rate and its rules together, with a cost and a service level.

Jobs pass through two buffers, which share one server. A faster server costs more to run.
"""

import jax
import numpy as np

import confbound as cb

jax.config.update("jax_enable_x64", True)
SIZE = 12
RATES = np.array([0.45, 0.7])  # These are today's service rate and the fastest on offer.
HORIZON = 100  # This is 1/(1 - γ), the return from a reward of 1 at every step.

problem = cb.problems.tandem_queue(SIZE, RATES)


def rate(params: dict) -> jax.Array:
    return jax.nn.softmax(params["config"]) @ RATES


def running_cost(params: dict) -> jax.Array:
    return HORIZON * 0.5 * rate(params) ** 2


# The service level: an arrival would be turned away at no more than 1% of the steps.
first_buffer = np.arange(SIZE**2)[:, None] // SIZE
refuses = np.array([label.startswith("refuse") for label in problem.action_labels])
turned_away = refuses | (first_buffer == SIZE - 1)
service_level = cb.Constraint(-1.0 * turned_away, at_least=-0.01 * HORIZON)

result = cb.improve(
    problem.mdp,
    problem.family,
    problem.params,
    cost=running_cost,
    constraints=[service_level],
    deterministic=True,
    max_changes=5,
)
print(f"Service rate: {rate(problem.params):.3f} -> {rate(result.params):.3f}")
print(f"Net return: {result.returns[0]:.2f} -> {result.returns[-1]:.2f}")
print(f"Certified net gain: {np.floor(100 * result.certified.sum()) / 100:.2f}")
print(f"Steps that turn arrivals away: {0.01 - result.margins[-1, 0] / HORIZON:.3%}")

before, after = problem.pair.policy.argmax(1), result.pair.policy.argmax(1)
changed = sorted(np.flatnonzero(before != after), key=lambda state: -result.gain_by_state[state])
print(f"\n{'Jobs waiting':14}{'Today':17}{'New rule':17}Gain")
for state in changed:
    old, new = (problem.action_labels[choice[state]] for choice in (before, after))
    print(f"{problem.state_labels[state]:14}{old:17}{new:17}{result.gain_by_state[state]:.2f}")
