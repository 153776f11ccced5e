"""Floors, limits on failures and tails, against closed forms."""

import copy
import pickle

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import confbound as cb
from benchmarks import dials
from confbound import Constraint
from confbound.continuous import System, from_gymnax, guard, improve
from confbound.continuous._system._constraints import simulated_constraints

KEY = jax.random.key(0)
ALL = [constraint for constraint, _ in dials.CONSTRAINTS.values()]
GUARD = guard(dials.SYSTEM, attempts=8, samples=4096, constraints=ALL, stop_early=False)


def true_margins(setting):
    strain = float(dials.strain(setting))
    return np.array([0.5 - strain, 0.05 - np.exp(-1 / strain), 1 - 1.9 * strain])


def step(gate, start, *candidates):
    state = gate.init(jnp.array(start))
    for candidate in candidates:
        state, certificate = gate.step(state, jnp.array(candidate), KEY)
    return state, certificate


def test_each_margin_is_just_below_the_truth():
    state, certificate = step(GUARD, [0.01, 0.01], [0.03, 0.25])
    slack = true_margins(state.params) - np.asarray(certificate.compliance.margins)
    assert certificate.improves and (slack > 0).all() and (slack < [0.03, 0.015, 0.2]).all()
    assert not (certificate.compliance.repairs or certificate.compliance.breaches.any())


def test_a_gain_that_breaks_one_constraint_is_refused():
    state, certificate = step(GUARD, [0.01, 0.01], [0.03, 0.36])
    assert (
        state.updates == 0
        and not certificate.improves
        and "violated=['constraints[1]']" in repr(certificate)
    )
    assert (certificate.compliance.margins > 0).tolist() == [True, False, True]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The start breaks")
