"""`run`, `best` and `episode`: Python functions, crashes and Ctrl-C."""

import signal

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest

import confbound as cb

OPTIONS = {"budget": 60, "return_range": (0, 1)}


def succeeding(chance, seeds=None, stream=0):
    def trial(seed):
        if seeds is not None:
            seeds.append(seed)
        return np.random.default_rng([seed, stream]).random() < chance

    return trial


def failing_at(call, trial, act):
    """The trial, which first does `act` at its n-th call."""
    calls = []

    def troubled(seed):
        calls.append(seed)
        if len(calls) == call:
            act()
        return trial(seed)

    return troubled


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture(autouse=True)
def usual_ctrl_c():
    """A process that was started in the background ignores the signal."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler


OLD, NEW = succeeding(0.4), succeeding(0.7)


def test_pairs_share_their_seeds_and_stop_at_the_first_verdict(capsys):
    old, new = [], []
    found = cb.trials.run(succeeding(0.4, old), succeeding(0.7, new), progress=True, **OPTIONS)
    assert old == new and len(set(old)) == found.pairs == len(found.history) < 60
    assert found.history.improves.tolist() == [False] * (found.pairs - 1) + [True]
    assert found.certificate.lower < 0.3 < found.certificate.upper and found.verdict == "better"
    assert found.outcomes.tolist() == [list(map(OLD, old)), list(map(NEW, old))]
    assert f"{found.pairs}/60" in capsys.readouterr().err
    whole = cb.trials.run(OLD, NEW, stop_early=False, **OPTIONS)
    assert whole.pairs == 60 and whole.certificate.penalty < found.certificate.penalty
    assert capsys.readouterr() == ("", "")


def test_ctrl_c_finishes_the_pair_and_the_run_goes_on_from_its_file(tmp_path):
    options = OPTIONS | {"save": tmp_path / "run.json"}
    stopped = cb.trials.run(failing_at(5, OLD, ctrl_c), NEW, **options)
    assert stopped.interrupted and stopped.pairs == 5
    with pytest.raises(ValueError, match="give resume=True, but only if"):
        cb.trials.run(OLD, NEW, **options)
    options["resume"] = True
    resumed, whole = cb.trials.run(OLD, NEW, **options), cb.trials.run(OLD, NEW, **OPTIONS)
    assert not resumed.interrupted and (resumed.outcomes == whole.outcomes).all()
    assert (resumed.history.lower == whole.history.lower).all()
    with pytest.raises(ValueError, match="not written by trials.run with seed=1"):
        cb.trials.run(OLD, NEW, seed=1, **options)
    with pytest.raises(ValueError, match="is over, with Certificate"):
        cb.trials.run(OLD, succeeding(0), **options)
    with pytest.raises(ValueError, match="begun with margin=0.0"):
        cb.trials.run(OLD, NEW, margin=0.1, **options)


def test_a_pair_that_was_broken_off_is_not_run_again(tmp_path):
    options = OPTIONS | {"save": tmp_path / "run.json"}
    stopped = cb.trials.run(OLD, failing_at(3, NEW, lambda: (ctrl_c(), ctrl_c())), **options)
    assert stopped.interrupted and stopped.pairs == 2
    options["resume"] = True
    with pytest.raises(ZeroDivisionError):
        cb.trials.run(OLD, failing_at(2, NEW, lambda: 1 / 0), **options)
    outcomes = cb.trials.run(OLD, NEW, **options).outcomes
    assert np.flatnonzero(np.isnan(outcomes).any(0)).tolist() == [2, 4]


def test_a_run_does_not_forget_that_its_range_is_false(tmp_path):
    options = OPTIONS | {"save": tmp_path / "run.json"}
    with pytest.raises(ValueError, match="candidate is -100, outside"):
        cb.trials.run(OLD, lambda _: -100, **options)
    with pytest.raises(ValueError, match="is over.*violated.*within return_range"):
        cb.trials.run(OLD, NEW, resume=True, **options)


@pytest.mark.slow
def test_tasks_have_their_own_seeds_and_a_biased_simulator_saves_trials():
    seeds, simulated = [], []
    old = [succeeding(0.3, seeds), succeeding(0.5, seeds)]
    new = [succeeding(0.5, stream=1), succeeding(0.6, stream=1)]
    hopeful = [succeeding(0.55, simulated, 1), succeeding(0.65, simulated, 1)]
    options = {"budget": 200, "return_range": (0, 1), "stop_early": False}
    alone = cb.trials.run(old, new, **options)
    assert len(set(seeds)) == 200 and alone.outcomes.shape == (2, 100, 2)
    helped = cb.trials.run(old, new, simulator=(old, hopeful), **options).certificate
    assert helped.lower < 0.15 < helped.upper and helped.penalty < 0.7 * alone.certificate.penalty
    assert simulated[10_000:] == seeds[:200] and not set(simulated[:10_000]) & set(seeds[:200])


def test_the_best_is_found_cheaply_and_certified_on_fresh_seeds():
    chances, screened, fresh = [0.3, 0.6, 0.9, 0.5, 0.1, 0.7], [], []
    candidates = [succeeding(chance, screened) for chance in chances]
    found = cb.trials.best(succeeding(0.5, fresh), candidates, budget=2000, return_range=(0, 1))
    assert (found.index, found.verdict) == (2, "better")
    assert found.certificate.lower < 0.4 < found.certificate.upper
    assert found.trials == len(screened) + len(fresh) < 400
    assert screened[-len(fresh) :] == fresh and not set(screened[: -len(fresh)]) & set(fresh)


@pytest.mark.parametrize("budget", [9, 10, 25, 101])
def test_equal_candidates_stay_within_the_budget(budget):
    found = cb.trials.best(OLD, [OLD] * 6, budget=budget, return_range=(0, 1))
    assert found.verdict == "cannot tell" and budget - 1 <= found.trials <= budget


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_in_the_screening_gives_the_leader_and_certifies_nothing(presses):
    slow = failing_at(9, NEW, lambda: [ctrl_c() for _ in range(presses)])
    found = cb.trials.best(OLD, [OLD, slow], budget=500, return_range=(0, 1))
    assert found.interrupted and (found.index, found.verdict) == (1, "cannot tell")
    assert found.trials == 19 - presses


def test_an_episode_is_discounted_seeded_and_resets_its_policy():
    env = gymnasium.make("CartPole-v1", max_episode_steps=5)

    class Alternating:
        def reset(self):
            self.actions = []

        def __call__(self, observation):
            self.actions.append(len(self.actions) % 2)
            return jnp.array(self.actions[-1])

    trial = cb.trials.episode(env, policy := Alternating(), discount=0.5)
    assert [trial(0), trial(1)] == [31 / 16] * 2 and len(policy.actions) == 5
    assert cb.trials.episode(env, policy.__call__)(0) == len(policy.actions) == 5
    env = gymnasium.make("Pendulum-v1", max_episode_steps=5)
    at_random = cb.trials.episode(env, lambda _: env.action_space.sample())
    assert at_random(0) == at_random(0) != at_random(1)
    assert env.action_space.np_random.bit_generator.seed_seq.entropy != env.np_random_seed


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cb.trials.run(0.5, NEW, **OPTIONS), "current must be a function"),
        (lambda: cb.trials.run([OLD] * 2, NEW, **OPTIONS), "one function for each task"),
        (lambda: cb.trials.run(OLD, lambda _: None, **OPTIONS), "one number, not None"),
        (lambda: cb.trials.run(OLD, lambda _: 2, **OPTIONS), "candidate is 2, outside"),
        (lambda: cb.trials.run(OLD, NEW, resume=True, **OPTIONS), "resume needs save"),
        (lambda: cb.trials.run(OLD, NEW, seed=-1, **OPTIONS), "seed must be"),
        (lambda: cb.trials.run(OLD, NEW, simulator=OLD, **OPTIONS), "two functions"),
        (lambda: cb.trials.best(OLD, [NEW] * 50, **OPTIONS), "cannot screen 50"),
        (lambda: cb.trials.best(OLD, [NEW, lambda _: 2], **OPTIONS), r"candidates\[1\].* is 2"),
        (lambda: cb.trials.episode("CartPole-v1", NEW), "gymnasium.make"),
        (lambda: cb.trials.episode(gymnasium.make_vec("CartPole-v1"), NEW), "one Gymnasium"),
        (
            lambda: cb.trials.episode(
                gymnasium.wrappers.NormalizeReward(gymnasium.make("CartPole-v1")), NEW
            ),
            "NormalizeReward goes on learning",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
