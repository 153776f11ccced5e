"""A worst case for each term of the allowance, in float32 against float64.

Where a term can stand alone, the certificate misses without it. Where the worst cases of other
terms are always larger, the error that it pays for is measured and set against it.
"""

from functools import partial

import equinox as eqx
import jax
import numpy as np
import pytest

import confbound as cb
from confbound.bounds._certify import bellman_residual
from confbound.bounds._residual import _episodic_remainder
from confbound.model import Chain, EpisodeClock, Reach
from confbound.optimize._requirements import Requirements
from confbound.values import _allowance, baseline_of, gain_error, on_change
from tests import oracle
from tests.single import UNIT, wide

pytestmark = [pytest.mark.optimised, pytest.mark.usefixtures("in_32_bits")]


QUICK = partial(cb.certify, lookahead=0, kernel_lipschitz=None)


def problem(reward, discount, initial, *metrics):
    return cb.ConfMDP(np.float32(reward), np.float32(discount), np.float32(initial), *metrics)


def pair(policy, config):
    return cb.Pair(np.float32(policy), np.float32(config))


def judged(bound, steps, **options):
    """A batch of certificates and true gains, for a list of (mdp, pair, candidate)."""

    def judge(mdp, pair, candidate):
        return bound(cb.evaluate(mdp, pair, **options), candidate)

    stacked = jax.tree.map(lambda *x: np.stack(x), *steps)
    return jax.jit(jax.vmap(judge))(*stacked), np.array([oracle.improvement(*x) for x in steps])


def assert_needs(term, certificate, truth):
    """Every interval holds the truth, and one would not without the term."""
    assert (wide(certificate.lower) <= truth).all() and (truth <= wide(certificate.upper)).all()
    terms = certificate.details["terms"]._asdict()
    bare = wide(certificate.penalty) - wide(certificate.details["allowance"])
    # These inputs are exact in float32, so the term for storing them pays for nothing.
    rest = sum(wide(value) for name, value in terms.items() if name not in (term, "storage"))
    would_miss = np.abs(wide(certificate.estimate) - truth) > bare + rest
    # The worst cases are made for the orders in which a CPU adds.
    assert would_miss.any() or jax.default_backend() != "cpu"


def assert_covers(term, error):
    assert np.abs(error).max() > 0 and (np.abs(error) <= wide(term)).all()


