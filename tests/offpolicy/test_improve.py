from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import confbound as cb
from confbound.offpolicy import Dataset, _certify, _simple_rules, _split, _training, improve
from tests.offpolicy import world
from tests.offpolicy.world import LOGGER, RANGE, table

KEY = jax.random.key(0)
ROWS = np.arange(400)


@pytest.mark.slow
def test_it_finds_a_better_policy_and_keeps_to_a_floor():
    episodes = world.every_episode(2) * 100
    data = world.dataset(episodes, every=True)
    state, action, *_ = world.columns(episodes)
    harm = -1.0 * (np.arange(3) == 2) * np.ones((2, 1))
    floor = cb.Constraint(harm[state, action], -0.4, return_range=(-2, 0))
    for floors, least_gain in ([], 0.5), ([floor], 0.25):
        options = {"return_range": RANGE, "discount": 0.5, "constraints": floors, "baseline": True}
        found = improve(data, table, jnp.zeros((2, 3)), KEY, **options)
        chances = np.asarray(jax.nn.softmax(found.params))
        truth = world.value(chances, 0.5, 2) - world.value(LOGGER, 0.5, 2)
        assert least_gain < found.certificate.lower < truth < found.certificate.upper
        assert (world.value(chances, 0.5, 2, harm) >= -0.4) == bool(floors)


def test_a_policy_that_learns_its_training_rows_by_heart_is_not_certified():
    """Each row has an observation of its own, and the rewards are noise, so no policy gains."""
    action, reward = np.random.default_rng(0).integers(2, size=(2, 400))
    data = Dataset(ROWS, action, 1.0 * reward, np.full(400, 0.5))
    by_heart = 3.0 * np.eye(2)[np.where(reward, action, 1 - action)]

    def prepare(params, training):
        return params.at[training.observation].set(by_heart[training.observation])

    found = improve(data, table, jnp.zeros((400, 2)), KEY, return_range=(0, 1), prepare=prepare)
    with pytest.raises(ValueError, match="params were trained on this log"):
        cb.offpolicy.certify(data, table, np.array(found.params), return_range=(0, 1))
    # Other logits for the same policy are not recognised, and show what the refusal prevents.
    assert cb.offpolicy.certify(data, table, found.params - 1, return_range=(0, 1)).improves
    assert found.certificate.lower < 0 < found.certificate.upper
    assert (found.train_episodes, found.diagnosis.episodes) == (200, 200)


@pytest.mark.parametrize("direction", [1, -1])
def test_a_file_that_is_sorted_by_its_rewards_is_not_cut_by_position(direction):
    """The actions pay alike on average. In either half of the file, one of them pays more."""
    action = np.repeat([0, 1, 1, 0], 100)
    reward = np.repeat([0.0, 0.4, 0.6, 1.0], 100)[::direction]
    data = Dataset(0 * ROWS, action, reward, np.full(400, 0.5))
    start = jnp.zeros((400, 2)).at[0, 0].set(1.5)
    found = improve(data, table, start, KEY, return_range=(0, 1))
    assert found.certificate.lower < 0 < found.certificate.upper
    half = Dataset(0 * ROWS[200:], action[200:], reward[200:], np.full(200, 0.5))
    misled = cb.offpolicy.certify(half, table, start, return_range=(0, 1))
    assert not misled.lower < 0 < misled.upper


@pytest.mark.slow
def test_episodes_get_no_baseline_unasked(monkeypatch):
    """It would be misled by a row that is missing for its action."""
    asked = []

    def choose(training, params, key):
        asked.append(training.has_baseline)
        return _training.Choice(params, None, None)

    monkeypatch.setattr(_training.Training, "choose", choose)
    for single, baseline in (True, None), (False, None), (False, True):
        data = world.dataset(world.every_episode(1), every=True, single=single)
        improve(data, table, jnp.zeros((2, 3)), KEY, return_range=RANGE, baseline=baseline)
    assert asked == [True, False, True]


def parts(data, **options):
    split = _split.split_episodes(data, options.pop("cut"), KEY, **options)
    rows = np.asarray(data.episodes.arranged(np.arange(len(data))))
    return sorted(rows[split.fits | split.checks]), sorted(rows[split.judges])


def test_a_logger_that_learns_is_cut_in_time_and_unfinished_episodes_train_nothing():
    episode = np.array([0, 1, 2, 3, 4, 5, 4, 6, 5, 7])
    fields = *np.zeros((3, 10), int), np.ones(10)
    data = Dataset(*fields, episode=episode, terminated=np.zeros(10, bool))
    assert parts(data, cut=6, in_time=True) == ([0, 1, 2, 3, 4, 6], [7, 9])
    newest_first = Dataset(*fields, time=-np.arange(10))
    assert parts(newest_first, cut=6, in_time=True) == ([4, 5, 6, 7, 8, 9], [0, 1, 2, 3])


