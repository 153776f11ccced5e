"""`parametric.certify`, against closed forms and NumPy. The quick tests share one program."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import confbound as cb
from tests import soak_parametric
from tests.parametric.support import (
    LINEAR,
    REPAIR,
    WAIT,
    breaking,
    config,
    corridor,
    exact,
    family,
    gain,
    machine,
    mixed,
)

certify = cb.parametric.certify


def repairing(low, high, coefficients=LINEAR, scale=1.0, policy=REPAIR, **options):
    sides = family(WAIT, coefficients), family(policy, coefficients)
    return certify(machine(scale), *sides, low, high, **options)


def assert_tight(certificate, gains, share=0.004):
    spare = share * np.abs(gains).max()
    assert gains.min() - spare <= certificate.lower <= gains.min()
    assert gains.max() <= certificate.upper <= gains.max() + spare


@pytest.mark.parametrize("box", [(0.05, 0.1), (0, 1), (0.1, 0.9), (0.3, 0.3), (0.3, 0.3 + 1e-12)])
@pytest.mark.parametrize("scale", [1, -1e-9, 1e9])
def test_both_ends_are_true_and_tight(box, scale):
    certificate = repairing(*box, scale=scale)
    assert_tight(certificate, scale * gain(np.linspace(*box, 2001)))
    assert (certificate.basis, certificate.about) == ("proved", "worlds")


def test_the_worst_point_and_what_it_costs():
    certificate = repairing(0.05, 0.1)
    assert certificate.improves and certificate.worst == 0.05
    assert certificate.worst_gain == pytest.approx(gain(0.05))
    assert certificate.parameter_costs == pytest.approx(gain(0.075) - gain(0.05))


def test_a_loss_inside_the_box_is_not_hidden_by_its_corners():
    certificate = repairing(0.0, 1.0, np.array([0.0, 0.4, -0.4]), scale=-1)
    assert certificate.lower <= -gain(0.1) and abs(certificate.worst - 0.5) < 0.05


def test_no_change_and_no_rewards_give_next_to_nothing():
    for certificate, width in [
        (repairing(0.1, 0.2, policy=WAIT), 1e-5),
        (repairing(0.1, 0.2, scale=0.0), 1e-100),
    ]:
        assert -width < certificate.lower <= 0 <= certificate.upper < width


def test_an_edited_array_is_seen_and_is_not_compiled_again(compilations):
    policy = REPAIR.copy()
    sides = family(WAIT), family(policy)
    assert certify(machine(), *sides, 0.1, 0.2).improves
    policy[:] = mixed(0.25)
    compilations.clear()
    certificate = certify(machine(), *sides, 0.1, 0.2)
    assert not compilations
    assert_tight(certificate, gain(np.linspace(0.1, 0.2, 201), 0.25))


@pytest.mark.parametrize(
    ("low", "coefficients", "place"),
    [
        (-0.1, LINEAR, "-0.1"),
        (-1e-9, LINEAR, "-1e-09"),
        # This is negative only within 0.01 of 0.37.
        (0.0, np.array([0.37**2 - 1e-4, -0.74, 1]), r"0\.3[67]"),
    ],
)
def test_a_negative_probability_is_an_error(low, coefficients, place):
    with pytest.raises(ValueError, match=rf"At θ = {place}.*current\(θ\).config is -.* state 0"):
        repairing(low, 1.0, coefficients)


def test_a_probability_that_only_touches_zero_is_no_error():
    certificate = repairing(0.0, 1.0, np.array([0.25, -1, 1]))
    assert_tight(certificate, gain(np.linspace(-0.5, 0.5, 2001) ** 2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mdp": None}, "mdp must be a ConfMDP"),
        ({"mdp": cb.ConfMDP([1.0, 0], 1, [1.0, 0], average=True)}, "needs a discount"),
        ({"current": cb.Pair(WAIT, np.ones((2, 2, 2)) / 2)}, "current must be a function of θ"),
        ({"candidate": breaking}, r"candidate\(θ\) must be a Pair"),
        ({"candidate": family(np.ones((3, 2)))}, r"candidate\(θ\).policy must have shape"),
        ({"low": 0.3}, "not empty"),
        ({"high": np.inf}, "must be finite"),
        ({"low": np.nan}, "must be finite"),
        ({"low": {"rate": 0.1}}, "one structure"),
        ({"low": [0.1] * 2, "high": [0.2] * 3}, "do not broadcast"),
        ({"precision": -1}, "precision must be"),
        ({"parts": 0}, "parts must be"),
    ],
)
def test_bad_arguments(change, message):
    given = {"mdp": machine(), "current": family(WAIT), "candidate": family(REPAIR)}
    with pytest.raises(ValueError, match=message):
        certify(**given | {"low": 0.1, "high": 0.2} | change)


def of_rate(rate, low=0.1, high=0.9, **options):
    """Certifies the repair, where the chance of a breakdown is a function of θ."""
    sides = (lambda theta, x=x: cb.Pair(x, breaking(rate(theta))) for x in (WAIT, REPAIR))
    return certify(machine(), *sides, low, high, **options)


@pytest.mark.slow
@pytest.mark.parametrize("parts", [1, 7])
def test_few_parts_leave_the_interval_true(parts):
    certificate, gains = repairing(0.1, 0.2, parts=parts, precision=0), gain(np.linspace(0.1, 0.2))
    assert 0 < certificate.lower <= gains.min() and gains.max() <= certificate.upper < 10
    assert certificate.details["parts"] <= parts


@pytest.mark.slow
def test_one_wide_part_is_no_wider_than_the_ranges_of_the_two_returns():
    certificate, rates = repairing(0.01, 0.99, parts=1), np.linspace(0.01, 0.99, 2001)
    assert certificate.lower <= gain(rates).min() and gain(rates).max() <= certificate.upper
    assert certificate.upper - certificate.lower < np.ptp(exact(rates, 0)) + np.ptp(exact(rates, 1))


@pytest.mark.slow
def test_rows_that_can_hardly_be_enclosed_give_no_more_than_the_range_of_the_rewards():
    certificate = of_rate(lambda theta: jnp.sin(40 * theta) ** 2, parts=1)
    assert -11.1 < certificate.lower <= 0 and gain(0.3) <= certificate.upper < 11.1


@pytest.mark.slow
@pytest.mark.parametrize("parts", [1, 512])
def test_a_jump_is_an_error_that_names_the_operation(parts):
    with pytest.raises(ValueError, match=r"near θ = 0\.(5|4999).*floor may jump"):
        of_rate(lambda theta: jnp.floor(2 * theta) / 4, parts=parts)


@pytest.mark.slow
def test_a_part_that_is_only_too_large_is_no_error():
    """On the whole box, the divisor's interval holds 0."""

    def rate(theta):
        return 0.01 / (theta * theta - theta + 0.3)

    with pytest.warns(UserWarning, match="may be negative"):
        assert not of_rate(rate, parts=1).applies
    assert_tight(of_rate(rate), gain(rate(np.linspace(0.1, 0.9, 2001))))


