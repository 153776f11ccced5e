"""One known world, taken through entry points that feed each other, against NumPy.

Its labels are in no sorted order, and every table lists its rows in a random one. Policies are
matched to the world by label, so a label that is taken for a position changes the gain.
"""

from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest

import confbound as cb

STATES, ACTIONS = ("worn", "10", "9"), ("run", "mend")
DISCOUNT = 0.5
MOVES = np.array([[[16, 3, 1], [1, 4, 15]], [[12, 6, 2], [2, 8, 10]], [[1, 5, 14], [6, 7, 7]]]) / 20
REWARD = np.array([[0.0, 0.3], [0.7, 0.2], [1.0, 0.1]])
INITIAL = np.array([0.6, 0.3, 0.1])
CURRENT = np.array([[0.7, 0.3], [0.4, 0.6], [0.5, 0.5]])
BEST = np.eye(2)[[1, 0, 0]]
MDP = cb.ConfMDP(REWARD, DISCOUNT, INITIAL)
KEY = jax.random.key(0)
REPLAY = {"discount": DISCOUNT, "return_range": (0, 2)}


def true_return(policies, moves=MOVES):
    """Of a policy for each step."""
    values = np.zeros(3)
    for policy in policies[::-1]:
        values = (policy * (REWARD + DISCOUNT * moves @ values)).sum(-1)
    return INITIAL @ values


def true_gain(policy, moves=MOVES):
    return true_return([policy] * 60, moves) - true_return([CURRENT] * 60)


def in_world_order(policy, labelled):
    states = [labelled.state_labels.index(label) for label in STATES]
    actions = [labelled.action_labels.index(label) for label in ACTIONS]
    return np.asarray(policy)[np.ix_(states, actions)]


def assert_holds(certificate, truth, share):
    assert share * truth < certificate.lower <= truth + 1e-12
    assert truth - 1e-12 <= certificate.upper < np.inf


def table(**columns):
    """A row for each entry of arrays `[S]`, `[S, A]` or `[S, A, S]`."""
    arrays = np.broadcast_arrays(*columns.values())
    axes = {"state": STATES, "action": ACTIONS, "next_state": STATES}
    rank = arrays[0].ndim
    index = pd.MultiIndex.from_product(list(axes.values())[:rank], names=list(axes)[:rank])
    frame = pd.DataFrame(dict(zip(columns, map(np.ravel, arrays), strict=True)), index)
    return frame.reset_index().sample(frac=1, random_state=rank)


@pytest.fixture
def written(tmp_path):
    def write(name, **columns):
        table(**columns).to_csv(tmp_path / name, index=False)
        return tmp_path / name

    return write


@pytest.fixture
def start(written):
    return {
        "policy": written("current.csv", probability=CURRENT),
        "initial": written("initial.csv", probability=INITIAL),
    }


@pytest.fixture
def model(written):
    return written("model.csv", probability=MOVES, reward=REWARD[..., None])


@pytest.fixture(scope="module")
def steps():
    """Episodes of the current policy, each cut short after eight steps."""
    random, episodes = np.random.default_rng(0), 3000

    def drawn(rows):
        return (random.random((episodes, 1)) > rows.cumsum(-1)[..., :-1]).sum(-1)

    state, frames = drawn(INITIAL), []
    for step in range(8):
        action = drawn(CURRENT[state])
        following = drawn(MOVES[state, action])
        columns = {
            "episode": np.arange(episodes),
            "step": step,
            "state": np.take(STATES, state),
            "action": np.take(ACTIONS, action),
            "reward": REWARD[state, action],
            "next_state": np.take(STATES, following),
            "terminated": False,
        }
        frames.append(pd.DataFrame(columns))
        state = following
    return pd.concat(frames).sort_values(["episode", "step"])


def test_a_log_to_counts_to_a_robust_certificate(steps):
    log = cb.io.read_log(steps, states=STATES, actions=ACTIONS)
    config, limits = cb.robust.from_counts(MDP, log, possible=MOVES > 0)
    step = cb.evaluate(MDP, cb.Pair(CURRENT, config)), cb.Pair(BEST, config)
    certificate = cb.robust.certify(*step, uncertainty=limits)
    assert_holds(certificate, true_gain(BEST), 0.8)
    world = cb.robust.worst_world(*step, uncertainty=limits)
    assert certificate.lower <= world.gain <= true_gain(BEST)
    with pytest.raises(ValueError, match="Give read_log `states`"):
        cb.robust.from_counts(MDP, cb.io.read_log(steps))


