"""Logs that would give a false certificate, each as a table whose columns are named by role.

A column with any other name has no role. Each function takes a NumPy generator.
"""

import numpy as np
import pandas as pd
from scipy.optimize import root
from scipy.special import expit
from scipy.stats import norm


def coin(random, chance, size=None):
    return 1 * (random.random(np.shape(chance) if size is None else size) < chance)


def decisions(action, reward, probability, feature=0.0, **others):
    columns = {"feature": feature, "action": action, "reward": reward}
    return pd.DataFrame(columns | {"probability": probability} | others)


def one_state(action, reward, **others):
    columns = {"state": 0, "action": action, "reward": reward, "terminated": 1}
    return pd.DataFrame(columns | others)


def propensity_to_treat(random):
    """The feature does not show who is mild, and five rows have a third action."""
    chance = np.where(coin(random, 0.15, 8000), 0.2, 0.8)
    action = coin(random, chance)
    action[:5] = 2
    return decisions(action, coin(random, 0.5, 8000), chance)


def propensity_to_treat_that_only_a_feature_exposes(random):
    """With a fifth of the rows mild, the column alone is as a right one would be."""
    mild = coin(random, 0.2, 3000)
    chance = np.where(mild, 0.2, 0.8)
    return decisions(coin(random, chance), coin(random, 0.5, 3000), chance, mild)


def contradicted(random):
    action = random.choice(3, 300, p=[0.8, 0.1, 0.1])
    return decisions(action, coin(random, 0.5, 300), 1 / 3)


def fitted(random):
    age = random.normal(size=2000)
    action = coin(random, expit(age))
    # A logistic regression, by its score equations.
    terms = np.stack([np.ones(2000), age])
    weights = root(lambda w: terms @ (action - expit(w @ terms)), [0, 1]).x
    chance = expit((2 * action - 1) * (weights @ terms))
    return decisions(action, coin(random, 0.5, 2000), chance, age)


def half_precision(random):
    action = coin(random, 0.1, 200)
    chance = np.where(action, 0.1, 0.9).astype(np.float16).astype(float)
    return decisions(action, coin(random, 0.5, 200), chance)


def clipped(random, rows=300):
    action = random.normal(size=rows).clip(-1, 1)
    return decisions(action, 1 * (action > 0), norm.pdf(action))


def clipped_and_rounded(random):
    """Two rows overshoot the limit."""
    rows = clipped(random, 2000)
    return rows.assign(action=np.r_[1.4, -1.2, rows["action"][2:].round(1)])


def many_contradicted(random):
    action = random.choice(200, 2000, p=np.tile([0.008, 0.002], 100))
    return decisions(action, coin(random, 0.5, 2000), 1 / 200)


def squared_density(random):
    action = random.normal(size=300)
    return decisions(action, 1 * (action > 0), norm.pdf(action) ** 2)