@pytest.mark.slow
def test_successors_that_move_are_an_error():
    def pair(theta):
        following = jnp.full((2, 2, 1), theta > 0.5, int)
        return cb.Pair(WAIT, cb.Sparse(following, np.ones((2, 2, 1))))

    with pytest.raises(ValueError, match=r"successors change with θ, near 0\.(5|4999)"):
        certify(machine(), pair, pair, 0.0, 1.0, parts=16)


@pytest.mark.slow
def test_a_changed_number_in_a_closure_is_seen():
    factor = [1.0]

    def rate(theta):
        return factor[0] * theta

    for factor[0] in 1.0, 0.1:
        assert of_rate(rate, 0.2, 0.2, parts=1).lower == pytest.approx(gain(0.2 * factor[0]))


@pytest.mark.slow
def test_a_pytree_of_parameters_and_sides_that_differ_in_kind():
    """The policy depends on θ too, and only the candidate is sparse."""

    def candidate(theta):
        table = breaking(theta["rate"])
        sparse = cb.Sparse(np.broadcast_to([0, 1], table.shape), table)
        return cb.Pair(mixed(theta["effort"].mean()), sparse)

    box = {"rate": 0.05, "effort": [0.4, 0.8]}, {"rate": 0.06, "effort": [0.8, 0.8]}
    certificate = certify(machine(), lambda x: family(WAIT)(x["rate"]), candidate, *box)
    assert_tight(certificate, gain(np.array([0.05, 0.06]), np.array([0.6, 0.8])))
    assert certificate.worst["effort"].tolist() == [0.4, 0.8]
    least, costs = gain(0.05, 0.6), certificate.parameter_costs
    assert costs["rate"] == pytest.approx(gain(0.055, 0.6) - least)
    assert costs["effort"].tolist() == pytest.approx([gain(0.05, 0.7) - least, 0])


@pytest.mark.slow
def test_episodes():
    mdp, at = corridor()
    policies = np.full((4, 2), 0.5), np.eye(2)[[0] * 4], np.eye(2)[[0, 1, 0, 0]]
    dawdling, walking, stuck = (lambda theta, x=x: cb.Pair(x, at(theta)) for x in policies)
    assert_tight(certify(mdp, dawdling, walking, 0.2, 1.0), 3 / np.linspace(0.2, 1))
    for certificate in (
        certify(mdp, dawdling, *x) for x in [(walking, 0.0, 1.0), (stuck, 0.2, 1.0)]
    ):
        assert not certificate.applies and "episodes that end" in repr(certificate)


