"""Small tables and NumPy oracles for the tests of `confbound.io`."""

import equinox as eqx
import numpy as np

import confbound as cb

HEADER = "state,action,next state,probability,reward\n"
MACHINE = HEADER + (
    "new,run,new,0.875,1200.5\n"
    "new,run,worn,0.125,1200.5\n"
    "worn,run,worn,0.6,800\n"
    "worn,run,broken,0.4,-2500.25\n"
    "worn,service,new,1,-300\n"
    "broken,replace,new,1,-12000\n"
)


def write(folder, text, name="table.csv"):
    path = folder / name
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def save_as(path, frame):
    if path.suffix == ".xlsx":
        frame.to_excel(path, index=False)
    elif path.suffix == ".parquet":
        frame.to_parquet(path)
    else:
        frame.to_csv(path, sep="\t" if path.suffix == ".tsv" else ",", index=False)
    return path


def same_problem(one, other):
    return bool(eqx.tree_equal(one, other))


def dense(config):
    if not isinstance(config, cb.Sparse):
        return np.asarray(config)
    states, actions, _ = config.next_state.shape
    s, a, _ = np.indices(config.next_state.shape)
    table = np.zeros((states, actions, states))
    np.add.at(table, (s, a, np.asarray(config.next_state)), np.asarray(config.probability))
    return table


def tables(problem, config=None):
    """Transition probabilities [S, A, S] and expected rewards [S, A]."""
    config = problem.pair.config if config is None else config
    p, reward = dense(config), problem.mdp.reward
    reward = np.asarray(reward(*np.indices(p.shape, sparse=True)) if callable(reward) else reward)
    expected = (p * reward.reshape(reward.shape + (1,) * (3 - reward.ndim))).sum(-1)
    if getattr(config, "reward", None) is not None:
        expected = expected + (np.asarray(config.probability) * np.asarray(config.reward)).sum(-1)
    return p, expected


def solve(p, r, discount, policy):
    kernel = np.einsum("sa,sat->st", policy, p)
    return np.linalg.solve(np.eye(len(p)) - discount * kernel, (policy * r).sum(1))


def values(problem, config=None):
    policy = np.asarray(problem.pair.policy)
    return solve(*tables(problem, config), float(problem.mdp.discount), policy)


def policy_iteration(p, r, discount, available):
    choice = available.argmax(1)
    while True:
        v = solve(p, r, discount, np.eye(p.shape[1])[choice])
        q = np.where(available, r + discount * p @ v, -np.inf)
        if not (better := q.max(1) > v + 1e-10 * (1 + np.abs(v))).any():
            return v
        choice = np.where(better, q.argmax(1), choice)


def best_values(problem, config=None):
    mdp = problem.mdp
    return policy_iteration(*tables(problem, config), float(mdp.discount), np.array(mdp.available))


def best_return(problem, config=None):
    return np.asarray(problem.mdp.initial) @ best_values(problem, config)


def ring(states):
    """A large sparse table: `step` pays the number of the state that it reaches."""
    rows = (
        f"{s},step,{(s + 1) % states},0.75,{(s + 1) % states}\n{s},step,{s},0.25,{s}\n"
        f"{s},home,0,1,-1\n"
        for s in range(states)
    )
    return HEADER + "".join(rows)
