"""`make soak`: how often the checks on a log refuse an honest one. The tests run a slice."""

import sys

import numpy as np
import pandas as pd
from scipy.special import softmax
from scipy.stats import norm

from confbound.logs._log import steps_of
from confbound.steps import check_fixed_logging_policy
from tests.steps.ways import from_arrays

SIZES = 30, 300, 3000, 30_000
SHARES = 0.3, 0.4, 0.28, 0.02


def draw(random, chances):
    """An index for each row of chances."""
    return (chances.cumsum(-1)[..., :-1] < random.random((*chances.shape[:-1], 1))).sum(-1)


def with_harmless_columns(random, rows):
    """Columns such as real exports have, a few of them at a time."""
    count, reward = len(rows), rows["reward"].to_numpy()
    columns = {
        "row id": random.permutation(count),
        "clock": np.cumsum(random.exponential(size=count)).round(3),
        "weekday": np.arange(count) % 7,
        "batch": np.arange(count) // 50,
        "server": np.char.add("host-", random.integers(40, size=count).astype(str)),
        "visitor": random.integers(count, size=count),
        "latency": random.lognormal(size=count),
        "note": np.where(random.random(count) < 0.9, "", "checked"),
        "revenue": 9.99 * reward,
    }
    # A name for each continuous action could as well name a clinic that gives one dose.
    if rows["action"].dtype.kind == "i":
        columns["action name"] = np.char.add("arm ", rows["action"].to_numpy().astype(str))
    if "episode" in rows:
        columns["ward"] = random.integers(30, size=rows["episode"].max() + 1)[rows["episode"]]
        columns["ticket"] = np.char.add("T", rows["episode"].to_numpy().astype(str))
        columns["tick"] = rows.groupby("episode").cumcount()
    chosen = random.choice(list(columns), random.integers(1, 6), replace=False)
    return rows.assign(**{name: columns[name] for name in chosen})


def decisions(random, count, *, rare=False, rounded=False, by_outcome=False):
    """Age and plan bear on the reward. Age is no feature, and only the feature sways the action."""
    actions = random.choice([2, 2, 3, 10, 80])
    feature, age = random.normal(size=count), random.integers(18, 80, count)
    plan = random.integers(3, size=count)
    logits = np.outer(feature, random.normal(size=actions)) + random.normal(size=actions)
    chances = softmax(random.choice([0, 0.5, 2]) * logits, 1)
    action = draw(random, chances)
    effect = np.where(age > random.integers(25, 70), 1, -1) if random.random() < 0.5 else age / 30
    pays = 0.5 + 0.2 * np.tanh(effect * (action % 2 - 0.5) + feature) + 0.1 * (plan - 1)
    reward = 1.0 * (random.random(count) < pays * (0.02 if rare else 1))
    reward *= random.lognormal(0, 2, count) if rare else 1
    taken = chances[np.arange(count), action]
    taken = np.maximum(np.ceil(100 * taken) / 100, 0.05) if rounded else taken
    columns = {"feature": feature, "action": action, "reward": reward, "probability": taken}
    rows = pd.DataFrame(columns | {"age": age, "plan": np.array(["a", "b", "c"])[plan]})
    rows = with_harmless_columns(random, rows)
    return rows.sort_values("reward", kind="stable") if by_outcome else rows


def doses(random, count):
    """A continuous action, which may have been written with few decimals."""
    feature = random.normal(size=count)
    if random.random() < 0.5:
        action, density = random.random(count), np.ones(count)
    else:
        action = random.normal(feature, 0.5)
        density = norm.pdf(action, feature, 0.5)
    columns = {"feature": feature, "action": action.round(random.choice([2, 3, 16]))}
    rows = pd.DataFrame(columns | {"reward": np.cos(action), "probability": density})
    return with_harmless_columns(random, rows)