@pytest.mark.slow
def test_a_large_sparse_model():
    """This goes to the sparse solver, and has a reward function."""
    ring = (np.arange(600)[:, None, None] + [[-1, 0], [1, 0]]) % 600
    mdp = cb.ConfMDP(lambda s, a, t: jnp.sin(t / 20), 0.95, np.eye(600)[0])

    def side(action):
        def pair(theta):
            chances = jnp.broadcast_to(jnp.stack([theta, 1 - theta]), ring.shape)
            return cb.Pair(np.eye(2)[[action] * 600], cb.Sparse(ring, chances))

        return pair

    def value(step, theta):
        kernel = theta * np.roll(np.eye(600), step, 1) + (1 - theta) * np.eye(600)
        return np.linalg.solve(np.eye(600) - 0.95 * kernel, kernel @ np.sin(np.arange(600) / 20))[0]

    gains = np.array([value(1, x) - value(-1, x) for x in (0.4, 0.5, 0.6)])
    assert_tight(certify(mdp, side(0), side(1), 0.4, 0.6), gains)


@pytest.mark.slow
def test_jit_and_vmap_give_the_same_answer_and_bad_input_does_not_apply():
    lows = np.array([0.05, 0.3, -0.1, 0.6, np.nan])
    batch = jax.jit(jax.vmap(lambda low: repairing(low, 0.5)))(lows)
    for low, certificate in zip(lows[:2], batch, strict=False):
        alone = repairing(low, 0.5)
        for name in "lower", "upper", "worst", "parameter_costs":
            np.testing.assert_allclose(getattr(certificate, name), getattr(alone, name), rtol=1e-10)
    assert batch.applies.tolist() == [True, True, False, False, False]
    assert (batch.lower[2:] == -np.inf).all() and (batch.upper[2:] == np.inf).all()


@pytest.mark.slow
def test_under_jit_a_jump_does_not_apply_and_has_a_finite_gradient():
    def lower(size):
        return of_rate(lambda theta: jnp.where(theta > 0.5, size, 0.1)).lower

    value, slope = jax.jit(jax.value_and_grad(lower))(0.2)
    assert value == -np.inf and np.isfinite(slope)


@pytest.mark.slow
def test_the_gradient_of_each_end_is_its_finite_difference():
    @jax.jit
    def ends(share):
        certificate = repairing(0.05, 0.1, policy=mixed(share), precision=1e-9)
        return jnp.stack([certificate.lower, certificate.upper])

    differences = (ends(0.501) - ends(0.499)) / 0.002
    np.testing.assert_allclose(jax.jacrev(ends)(0.5), differences, rtol=1e-4)


@pytest.mark.slow
def test_optax_maximises_the_worst_gain():
    """A setting should match the unknown θ, so the safest one is in the middle of the box."""

    def loss(setting):
        def candidate(theta):
            return cb.Pair(WAIT, breaking(0.05 + (setting - theta) ** 2))

        return -certify(machine(), lambda _: family(WAIT)(0.2), candidate, 0.2, 0.6, parts=32).lower

    optimizer, setting = optax.adam(optax.cosine_decay_schedule(0.03, 100)), jnp.array(0.9)
    state, step = optimizer.init(setting), jax.jit(jax.value_and_grad(loss))
    for _ in range(100):
        value, slope = step(setting)
        update, state = optimizer.update(slope, state)
        setting += update
    assert setting == pytest.approx(0.4, abs=0.005)
    assert -value == pytest.approx(exact(0.09, 0) - exact(0.2, 0), rel=0.02)


@pytest.mark.slow
def test_it_serves_as_the_bound_of_improve():
    mdp = machine()

    def bound(current, candidate):
        return certify(
            mdp, family(current.pair.policy), family(candidate.policy), 0.1, 0.2, parts=32
        )

    def nominal(logits):
        return cb.Pair(jax.nn.softmax(logits), config()(0.15))

    result = cb.improve(mdp, nominal, np.zeros((2, 2)), bound=bound, max_updates=2)
    rates = np.linspace(0.1, 0.2)
    gains = exact(rates, float(result.pair.policy[1, 1])) - exact(rates, 0.5)
    assert 0.8 * (gain(0.1) - gain(0.1, 0.5)) < result.certified.sum() <= gains.min()


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("bits", [32, 64])
def test_a_slice_of_the_soak(bits):
    kind = soak_parametric.KINDS[0 if bits == 32 else 2]
    with jax.enable_x64(bits == 64):
        verdicts = [*soak_parametric.soak_certify(kind, range(100))]
        verdicts += soak_parametric.soak_best(kind, range(20))
    words = [word for _, word, _ in verdicts]
    assert "FALSE" not in words and words.count("finite") > 80
