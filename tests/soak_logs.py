"""`make soak`: small logs from awkward loggers, at 50% confidence. The tests run a slice."""

import sys

import jax
import numpy as np

import confbound as cb

ROWS = 400
CONFIDENCE = 0.5


class World:
    """Two states and two actions. A step ends the episode or not, and an ending may pay 1."""

    def __init__(self, seed):
        self.random = random = np.random.default_rng(seed)
        # The outcomes are: on to state 0, on to state 1, lose, and win.
        self.outcomes = random.dirichlet([1, 1, 2, 2], (2, 2))
        self.discount = random.choice([0.8, 1.0])
        self.initial = random.dirichlet([2, 2])
        self.current = random.dirichlet([3, 3], 2)
        self.candidate = self.current + random.choice([0.1, 1]) * (
            random.dirichlet([1, 1], 2) - self.current
        )

    def value(self, policy):
        chances = np.einsum("sa,sao->so", policy, self.outcomes)
        system = np.eye(2) - self.discount * chances[:, :2]
        return self.initial @ np.linalg.solve(system, chances[:, 3])

    def rows(self, count, *, learns=False, truncates=False, streak=np.inf):
        """A learner takes the action whose last ending won. A truncator gives up in state 1."""
        uniforms = self.random.random((count, 4))
        rows, favourite = [], [0, 0]
        state, episode, wins = None, -1, 0
        for start, choice, result, patience in uniforms:
            if state is None:
                state, episode = int(start < self.initial[1]), episode + 1
            action = int(choice < self.current[state, 1])
            if learns and choice < 0.8:
                action = favourite[state]
            outcome = int(np.searchsorted(self.outcomes[state, action].cumsum(), result))
            cut = truncates and outcome == 1 and patience < 0.3
            following = -1 if outcome > 1 or (cut and patience < 0.15) else outcome
            rows.append((state, action, outcome == 3, following, outcome > 1, episode))
            if outcome > 1:
                favourite[state] = action if outcome == 3 else 1 - action
                wins = wins + 1 if outcome == 3 else 0
            state = None if outcome > 1 or cut else outcome
            if wins >= streak and episode > 20:
                break
        return rows


def misses(seed, logger, *, looks=(ROWS,), improve=False):
    """Whether any of the certificates that one growing log gives is wrong."""
    world = World(seed)
    rows = world.rows(looks[-1], **logger)
    options = {"discount": world.discount, "return_range": (0, 1), "confidence": CONFIDENCE}
    options["current"] = world.current if seed % 2 or "learns" in logger else None
    options["initial"] = world.initial if seed % 4 > 1 else None
    for length in looks:
        log = cb.logs.Log(*zip(*rows[:length], strict=True), states=2, actions=2)
        if improve:
            found = cb.logs.improve(log, jax.random.key(seed), **options)
            policy, certificate = found.policy, found.certificate
        else:
            policy = world.candidate
            certificate = cb.logs.certify(log, policy, jax.random.key(seed), **options)
        gain = world.value(policy) - world.value(world.current)
        if not certificate.lower <= gain <= certificate.upper:
            return True
    return False


CASES = {
    "a fixed policy": lambda seed: misses(seed, {}),
    "learns": lambda seed: misses(seed, {"learns": True}),
    "truncates": lambda seed: misses(seed, {"truncates": True}),
    "stops on a lucky streak": lambda seed: misses(seed, {"streak": 5}),
    "certifies as the log grows": lambda seed: misses(seed, {}, looks=range(50, 401, 50)),
    "improves as the log grows": lambda seed: misses(
        seed, {"learns": True}, looks=(70, 140, 280), improve=True
    ),
}

if __name__ == "__main__":
    rates = []
    for name, case in CASES.items():
        # Choosing a policy takes ten times as long as judging one.
        trials = 200 if name.startswith("improves") else 2000
        count = sum(map(case, range(trials)))
        rates.append(count / trials)
        print(f"{name}: {count} misses in {trials} logs, at {CONFIDENCE:.0%}", flush=True)
    sys.exit(max(rates) > 1 - CONFIDENCE)