def lossy_orders(count):
    """Orders for a sum of large terms, which come first and cancel, and of tiny ones.

    A tiny term is lost while the running sum is large. Which order does that depends on how the
    machine splits the sum, so the second large term is tried in several places.
    """
    rest = np.arange(2, count)
    return [np.insert(rest, [0, place], [0, 1]) for place in (0, 1, 2, count // 2, count - 2)]


def lossy_terms(count):
    """Weights, and rewards near ±1, whose products are ±1/2 and then under half an ulp of that."""
    small = 2.0**-14
    large = (1 - (count - 2) * small) / 2
    weights = np.r_[large, large, np.full(count - 2, small)]
    return weights, np.r_[1.01, -1.01, np.full(count - 2, 0.49 * UNIT / small)]


def test_advantage_tiny_gains_are_lost_between_two_large_terms():
    weights, paid = lossy_terms(63)
    stay = np.ones((1, 64, 1))
    steps = [
        (
            problem([np.r_[paid[order], 0]], 0, [1]),
            pair([np.arange(64) == 63], stay),
            pair([np.r_[weights[order], 0]], stay),
        )
        for order in lossy_orders(63)
    ]
    # A machine that sums in 16 lanes loses less than the other terms allow for.
    certificate, truth = judged(QUICK, steps)
    assert (wide(certificate.lower) <= truth).all() and (truth <= wide(certificate.upper)).all()
    assert_covers(certificate.details["terms"].advantage, wide(certificate.estimate) - truth)


def test_advantage_tiny_raises_are_lost_between_two_large_ones():
    """Only the rewards on outcomes change, so the step in the probabilities is 0."""
    weights, paid = lossy_terms(63)
    mdp, stay = problem([0], 0, [1]), np.zeros((1, 1, 63), int)

    def paying(order, rewards):
        parts = (np.float32(x[order]).reshape(stay.shape) for x in (weights, rewards))
        return cb.Pair(np.ones((1, 1), "f"), cb.Sparse(stay, *parts))

    steps = [(mdp, paying(order, -paid), paying(order, paid)) for order in lossy_orders(63)]
    assert_needs("advantage", *judged(QUICK, steps))


def test_the_scale_covers_a_reward_whose_two_parts_cancel():
    """Taking the offset from the larger part rounds relative to that part, not to the sum."""
    mdp, stay = problem([[0.3, 1e6]], 0, [1]), np.zeros((1, 2, 1), int)
    config = cb.Sparse(stay, np.ones(stay.shape, "f"), np.float32([[[0], [-1e6]]]))
    old, new = (cb.Pair(np.float32([row]), config) for row in np.eye(2))
    certificate, truth = judged(QUICK, [(mdp, old, new)])
    assert_covers(certificate.details["terms"].advantage, wide(certificate.estimate) - truth)


def test_solver_an_unsolved_critic_hides_a_distant_reward():
    # Action 1 enters a corridor, whose last state pays. One sweep never sees that far.
    config = np.eye(5)[[[0, 1], [2, 2], [3, 3], [4, 4], [4, 4]]]
    mdp = problem(np.arange(5) == 4, 0.9, np.arange(5) == 0)
    step = mdp, pair(np.eye(2)[[0] * 5], config), pair(np.eye(2)[[1, 0, 0, 0, 0]], config)
    assert_needs("solver", *judged(QUICK, [step], max_iterations=1))


def test_critic_a_reward_that_is_lost_in_its_row_looks_solved():
    """The candidate leaks slowly from its start into a class whose mean reward is computed low."""
    weights, paid = lossy_terms(63)
    old = np.eye(2)[[0] * 64]
    new = np.r_[[[1 - 2.0**-9, 2.0**-9]], old[1:]]
    steps = []
    for order in lossy_orders(63):
        config = np.tile(np.r_[weights[order], 0], (64, 2, 1))
        config[63] = np.eye(64)[[63, 0]]
        reward = np.tile(np.r_[paid[order], 0], (64, 2, 1))
        reward[63] = 0
        mdp = problem(reward, 1 - 2.0**-12, np.arange(64) == 63)
        steps.append((mdp, pair(old, config), pair(new[::-1], config)))
    certificate, truth = judged(partial(QUICK, lookahead=None), steps)
    assert_covers(certificate.details["terms"].critic, wide(certificate.estimate) - truth)


def test_recomputation_covers_a_candidate_one_unit_away():
    mdp, stay = problem([[-1, 1]], 0.5, [1]), np.ones((1, 2, 1))
    even = pair([[0.5, 0.5]], stay)
    certificate = QUICK(cb.evaluate(mdp, even), even)
    nudged = pair([[0.5 - UNIT, 0.5 + UNIT]], stay)
    truth = oracle.improvement(mdp, even, nudged)
    assert_needs("recomputation", certificate, truth)
    assert_covers(certificate.details["terms"].recomputation, truth)


def test_underflow_a_subnormal_gain_may_be_flushed():
    stay = np.ones((1, 2, 1))
    step = problem([[0, 2e-38]], 0.5, [1]), pair([[1, 0]], stay), pair([[0.9, 0.1]], stay)
    certificate, truth = judged(QUICK, [step])
    assert certificate.lower < 0 < truth < wide(certificate.upper)
    assert truth < wide(certificate.details["terms"].underflow)


def test_underflow_where_an_episode_hardly_ever_starts():
    mdp = cb.ConfMDP(np.float32([[0, 1e-20], [0, 0]]), 1, np.float32([1e-20, 1]), terminal=[0, 1])
    old, new = (pair([row] * 2, np.tile([0, 1], (2, 2, 1))) for row in np.eye(2))
    current = cb.evaluate(mdp, new)
    assert wide(current.error_bound) >= 1e-40 - wide(current.expected_return)
    assert wide(QUICK(cb.evaluate(mdp, old), new).upper) >= 1e-40


def test_the_clock_encloses_its_ticks_and_the_length_of_an_episode():
    """Each state stays put until it ends. Ticks lose digits on long episodes, sums on short."""
    states = 4096
    terminal = np.arange(states) == 0
    hops = np.stack([np.arange(states), np.zeros(states, int)], -1)[:, None]
    random = np.random.default_rng(0)
    for ending in (1e-4 * (1 + random.random(states)), np.ones(states)):
        rows = np.float32(np.stack([1 - ending, ending], -1)[:, None])
        initial = np.float32(oracle.normalised(~terminal * (1 + 1e-3 * random.random(states))))
        mdp = cb.ConfMDP(np.zeros(states, "f"), 1, initial, terminal=terminal)
        current = cb.evaluate(
            mdp, cb.Pair(np.ones((states, 1), "f"), cb.Sparse(hops, rows)), max_iterations=10**5
        )
        clock, exact = baseline_of(current).clock, oracle.normalised(rows)[:, 0, 1]
        tick = (wide(clock.remaining) * exact)[1:]
        assert (wide(clock.tick.lower)[1:] <= tick).all() and (
            tick <= wide(clock.tick.upper)[1:]
        ).all()
        length = oracle.normalised(initial) @ (1 / exact)
        assert clock.valid and wide(clock.length.lower) <= length <= wide(clock.length.upper)


def test_the_length_covers_its_own_sum():
    """With ticks that are known exactly, only the sum over the start can be off."""
    initial = np.float32(oracle.normalised(np.random.default_rng(0).random((20, 300))))
    guess, everywhere = np.random.default_rng(1).uniform(1, 2, 300).astype("f"), np.ones(300, bool)

    def length(initial):
        mdp = cb.ConfMDP(0 * guess, 1, initial, terminal=~everywhere)
        reach = Reach(everywhere, ~everywhere, ~everywhere, everywhere, 0)
        return EpisodeClock(mdp, reach, guess, lambda x: x - 1, -3.0).length

    lower, upper = map(wide, jax.jit(jax.vmap(length))(initial))
    exact = oracle.normalised(initial) @ wide(guess)
    assert (lower <= exact).all() and (exact <= upper).all()


def test_an_inexact_flow_is_paid_for_under_a_clock():
    mdp = cb.ConfMDP(np.float32([0, 0]), 1, np.float32([1, 0]), terminal=[0, 1])
    clock = baseline_of(cb.evaluate(mdp, pair([[1], [1]], [[[0.5, 0.5]]] * 2))).clock
    flow = _allowance.Flow(np.zeros(2, "f"), np.float32([0.25, 0]))
    remainder = _episodic_remainder(clock, np.float32([-3, 0]), flow)
    assert remainder.lower <= -0.25 * 2 * 3 and remainder.upper >= 0.25 * 2 * 3


def test_solver_under_a_clock_where_the_candidate_leaves_the_current_states():
    """A rare step into a long, costly stay. The candidate avoids it, and its own clock is short."""
    config = np.array([[[0, 0.01, 0.99], [0, 0, 1]], [[0, 0.99, 0.01]] * 2, [[0, 0, 1]] * 2])
    mdp = cb.ConfMDP(np.float32([0, -1, 0]), 1, np.float32([1, 0, 0]), terminal=[0, 0, 1])
    step = mdp, pair(np.eye(2)[[0] * 3], config), pair(np.eye(2)[[1, 0, 0]], config)
    current = cb.evaluate(*step[:2], max_iterations=1)
    assert_needs(
        "solver",
        cb.certify(current, cb.Pair(step[1].policy, np.float32(config[:, ::-1]))),
        oracle.improvement(*step),
    )


def test_residual_the_backup_of_large_values_rounds_alike_in_every_state():
    random = np.random.default_rng(0)
    steps = []
    for row in random.dirichlet(np.ones(3), 8):
        config = np.tile(row, (3, 2, 1))
        mdp = problem([[0, 1]] * 3, 0.999, row)
        steps.append((mdp, pair([[1, 0]] * 3, config), pair([[0, 1]] * 3, config)))
    assert_needs("residual", *judged(partial(QUICK, lookahead=4000), steps))


def test_occupancy_an_unsolved_one_misses_where_the_gain_is():
    """Only the reward changes, so the penalty is 0, and the critic of no reward is exact."""
    corridor = np.eye(3)[[[1, 1], [2, 2], [2, 2]]]
    mdp = problem(np.outer([0, 0, 1], [0, 1]), 0.9, [1, 0, 0])
    step = mdp, pair(np.eye(2)[[0] * 3], corridor), pair(np.eye(2)[[1] * 3], corridor)
    assert_needs("occupancy", *judged(cb.bounds.total_variation, [step], max_iterations=1))


def many_states(seed=0, states=4096):
    """Each state keeps to itself, and gains about 1: sums over states round one way."""
    random = np.random.default_rng(seed)
    loops = np.broadcast_to(np.arange(states)[:, None, None], (states, 2, 1))
    config = cb.Sparse(loops, np.ones(loops.shape, "f"))
    reward = np.outer(1.1 + 1e-3 * random.random(states), [0, 1])
    mdp = problem(reward, 0, oracle.normalised(1 + 1e-3 * random.random(states)))
    current = cb.evaluate(mdp, cb.Pair(np.zeros(states, int), config))
    return current, cb.Pair(np.ones(states, int), current.pair.config)


@pytest.mark.parametrize("bound", [QUICK, cb.bounds.total_variation])
def test_sums_over_many_states(bound):
    current, candidate = many_states()
    certificate = bound(current, candidate)
    exact = oracle.normalised(current.mdp.initial) @ wide(current.mdp.reward[:, 1])
    assert_covers(certificate.details["terms"].sums, wide(certificate.estimate) - exact)


def test_penalty_a_mean_distance_over_many_states():
    def mean_and_error(change):
        mean = change.mean(change.advantage)
        return mean, _allowance.paper_allowance(change, mean, decoupled=False).penalty

    current, candidate = many_states()
    mean, term = on_change(mean_and_error, current, candidate)
    exact = oracle.normalised(current.occupancy) @ wide(current.mdp.reward[:, 1])
    assert_covers(term, wide(mean) - exact)


def narrow_step(**options):
    mdp, old, new = oracle.random_step(0, **options)
    return mdp, *jax.tree.map(np.float32, (old, new))


def test_split_the_two_advantages_are_rounded_apart():
    mdp, old, new = narrow_step(roughness=0.01, size=1)
    current = cb.evaluate(mdp, old)
    critic = baseline_of(current).critic
    u = wide(mdp.reward) - wide(critic.offset) + wide(mdp.discount) * wide(critic.values)
    (policy, config), (new_policy, new_config) = (
        map(oracle.normalised, (x.policy, x.config)) for x in (old, new)
    )
    by_policy = ((new_policy - policy) * (config * u).sum(-1)).sum(-1)
    by_config = (policy * ((new_config - config) * u).sum(-1)).sum(-1)
    gains = cb.advantages(current, new)
    computed = wide(gains.policy_by_state) + (policy * wide(gains.config_by_state_action)).sum(-1)
    term = cb.bounds.decoupled_measured(current, new).details["terms"].split
    assert_covers(term, (computed - by_policy - by_config) / (1 - wide(mdp.discount)))


def test_the_residual_of_a_guess_is_within_its_term():
    def measure(change):
        values = 1000 * change.advantage
        residual = bellman_residual(change, values)
        allowance = _allowance.residual_allowance(change, change.baseline.clock, values, residual)
        return change.advantage, values, residual, allowance.residual

    mdp, old, new = narrow_step(roughness=1)
    advantage, values, residual, term = map(wide, on_change(measure, cb.evaluate(mdp, old), new))
    exact = advantage + wide(mdp.discount) * oracle.solve(mdp, new).kernel @ values - values
    assert_covers(term, (residual - exact) / (1 - wide(mdp.discount)))


def test_flow_many_small_arrivals_at_one_state_and_none_at_the_others():
    states = 20_000
    hub = cb.Sparse(np.zeros((states, 1, 1), int), np.ones((states, 1, 1), "f"))
    mdp = problem(np.zeros(states), 0.9, np.full(states, (1 + 5e-6) / states))
    # Once the first has arrived, each of the others is under half an ulp of the sum.
    visits = np.float32(np.r_[1, np.full(states - 1, 0.9 * UNIT)])

    @eqx.filter_jit
    def measure(mdp, pair):
        return _allowance.flow_residual(mdp, Chain.of(mdp, pair), visits)

    flow = measure(mdp, cb.Pair(np.ones((states, 1), "f"), hub))
    arrivals = (np.arange(states) == 0) * wide(mdp.discount) * wide(visits).sum()
    exact = oracle.normalised(mdp.initial) + arrivals - visits
    assert_covers(flow.error, wide(flow.residual) - exact)


def test_the_size_of_a_step_between_light_rows():
    mdp, light = problem([0, 0], 0.5, [1, 0]), 1 - 9e-6
    old, new = (pair(np.ones((2, 1)), light * np.tile(row, (2, 1, 1))) for row in np.eye(2))
    assert 2 <= on_change(_allowance.largest_move, cb.evaluate(mdp, old), new) < 2.01


def test_the_total_is_rounded_up():
    terms = np.random.default_rng(0).random((10, 100), "f")
    assert (wide(_allowance.Allowance(*terms).total()) >= wide(terms).sum(0)).all()


def test_the_error_bound_covers_the_level_of_the_values():
    mdp, stay = problem([1e6 + 0.125], 0.7, [1]), pair([[1]], [[[1]]])
    current = cb.evaluate(mdp, stay)
    assert_covers(current.error_bound, wide(current.v) - oracle.solve(mdp, stay).v)


def test_the_policy_gap_covers_a_gain_that_rounding_hides():
    # Both actions are computed to pay 1/2, but the second pays a little more.
    mdp = problem(np.tile([[1, 0], [1, UNIT / 8]], (2, 1, 1)), 0.5, [1, 0])
    config = np.full((2, 2, 2), 0.5)
    first, second = (pair(np.eye(2)[[action] * 2], config) for action in (0, 1))
    gap = cb.improve(mdp, lambda _: first, np.zeros(1, "f"), max_updates=0).policy_gap
    assert 0 < oracle.improvement(mdp, first, second) <= gap < 1e-4
    # These inputs are exact in float32, so the term for storing them must not be needed.
    baseline = baseline_of(cb.evaluate(mdp, first))
    baseline = baseline._replace(storage=jax.tree.map(np.zeros_like, baseline.storage))
    assert gain_error(baseline) >= UNIT / 16


def test_a_safe_update_covers_a_family_that_is_rounded_anew():
    mdp, stay = problem([[-1, 1]], 0.5, [1]), np.ones((1, 2, 1), "f")

    def family(share):
        return cb.Pair(jax.numpy.stack([1 - share, share])[None], stay)

    def exact(current, candidate):
        return cb.Certificate(4 * (candidate.policy[0, 1] - 0.5), 0.0)

    cap = partial(jax.numpy.minimum, 0.75)
    share, certificate = cb.safe_update(mdp, family, np.float32(0.5), bound=exact, project=cap)
    anew = family(share - 4 * UNIT)
    assert 0.99 < float(certificate.lower) <= oracle.improvement(mdp, family(np.float32(0.5)), anew)


@pytest.mark.parametrize(("gain", "old", "new"), [(1.0, 1e6, 1e6 + 0.03), (1e6, 0.0, 0.03)])
def test_a_net_gain_covers_the_rounding_of_costs_and_of_the_gain(gain, old, new):
    net = Requirements(cost_function=abs).net(cb.Certificate(np.float32(gain), 0), old, new)
    assert wide(net.lower) <= gain - (new - old) <= wide(net.upper)


def test_a_net_gain_covers_a_cost_in_a_narrower_dtype():
    with jax.enable_x64():
        gross = cb.Certificate(np.float64(1), 0)
        net = Requirements(cost_function=abs).net(gross, np.float32(0), np.float32(0.7))
        assert net.lower <= 1 - 0.7


def test_a_margin_covers_the_rounding_of_its_level_and_of_the_return():
    for paid, level in [(0, -1e6 - 0.04), (1e6 + 0.125, 3e6)]:
        mdp, stay = problem([paid], 0.7, [1]), pair([[1]], [[[1]]])
        constraint = cb.Constraint(mdp.reward, level)
        requirements = Requirements.checked(cb.evaluate(mdp, stay), None, None, [constraint])
        (margin,) = wide(requirements.margins(stay))
        assert 0 < margin <= oracle.solve(mdp, stay).J - level


def test_costs_are_subtracted_with_their_rounding():
    mdp, stay = problem([[0, 1]], 0.7, [1]), np.ones((1, 2, 1))
    old, new = pair([[1, 0]], stay), pair([[0, 1]], stay)
    costly = cb.Alternative("costly", new, 1e6 + 0.01, 1e5 + 0.001)
    net = cb.compare(cb.evaluate(mdp, old), [costly], bound=QUICK)["costly"]
    truth = (1 - costly.per_step_cost) / (1 - wide(mdp.discount)) - costly.one_off_cost
    assert wide(net.lower) <= truth <= wide(net.upper)