def test_a_table_to_an_archive_to_a_policy_file_to_a_certificate(model, start, tmp_path):
    cb.io.save(tmp_path / "saved.npz", cb.io.read_csv(model, DISCOUNT, **start))
    loaded = cb.io.load(tmp_path / "saved.npz")
    result = cb.improve(loaded.mdp, loaded.family, loaded.params)
    assert in_world_order(result.pair.policy, loaded) == pytest.approx(BEST)
    assert result.certified.sum() == pytest.approx(true_gain(BEST))
    cb.io.write_policy(tmp_path / "better.csv", loaded, result.pair.policy)
    family, params = cb.families.tabular(MDP, cb.Pair(CURRENT, MOVES))
    own = cb.Problem(MDP, family, params, STATES, ACTIONS)
    candidate = cb.Pair(cb.io.read_policy(tmp_path / "better.csv", own), MOVES)
    assert_holds(cb.certify(cb.evaluate(MDP, own.pair), candidate), true_gain(BEST), 0.999)


def test_a_table_and_a_second_configuration_to_a_comparison(model, start, written):
    problem = cb.io.read_csv(model, DISCOUNT, **start)
    kinder = (MOVES + np.eye(3)[2]) / 2
    path = written("kinder.csv", probability=kinder, reward=REWARD[..., None])
    pair = cb.Pair(problem.pair.policy, cb.io.read_config(path, problem)["kinder"])
    alternatives = [cb.Alternative("kinder", pair, per_step_cost=0.01)]
    found = cb.compare(cb.evaluate(problem.mdp, problem.pair), alternatives)["kinder"]
    assert_holds(found, true_gain(CURRENT, kinder) - 0.02, 0.999)


@pytest.mark.parametrize("kind", ["counts", "limits"])
@pytest.mark.sliced
def test_an_uncertain_table_to_a_robust_improvement(kind, written, start):
    columns = {"lower": 0.99 * MOVES, "upper": 1.02 * MOVES}
    if kind == "counts":
        columns = {"count": np.random.default_rng(1).multinomial(10_000, MOVES)}
    path = written("uncertain.csv", **columns, reward=REWARD[..., None])
    problem, limits = cb.io.read_uncertain(path, DISCOUNT, **start)
    current = cb.evaluate(problem.mdp, problem.pair)
    bound = partial(cb.robust.certify, uncertainty=limits)
    candidate = cb.io.read_policy(written("best.csv", probability=BEST), problem)
    assert_holds(bound(current, cb.Pair(candidate, problem.pair.config)), true_gain(BEST), 0.9)
    if kind == "limits":
        result = cb.improve(problem.mdp, problem.family, problem.params, bound=bound)
        gain = true_gain(in_world_order(result.pair.policy, problem))
        assert 0.9 * true_gain(BEST) < result.certified.sum() <= gain


def test_a_gymnasium_table_to_a_horizon_to_an_improvement():
    outcomes = {
        s: {a: [(MOVES[s, a, t], t, REWARD[s, a], False) for t in (2, 0, 1)] for a in (1, 0)}
        for s in (1, 2, 0)
    }
    problem = cb.io.from_gymnasium(outcomes, DISCOUNT, policy=CURRENT, initial=INITIAL)
    brief = cb.with_horizon(problem, 2)
    result = cb.improve(brief.mdp, brief.family, brief.params)
    rows = [[brief.state_labels.index(f"step {t}: {s}") for s in range(3)] for t in range(2)]
    gain = true_return(np.asarray(result.pair.policy)[rows]) - true_return([CURRENT] * 2)
    assert gain == pytest.approx(true_return([BEST] * 2) - true_return([CURRENT] * 2))
    assert 0.999 * gain < result.certified.sum() <= gain + 1e-12


def test_a_policy_from_a_log_to_a_certificate_on_the_model(steps, model, start, tmp_path):
    log = cb.io.read_log(steps)
    proposal = cb.logs.improve(log, KEY, **REPLAY)
    gain = true_gain(in_world_order(proposal.policy, log))
    assert_holds(proposal.certificate, gain, 0.3)
    cb.io.write_policy(tmp_path / "chosen.csv", log, proposal.policy)
    problem = cb.io.read_csv(model, DISCOUNT, **start)
    candidate = cb.Pair(cb.io.read_policy(tmp_path / "chosen.csv", problem), problem.pair.config)
    assert_holds(cb.certify(cb.evaluate(problem.mdp, problem.pair), candidate), gain, 0.999)


def test_a_policy_from_the_model_to_a_certificate_on_a_log(steps, model, start, tmp_path):
    problem = cb.io.read_csv(model, DISCOUNT, **start)
    result = cb.improve(problem.mdp, problem.family, problem.params)
    cb.io.write_policy(tmp_path / "better.csv", problem, result.pair.policy)
    log = cb.io.read_log(steps)
    policy = cb.io.read_policy(tmp_path / "better.csv", log)
    assert_holds(cb.logs.certify(log, policy, KEY, **REPLAY), true_gain(BEST), 0.5)
