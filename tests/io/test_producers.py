"""A known world goes through each real producer of data, into a certificate that must hold."""

import gymnasium
import jax
import minari
import numpy as np
import pandas as pd
import pytest
from gymnasium.vector import AutoresetMode

import confbound as cb

# Minari leaves the temporary folders of its collector to the garbage collector.
pytestmark = pytest.mark.filterwarnings("ignore:Implicitly cleaning up:ResourceWarning")

DISCOUNT = 0.7
RIGHT = 2


def lake_steps(mode, *, envs=1, rows=1500, lake="SG", limit=100, true_next_state=False):
    """Every step of a vector environment under random actions, as a first logger would keep it."""
    options = {"desc": [lake], "is_slippery": False, "max_episode_steps": limit}
    env = gymnasium.make_vec(
        "FrozenLake-v1", envs, "sync", vector_kwargs={"autoreset_mode": mode}, **options
    )
    random = np.random.default_rng(0)
    state, _ = env.reset(seed=0)
    episode = np.arange(envs)
    after_end = np.zeros(envs, bool)
    steps = []
    for _ in range(rows // envs):
        action = random.integers(4, size=envs)
        reached, reward, terminated, truncated, info = env.step(action)
        ended = terminated | truncated
        final = info.get("final_obs", reached) if true_next_state else reached
        columns = episode, state, action, reward, np.where(ended, final, reached)
        steps += zip(*columns, terminated, truncated, after_end, strict=True)
        if mode == AutoresetMode.DISABLED and ended.any():
            reached, _ = env.reset(options={"reset_mask": ended})
        state, episode, after_end = reached, episode + envs * ended, ended
    headings = "episode state action reward next_state terminated truncated after_end"
    table = pd.DataFrame(steps, columns=headings.split()).astype({"next_state": int})
    table["episode"] = pd.factorize(table["episode"])[0]
    return table.drop(columns="after_end"), table["after_end"]


def assert_certifies_going_right(log):
    """On the lake SG, going right is worth 1. A random walk ends with chance 1/4 at each step."""
    truth = 1 - 0.25 / (1 - 0.75 * DISCOUNT)
    options = {"discount": DISCOUNT, "return_range": (0, 1), "current": np.full((2, 4), 0.25)}
    found = cb.logs.certify(log, [RIGHT, RIGHT], jax.random.key(0), **options)
    assert truth - 0.1 < found.lower <= truth <= found.upper < truth + 0.1


@pytest.fixture(scope="module")
def steps():
    return lake_steps(AutoresetMode.DISABLED)[0]


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_each_autoreset_mode(mode, envs):
    table, after_end = lake_steps(mode, envs=envs)
    if mode == AutoresetMode.NEXT_STEP:
        first = after_end.argmax() + 2
        for whole in (table, table.drop(columns="next_state")):
            with pytest.raises(ValueError, match=f"row {first}: .* look like resets"):
                cb.io.read_log(whole)
        # A log with features is refused alike, whether or not the state is one of them.
        logged = table.drop(columns="next_state").assign(propensity=0.25)
        for features in (["state"], []):
            with pytest.raises(ValueError, match=f"row {first}: .* look like resets"):
                cb.io.read_decisions(logged, features=features)
        table = table[~after_end]
    assert_certifies_going_right(cb.io.read_log(table, states=2))


def test_resets_are_found_in_arrays_and_without_episodes():
    table, _ = lake_steps(AutoresetMode.NEXT_STEP)
    with pytest.raises(ValueError, match="look like resets"):
        cb.io.read_log(table.drop(columns="episode"))
    arrays = table[["state", "action", "reward", "next_state", "terminated"]]
    with pytest.raises(ValueError, match="look like resets"):
        cb.logs.Log(*(column for _, column in arrays.items()), None, states=2, actions=4)


def test_resets_are_found_where_the_final_state_is_an_ordinary_one():
    paid = np.random.default_rng(0).integers(2, size=100)
    bandit = {"state": 0, "action": 0, "reward": np.c_[paid, 0 * paid].ravel()}
    with pytest.raises(ValueError, match="row 3: .* look like resets"):
        cb.io.read_log(pd.DataFrame(bandit | {"terminated": [True, False] * 100}))


@pytest.mark.parametrize("envs", [1, 3])
def test_resets_at_a_time_limit(envs):
    corridor = {"lake": "S" + "F" * 9, "limit": 8, "envs": envs}
    with pytest.raises(ValueError, match="look like resets"):
        cb.io.read_log(lake_steps(AutoresetMode.NEXT_STEP, **corridor)[0])
    with pytest.raises(ValueError, match=r"at the time limit.*final_obs"):
        cb.io.read_log(lake_steps(AutoresetMode.SAME_STEP, **corridor)[0])
    log = cb.io.read_log(lake_steps(AutoresetMode.SAME_STEP, **corridor, true_next_state=True)[0])
    assert np.abs(log.next_state - log.state).max() == 1


def test_real_steps_that_resemble_resets_are_read():
    """Starts that pay nothing and never recur, and a walk that is cut whenever it comes home."""
    random = np.random.default_rng(0)
    stages = np.c_[2 + random.permutation(200), random.integers(2, size=200)].ravel()
    trial = {"state": stages, "action": 0, "reward": stages == 1, "terminated": stages < 2}
    assert cb.io.read_log(pd.DataFrame(trial)).episodes == 200
    walk = np.r_[0, random.integers(3, size=900)]
    cycles = {"state": walk[:-1], "action": 0, "reward": 0, "next state": walk[1:]}
    cycles |= {"terminated": False, "truncated": walk[1:] == 0}
    assert cb.io.read_log(pd.DataFrame(cycles)).episodes == (walk[:-1] == 0).sum()


def savetxt(path, steps, delimiter, **options):
    np.savetxt(
        path, steps.to_numpy(float), delimiter=delimiter, header=delimiter.join(steps), **options
    )


def in_parts(path, steps):
    steps = steps.assign(timestamp=range(len(steps)))
    steps.to_parquet(path, partition_cols=["action"])
    (path / "_SUCCESS").touch()


def merged(path, steps):
    steps = steps.assign(step=steps.groupby("episode").cumcount())
    steps.set_index(["episode", "step"]).to_excel(path)


def as_rllib(path, steps):
    headings = "eps_id obs actions rewards new_obs terminateds truncateds"
    steps.set_axis(headings.split(), axis=1).assign(action_logp=-1.4).to_parquet(path)


PRODUCERS = {
    "commas.txt": lambda path, steps: savetxt(path, steps, ","),
    "spaces.txt": lambda path, steps: savetxt(path, steps, " "),
    "decimals.txt": lambda path, steps: savetxt(path, steps, ",", fmt="%f"),
    "pandas.csv": lambda path, steps: steps.assign(propensity_score=0.25).to_csv(path),
    "truths.csv": lambda path, steps: steps.astype({"reward": bool}).to_csv(path),
    "truths.parquet": lambda path, steps: steps.astype({"reward": bool}).to_parquet(path),
    "merged.xlsx": merged,
    "rllib.parquet": as_rllib,
    "parts": in_parts,
}


@pytest.mark.parametrize("name", PRODUCERS)
def test_each_writer_of_tables(name, steps, tmp_path):
    PRODUCERS[name](tmp_path / name, steps)
    log = cb.io.read_log(tmp_path / name, states=2, actions=4)
    for column in ("episode", "state", "action", "reward", "next_state", "terminated"):
        np.testing.assert_array_equal(getattr(log, column), steps[column], column)
    assert_certifies_going_right(log)


def test_a_model_from_savetxt(tmp_path):
    table = gymnasium.make("FrozenLake-v1", desc=["SG"], is_slippery=False).unwrapped.P
    rows = [(s, a, *outcome) for s in table for a in table[s] for outcome in table[s][a]]
    model = pd.DataFrame(rows, columns=["s", "a", "p", "next", "r", "terminated"])
    savetxt(tmp_path / "lake.txt", model, " ")
    problem = cb.io.read_csv(tmp_path / "lake.txt", DISCOUNT, initial=[1, 0])
    assert problem.state_labels == ("0", "1")
    right = cb.Pair(np.eye(4)[[RIGHT, RIGHT]], problem.pair.config)
    found = cb.certify(cb.evaluate(problem.mdp, problem.pair), right)
    assert 0 < found.lower <= 1 - 0.25 / (1 - 0.75 * DISCOUNT) <= found.upper


class Bandit(gymnasium.Env):
    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, float(self.np_random.random() < [0.7, 0.3][action]), True, False, {}


@pytest.fixture
def collect(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def dataset(resets):
        random = np.random.default_rng(0)
        # Minari asks for an author, a link and more.
        with pytest.warns(UserWarning):
            env = minari.DataCollector(Bandit())
            for reset in resets:
                env.reset(**reset)
                env.step(random.integers(2))
            made = env.create_dataset("bandit-v0")
        env.close()
        return made

    return dataset


def second_arm(log):
    return cb.logs.certify(
        log, [1], jax.random.key(0), discount=1, return_range=(0, 1), current=[0], initial=[1]
    )


def test_minari(collect):
    found = second_arm(cb.io.read_log(collect({"seed": seed} for seed in range(120))))
    assert found.lower <= -0.4 <= found.upper < 0


def test_minari_episodes_that_share_a_seed_count_once(collect):
    dataset = collect([{"seed": 42}] * 30)
    with pytest.warns(UserWarning, match="29 episodes were reset with the seed .* such as 42"):
        log = cb.io.read_log(dataset)
    found = second_arm(log)
    assert log.episodes == 1 and found.lower <= -0.4 <= found.upper


def test_minari_episodes_with_options_of_their_own(collect):
    dataset = collect({"seed": level, "options": {"level": level}} for level in range(2))
    with pytest.raises(ValueError, match="different options"):
        cb.io.read_log(dataset)
    assert cb.io.read_log(dataset, assume="independent").episodes == 2
