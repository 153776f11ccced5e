"""Two plain Python policies, and then two lengths of the pole, on Gymnasium's CartPole."""

import gymnasium

import confbound as cb

env, long_pole = gymnasium.make("CartPole-v1"), gymnasium.make("CartPole-v1")
long_pole.unwrapped.length = 1.0
long_pole.unwrapped.polemass_length = 0.1

by_angle = cb.trials.episode(env, lambda seen: int(seen[2] > 0))
by_spin = cb.trials.episode(env, lambda seen: int(seen[3] > 0))
by_spin_longer = cb.trials.episode(long_pole, lambda seen: int(seen[3] > 0))

for name, pair in {"policy": (by_angle, by_spin), "pole": (by_spin, by_spin_longer)}.items():
    found = cb.trials.run(*pair, budget=200, return_range=(0, 500))
    print(f"New {name}: {found.verdict} after {found.pairs} pairs.", found.certificate)