def process(random, count, *, learns=False, environments=1, sparse=False):
    """A random MDP with a time limit, in which several environments may step together."""
    states, actions = random.choice([2, 5, 40]), random.choice([2, 4])
    moves = random.dirichlet(np.full(states, 0.3), (states, actions))
    start = random.dirichlet(np.full(states, random.choice([0.2, 2])))
    ends = random.random((states, actions)) * random.choice([0.05, 0.5])
    pays, logits = random.random((states, actions)), random.normal(size=(states, actions))
    limit = random.choice([3, 20, 1000])
    if sparse:
        # Only an ending pays, and none comes at once, so every first step resembles a reset.
        start[-1] = 0
        start /= start.sum()
        ends[:-1] = 0
    state, step = draw(random, np.tile(start, (environments, 1))), np.zeros(environments, int)
    episode, rows = np.arange(environments), []
    for _ in range(-(-count // environments)):
        chances = softmax(logits[state], 1)
        action = draw(random, chances)
        ended = random.random(environments) < ends[state, action]
        reward = (random.random(environments) < pays[state, action]) & (ended | (not sparse))
        taken = chances[np.arange(environments), action]
        rows.append(np.c_[state, action, reward, ended, episode, taken, logits[state, action]])
        logits[state, action] += learns * (reward - 0.5) / 4
        is_over = ended | (step + 1 == limit)
        state = draw(random, np.where(is_over[:, None], start, moves[state, action]))
        step, episode = np.where(is_over, 0, step + 1), episode + environments * is_over
    names = ["state", "action", "reward", "terminated", "episode"]
    table = pd.DataFrame(np.concatenate(rows), columns=[*names, "probability", "estimate"])
    return table.astype(dict.fromkeys(names, int))


def states(random, count, **options):
    """The logging policy's probability is one more column, as is the running return."""
    rows = process(random, count, **options).rename(columns={"probability": "propensity"})
    rows["so far"] = rows.groupby("episode")["reward"].cumsum()
    return with_harmless_columns(random, rows)


def episodes(random, count, *, by_outcome=False, **options):
    rows = process(random, count, **options).rename(columns={"state": "feature"})
    rows["feature"] += random.choice([0, 0.1]) * random.normal(size=len(rows))
    rows = with_harmless_columns(random, rows)
    totals = rows.groupby("episode")["reward"].transform("sum")
    return rows.iloc[np.lexsort([rows["episode"], totals])] if by_outcome else rows


KINDS = {
    "single decisions": (decisions, {}),
    "rare large rewards": (decisions, {"rare": True}),
    "probabilities rounded up": (decisions, {"rounded": True}),
    "decisions sorted by reward": (decisions, {"by_outcome": True}),
    "continuous actions": (doses, {}),
    "episodes with features": (episodes, {}),
    "episodes sorted by return": (episodes, {"by_outcome": True}),
    "episodes from 8 environments that learn": (episodes, {"environments": 8, "learns": True}),
    "states": (states, {}),
    "states with sparse rewards": (states, {"sparse": True}),
    "states under a policy that learns": (states, {"learns": True}),
    "states from 8 environments": (states, {"environments": 8}),
}


def refusal(kind, seed):
    """The message with which an honest log is refused, or None."""
    random = np.random.default_rng([list(KINDS).index(kind), seed])
    make, options = KINDS[kind]
    rows = make(random, random.choice(SIZES, p=SHARES), **options)
    try:
        log = from_arrays(rows)
        if "state" in rows and "learns" not in options:
            for is_markov in (False, True):
                check_fixed_logging_policy(steps_of(log), is_markov=is_markov)
    except ValueError as error:
        return f"{len(rows)} rows, seed {seed}: {error}"
    return None


def main(logs=1000, first=0):
    refused = 0
    for kind in KINDS:
        messages = list(filter(None, (refusal(kind, first + seed) for seed in range(logs))))
        print(f"{kind}: {len(messages)} of {logs} refused", *messages, sep="\n  ", flush=True)
        refused += len(messages)
    print(f"in all: {refused} of {logs * len(KINDS)}")
    sys.exit(int(1000 * refused > logs * len(KINDS)))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