def test_from_a_breach_only_steps_that_reduce_it_pass_whatever_they_gain():
    broken, worse, better, safe = [0.5, 0.5], [0.5, 0.9], [0.3, 0.3], [0.03, 0.2]
    state, certificate = step(GUARD, broken, worse)
    breaches = certificate.compliance.breaches
    assert state.updates == 0 and all(state.in_breach) and not certificate.improves
    assert (breaches < -true_margins(broken)).all() and (
        breaches > -0.8 * true_margins(broken)
    ).all()
    state, certificate = step(GUARD, broken, worse, better)
    assert certificate.compliance.repairs and all(state.in_breach) and -0.5 < state.certified < -0.4
    state, certificate = step(GUARD, broken, worse, better, safe, [0.01, 0.1])
    assert state.params.tolist() == safe and not any(state.in_breach)
    # Too near the limit on failures to tell, a loss is no repair.
    near = [0.0, 0.333]
    state, _ = step(GUARD, broken, near, [0.0, 0.1])
    assert state.params.tolist() == near and state.in_breach[1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The start breaks")
def test_an_attempt_stops_early_only_once_the_constraints_are_clear_too():
    gate = guard(dials.SYSTEM, attempts=8, samples=4096, constraints=ALL)
    state, passed = step(gate, [0.01, 0.01], [0.03, 0.2])
    margins = passed.compliance.margins
    assert (
        state.updates == 1 and (margins >= 0).all() and (margins < true_margins([0.03, 0.2])).all()
    )
    state, refused = step(gate, [0.01, 0.01], [0.5, 0.9])
    assert state.updates == 0 and max(x.details["samples"] for x in (refused, passed)) < 2048
    _, repair = step(gate, [0.5, 0.5], [0.3, 0.3])
    assert repair.compliance.repairs and repair.details["samples"] == 4096


@pytest.mark.parametrize("kind", ["mean", "tail"])
@pytest.mark.sliced
def test_episodes_that_were_never_run_count_for_nothing(kind):
    (constraint,) = simulated_constraints(dials.SYSTEM, [dials.CONSTRAINTS[kind][0]])

    @jax.jit
    def standing(rest):
        returns = jnp.where(np.arange(400) < 200, -2.0, rest)
        return constraint.standing(*[cb.Interval(returns, returns)] * 2, jnp.array(0.05), 200)

    assert standing(0.0) == standing(-6.0) and 0 < standing(0.0).breach < 1.5


@pytest.mark.optimised
@pytest.mark.parametrize("kind", dials.CONSTRAINTS)
@pytest.mark.slow
def test_the_search_steers_to_the_constrained_optimum(kind):
    constraint, most_strain = dials.CONSTRAINTS[kind]
    options = {"constraints": constraint, "project": dials.within_limits, "samples": 2**15}
    result = improve(dials.SYSTEM, dials.START, KEY, max_updates=2, **options)
    gain = dials.expected_return(result.params) - dials.expected_return(dials.START)
    assert 0.9 * dials.best_gain(most_strain) < result.certified.sum() < gain
    assert dials.strain(result.params) < most_strain
    assert result.margins.shape == (len(result.returns), 1) and (result.margins > 0).all()
    with pytest.warns(UserWarning, match=r"start breaks constraints\[0\] by at least"):
        repaired = improve(dials.SYSTEM, jnp.full(2, 0.6), KEY, max_updates=1, **options)
    assert repaired.certified[0] < 0 < repaired.margins[1, 0]


def walk(**options):
    """The state is a fresh uniform number at each step, and nothing is earned."""
    return System(
        lambda key: jnp.ones(()),
        lambda params, state, key: params,
        lambda params, state, action, key: jax.random.uniform(key),
        lambda state, action, following: 0 * action,
        0.5,
        return_range=(0, 1),
        **options,
    )


def margins(system, constraints, **options):
    gate = guard(
        system, attempts=1, samples=2048, constraints=constraints, stop_early=False, **options
    )
    certificate = step(gate, 0.0, 0.0)[1]
    return certificate.compliance.margins, certificate


RARE = Constraint.on_failures(lambda state, action, following: following < 0.02, at_most=0.5)


def test_only_the_first_failure_counts_and_each_constraint_has_its_own_discount():
    slow = Constraint(lambda s, a, following: following, 1.0, return_range=(0, 10), discount=0.9)
    plain = Constraint(slow.reward, 0.5, return_range=(0, 2))
    found, _ = margins(walk(time_limit=30), [RARE, slow, plain])
    slack = np.array([0.5 - (1 - 0.98**30), 5 * (1 - 0.9**30) - 1, 0.5]) - found
    assert (slack > 0).all() and (slack < 0.12).all()


def test_an_episode_that_is_cut_off_counts_as_failed():
    assert margins(walk(time_limit=30), [RARE], horizon=29)[0] <= -0.5


def test_a_wrong_range_is_named():
    every_failure = Constraint(lambda *x: -1.0 * RARE.reward.failed(*x), -0.5, return_range=(-1, 0))
    found, certificate = margins(walk(time_limit=30), [every_failure._replace(discount=1)])
    assert found == -np.inf and "constraints[0].return_range" in repr(certificate)
    wrong = every_failure._replace(discount=1)
    options = {"constraints": wrong, "propose": lambda *_: 1 / 0, "samples": 2048}
    assert (
        improve(walk(time_limit=30), jnp.array(0.0), KEY, **options).reason
        == "the bound does not apply"
    )


def test_a_constraint_sees_the_last_observation_of_a_gymnax_episode():
    env, config = gymnax.make("CartPole-v1")
    falls = Constraint.on_failures(lambda x, a, last: abs(last[2]) > 0.2094, at_most=0.5)

    def judge(env):
        system = from_gymnax(env, lambda params, observation, key: 0, 0.9, return_range=(0, 10))
        gate = guard(system, attempts=1, samples=256, constraints=falls)
        params = {"policy": None, "config": config}
        return gate.step(gate.init(params), params, KEY)[1].compliance

    class Forgetful:
        def __getattr__(self, name):
            return getattr(env, name)

        def step(self, *arguments):
            observation, *rest = env.step(*arguments)
            return 2 * observation, *rest

    with pytest.warns(UserWarning, match="The start breaks"):
        assert judge(env).breaches[0] > 0.45
    with pytest.raises(ValueError, match="needs the last observation"):
        judge(Forgetful())


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        (Constraint(dials.wear, -1), "needs a return_range"),
        (Constraint(dials.wear, 0, return_range=(-1, 0)), "below the top of its return_range"),
        (Constraint(dials.wear, np.nan, return_range=(-1, 0)), "one finite number"),
        (Constraint(np.zeros(2), -0.5, return_range=(-1, 0)), "must be a function"),
        (ALL[0]._replace(tail=10), "tail must be"),
        (RARE, "give time_limit or terminated"),
        ((dials.wear, -1), "must be a Constraint"),
    ],
)
def test_bad_constraints(constraint, message):
    with pytest.raises(ValueError, match=rf"constraints\[1\]: .*{message}"):
        guard(walk(), attempts=1, constraints=[ALL[0], constraint])


def test_what_cannot_go_together():
    with pytest.raises(ValueError, match="optimizer cannot be used with constraints"):
        improve(dials.SYSTEM, dials.START, KEY, constraints=ALL, optimizer=optax.sgd(1))
    problem = cb.problems.teacher_student()
    with pytest.raises(ValueError, match="are for simulators"):
        cb.improve(problem.mdp, problem.family, problem.params, constraints=ALL[2])
    with pytest.raises(ValueError, match="at_most must be a chance above 0"):
        Constraint.on_failures(dials.breaks, 0)


def test_a_constraint_unpacks_as_a_pair_and_never_loses_its_options():
    tail = ALL[2]
    assert tuple(tail) == (dials.wear, -1.0) == Constraint(*tail) and "tail=0.1" in repr(tail)
    assert (
        tail == tail._replace() != tail._replace(tail=None) and len({tail, Constraint(*tail)}) == 2
    )
    copies = jax.tree.map(lambda x: x, tail), copy.copy(tail), pickle.loads(pickle.dumps(tail))
    for other in (*copies, tail._replace(at_least=-2)):
        assert (other.tail, other.return_range) == (0.1, (-6.4, 0))