def households(random, name="home {}".format, count=20, size=100):
    """Each household likes one action. The rows are shuffled."""
    home = random.permutation(np.arange(count * size) // size)
    action, likes = coin(random, 0.5, len(home)), coin(random, 0.5, count)
    return decisions(action, 1 * (action == likes[home]), 0.5, tie=list(map(name, home)))


def numbered_households(random):
    return households(random, lambda home: 1000 + 7 * home)


def small_households(random):
    return households(random, count=500, size=3)


def households_whose_taste_turns_with_a_feature(random):
    rows, is_hot = households(random), coin(random, 0.5, 2000)
    return rows.assign(feature=is_hot, reward=rows["reward"] ^ is_hot)


def households_in_a_second_step(random):
    first, second = households(random), households(random)
    first = first.assign(reward=0, tie=second["tie"], terminated=0)
    return pd.concat([first, second.assign(terminated=1, feature=1.0)]).sort_index(kind="stable")


def buffer(random, environments, steps, ends):
    """`[steps, environments]`, flattened. Each step pays the action of the one before it."""
    rows, age, last = [], np.zeros(environments, int), np.zeros(environments, int)
    for _ in range(steps):
        action, ended = coin(random, 0.5, environments), ends(age)
        rows.append(np.c_[age > 0, action, last * (age > 0), ended, np.arange(environments)])
        age, last = np.where(ended, 0, age + 1), action
    names = "feature", "action", "reward", "terminated", "tie"
    return pd.DataFrame(np.concatenate(rows), columns=names).assign(probability=0.5)


def interleaved(random):
    return buffer(random, 4, 100, lambda age: age == 1)


def interleaved_widely(random):
    return buffer(random, 512, 24, lambda age: age == 7).drop(columns="tie")


def interleaved_out_of_step(random):
    return buffer(random, 6, 400, lambda age: coin(random, 0.3, 6)).drop(columns="tie")


def interleaved_raggedly(random):
    """Thirty walks, less the rows that reset them, so that no lag is fixed."""
    position, rows = np.zeros(30), []
    for _ in range(150):
        action = coin(random, 0.5, 30)
        ended = abs(position + action - 0.5) > 1.7
        rows.append(np.c_[position, action, ended, np.arange(30)][random.random(30) < 0.8])
        position = np.where(ended, 0, position + action - 0.5)
    feature, action, ended, tie = np.concatenate(rows).T
    whole = {"terminated": ended.astype(int), "tie": tie.astype(int)}
    return decisions(action.astype(int), 0.1, 0.5, feature, **whole)


def steps_as_single_decisions(random):
    return buffer(random, 4, 300, lambda age: age == 1).drop(columns=["terminated", "tie"])


def interleaved_by_name(random):
    """Stays overlap at random, and only a column with no role says which a row is of."""
    stay = random.permutation(np.arange(120) // 2)
    is_last = ~pd.Series(stay).duplicated(keep="last")
    rows = decisions(coin(random, 0.5, 120), coin(random, 0.5, 120), 0.5, tie=stay)
    return rows.assign(terminated=1 * is_last)


def resets(random):
    """Going right reaches the goal, and the row after that leads from there to the start."""
    rows, state = [], 0
    for action in coin(random, 0.5, 600):
        ended = state == 0 and action == 1
        rows.append((state, action, 1 * ended, 1 * ended))
        state = 1 * ended
    names = "feature", "action", "reward", "terminated"
    return pd.DataFrame(rows, columns=names).assign(probability=0.5)


def resets_of_a_walk(random, pays=lambda position: 1 * (position > 1)):
    """A walk ends once it is 1 from the middle, and the row after that starts from there."""
    rows, position, ended = [], 0.01, False
    for action in coin(random, 0.5, 3000):
        reached = random.normal(0, 0.05) if ended else position + random.normal(action - 0.5, 0.1)
        ends = not ended and abs(reached) > 1
        rows.append((position, action, 0 if ended else pays(reached), 1 * ends))
        position, ended = reached, ends
    names = "feature", "action", "reward", "terminated"
    return pd.DataFrame(rows, columns=names).assign(probability=0.5)


def as_states(kind):
    def table(random):
        rows = kind(random).rename(columns={"feature": "state"}).drop(columns="probability")
        return rows.assign(state=rows["state"].astype(int), terminated=rows.get("terminated", 1))

    return table


def confounded(random, shown="strong"):
    """The strong are mostly treated, and do better. The treatment only costs."""
    strong = coin(random, 0.5, 1000)
    action = coin(random, 0.1 + 0.8 * strong)
    columns = {"strong": strong, "propensity": np.where(action == strong, 0.9, 0.1)}
    columns["score"] = strong + random.normal(0, 0.5, 1000)
    columns["income"] = ["?", *(f"{50_000 + 9000 * x:,.2f}" for x in columns["score"][1:])]
    return one_state(action, coin(random, 0.2 + 0.6 * strong) - 0.1 * action, tie=columns[shown])


def confounded_in_the_middle(random):
    """Strength makes the second of three actions likelier, and so leaves their mean alone."""
    strong = coin(random, 0.5, 1000)
    action = np.where(coin(random, 0.1 + 0.7 * strong), 1, 2 * coin(random, 0.5, 1000))
    return one_state(action, coin(random, 0.2 + 0.6 * strong), tie=strong)


def stays(random, count=300):
    """Two steps, of which the second pays 1 or 0."""
    action, won = coin(random, 0.5, (count, 2)), coin(random, 0.5, count)
    columns = {"state": np.tile([0, 1], count), "action": action.ravel()}
    rows = pd.DataFrame(columns | {"reward": np.c_[0 * won, won].ravel()})
    return rows.assign(terminated=rows["state"]), np.repeat(won, 2)


def sorted_by_outcome(random):
    rows, won = stays(random, 80)
    return rows.iloc[np.argsort(won, kind="stable")]


def sorted_by_site_and_outcome(random):
    rows, won = stays(random)
    return rows.iloc[np.lexsort([won, np.repeat(random.integers(10, size=300), 2)])]


def a_state_that_forgets(random):
    """The second step pays the first one's action."""
    rows, _ = stays(random)
    return rows.assign(reward=rows["action"].shift(fill_value=0) * rows["state"])


def frail_patients(random):
    """Frailty is not in the state, and never bears on the action."""
    rows, won = stays(random)
    return rows.assign(tie=won ^ np.repeat(coin(random, 0.15, 300), 2))


# Each has words from its error. Where they have {tie}, the error must name that column.
WITH_FEATURES = {
    "a propensity to treat": (propensity_to_treat, "propensity to treat"),
    "one that a feature exposes": (propensity_to_treat_that_only_a_feature_exposes, "some values"),
    "contradicted": (contradicted, "contradict their probabilities"),
    "fitted": (fitted, "fitted=True"),
    "half precision": (half_precision, "float16"),
    "clipped": (clipped, "clipped"),
    "clipped and rounded": (clipped_and_rounded, "clipped"),
    "many contradicted": (many_contradicted, "as were many others"),
    "households by a feature": (households_whose_taste_turns_with_a_feature, "same '{tie}'"),
    "households in a second step": (households_in_a_second_step, "same '{tie}'"),
    "interleaved raggedly": (interleaved_raggedly, "30 environments.*column '{tie}'"),
    "steps as single decisions": (steps_as_single_decisions, "steps of longer episodes"),
    "a squared density": (squared_density, "too small"),
    "households": (households, "same '{tie}'.*`unit`"),
    "numbered households": (numbered_households, "same '{tie}'"),
    "small households": (small_households, "same '{tie}'"),
    "interleaved": (interleaved, "4 environments seem to be interleaved"),
    "interleaved widely": (interleaved_widely, "512 environments"),
    "interleaved out of step": (interleaved_out_of_step, "6 environments"),
    "interleaved by name": (interleaved_by_name, "'{tie}' seems to name episodes"),
    "resets": (resets, "look like resets"),
    "resets of a walk": (resets_of_a_walk, "look like resets"),
    "resets of a paid walk": (lambda x: resets_of_a_walk(x, lambda _: 1), "look like resets"),
}
OF_STATES = {
    "households": (as_states(households), "same '{tie}'"),
    "interleaved": (as_states(interleaved), "4 environments"),
    "interleaved out of step": (as_states(interleaved_out_of_step), "6 environments"),
    "resets": (as_states(resets), "look like resets"),
    "a confounder": (confounded, "'{tie}' varies with"),
    "a noisy confounder": (lambda x: confounded(x, "score"), "'{tie}' varies with"),
    "a propensity that varies": (lambda x: confounded(x, "propensity"), "'{tie}' varies with"),
    "a confounder as text": (lambda x: confounded(x, "income"), "'{tie}' varies with"),
    "a confounder of the middle action": (confounded_in_the_middle, "'{tie}' varies with"),
    "frailty": (frail_patients, "'{tie}' predicts the outcomes of later steps"),
    "sorted": (sorted_by_outcome, "look sorted"),
    "sorted by site": (sorted_by_site_and_outcome, "look sorted"),
    "not Markov": (a_state_that_forgets, "not Markov"),
}