def test_a_random_split_keeps_episodes_whole():
    data = world.dataset(world.every_episode(2))
    episode = world.columns(world.every_episode(2))[2]
    trains, judges = (set(episode[x]) for x in parts(data, cut=20, in_time=False))
    assert (len(trains), len(judges), len(trains | judges)) == (20, 44, 64)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_logger": True}, "Give `current`"),
        ({"train_episodes": 8}, "must leave some to certify"),
        ({"train_episodes": 2}, "at least 4"),
    ],
)
def test_bad_requests(options, message):
    data = world.dataset(world.every_episode(1), single=True)
    with pytest.raises(ValueError, match=message):
        improve(data, table, jnp.zeros((2, 3)), KEY, return_range=RANGE, **options)


@pytest.mark.slow
def test_the_policy_goes_on_exploring():
    data = Dataset(0 * ROWS, ROWS % 2, 1.0 * (ROWS % 2), np.full(400, 0.5))
    found = improve(data, table, jnp.zeros((400, 2)), KEY, return_range=(0, 1))
    assert 1e-3 < jax.nn.softmax(found.params[0])[0] < 0.05


def treated(effect, rows=4000, features=100, seed=0):
    """An experiment with many features, and the treatment's effect on each row."""
    random = np.random.default_rng(seed)
    seen, action = random.normal(size=(rows, features)), random.integers(2, size=rows)
    effects = effect(seen[:, 0])
    reward = 1.0 * (random.random(rows) < 0.4 + action * effects)
    return Dataset(seen, action, reward, design=[0.5, 0.5]), effects


def linear(params, seen):
    return seen @ params[0] + params[1]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("effect", "least_gain"), [(lambda x: 0.2 + 0 * x, 0.09), (lambda x: 0.3 * np.sign(x), 0.11)]
)
def test_useless_features_do_not_hide_a_simple_rule(effect, least_gain, seed):
    data, effects = treated(effect, seed=seed)
    found = improve(data, linear, (jnp.zeros((100, 2)), jnp.zeros(2)), KEY, return_range=(0, 1))
    treats = np.asarray(jax.nn.softmax(linear(found.params, data.observation)))[:, 1]
    gain, over = (np.mean((treats - old) * effects) for old in (0.5, effects.mean() > 0))
    assert 0 < found.certificate.lower < gain and gain > least_gain
    assert found.over_constant.lower < over < found.over_constant.upper
    assert found.over_constant.improves == (over > 0.05)
    assert found.shares == pytest.approx([1 - treats.mean(), treats.mean()], abs=0.03)
    assert found.estimated_gain == pytest.approx(gain, abs=0.04)


@pytest.mark.slow
def test_a_constant_rule_gives_way_to_a_constraint_and_suits_any_distribution():
    def policy(logits, seen):
        return SimpleNamespace(log_prob=lambda action: jax.nn.log_softmax(logits)[action])

    action = np.arange(4000) % 2
    data = Dataset(0 * action, action, 1.0 * action, np.full(4000, 0.5))
    budget = cb.Constraint(-1.0 * action, -0.8, return_range=(-1, 0))
    found = improve(data, policy, jnp.zeros(2), KEY, return_range=(0, 1), constraints=[budget])
    assert found.certificate.improves and found.constant == 1 and 0.6 < found.shares[1] < 0.8
    assert found.over_constant.lower < found.shares[1] - 1 < found.over_constant.upper < 0


@pytest.mark.slow
def test_beating_the_wrong_constant_rule_is_no_gain_over_the_best(monkeypatch):
    choice = _training.Choice(jnp.array([[-20.0, 0]]), None, 0)
    monkeypatch.setattr(_training.Training, "choose", lambda *_: choice)
    data = Dataset(0 * ROWS, ROWS % 2, 1.0 * (ROWS % 2), design=[0.5, 0.5])
    over = improve(data, table, jnp.zeros((1, 2)), KEY, return_range=(0, 1)).over_constant
    assert over.lower < 0 < over.upper


def test_the_model_of_the_reward_keeps_only_what_bears_on_the_choice():
    useless, useful = (treated(x)[0] for x in (lambda x: 0.2 + 0 * x, lambda x: 0.3 * np.sign(x)))
    assert _simple_rules.simple_rules(useless, 1, KEY)[1] is None
    constant, modelled = _simple_rules.simple_rules(useful, 1, KEY)
    seen = np.asarray(useful.observation)
    assert jax.vmap(constant)(seen).argmax(1).all()
    assert np.mean(jax.vmap(modelled)(seen).argmax(1) == (seen[:, 0] > 0)) > 0.9


def test_the_best_action_is_not_one_that_was_lucky_or_is_seldom_allowed():
    """Action 2 paid in its only row. Action 3 always pays, but only in the tenth that allows it."""
    action = np.r_[np.tile([0, 1], 1800), np.tile([0, 1, 3, 3], 100)]
    chance = np.r_[np.full(3600, 0.5), np.tile([0.25, 0.25, 0.5, 0.5], 100)]
    action[0], chance[0] = 2, 1 / 4000
    reward = 1.0 * (np.random.default_rng(0).random(4000) < np.take([0.5, 0.6, 1, 1], action))
    data = Dataset(0 * action, action, reward, chance, fitted=True)
    question = _certify.checked_question(data, table, jnp.zeros((1, 4)), (0, 1), 1, None, 0.95, ())
    assert _simple_rules.best_action(question) == 1
