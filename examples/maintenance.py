"""A maintenance decision from CSV tables: change the pump, or change how it is looked after?

The tables in pump/ are made up. A step is a week, and the rewards are its profit.
"""

import math
from pathlib import Path

import jax

import confbound as cb

jax.config.update("jax_enable_x64", True)
TABLES = Path(__file__).parent / "pump"

# Several tables are alternative configurations. The first is the one in use.
problem = cb.io.read_csv(
    [TABLES / "today.csv", TABLES / "filter.csv", TABLES / "bearings.csv"],
    discount=0.98,
    policy=TABLES / "run-to-failure.csv",
)
current = cb.evaluate(problem.mdp, problem.pair)
print(f"Return today: {current.expected_return:.2f}")

# Find the best rule for today's pump, by changing only the policy.
result = cb.improve(
    problem.mdp, problem.family, problem.params, trainable={"policy": True, "config": False}
)
cb.io.write_policy("new-rule.csv", problem, result.pair.policy)
for state, row in zip(problem.state_labels, result.pair.policy, strict=True):
    print(f"When {state}: {problem.action_labels[row.argmax()]}")

# Nobody can buy part of a bearing, so whole alternatives are ranked, net of their costs.
old_rule, new_rule = problem.pair.policy, result.pair.policy
today, filtered, bearings = (problem.family.config.vertex(i) for i in range(3))
alternatives = [
    cb.Alternative("new rule", cb.Pair(new_rule, today)),
    cb.Alternative("new rule and filter", cb.Pair(new_rule, filtered), per_step_cost=5.0),
    cb.Alternative("bearings", cb.Pair(old_rule, bearings), one_off_cost=2000.0),
]
for name, certificate in cb.compare(current, alternatives).items():
    verdict = "certified better" if certificate.improves else "not certified"
    lower, upper = math.floor(certificate.lower), math.ceil(certificate.upper)
    print(f"{name}: net gain between {lower} and {upper}, {verdict}")
