"""The rounding margins of affine forms, boxes and rows, in float32 against float64."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import confbound as cb
from confbound.lipschitz import Enclosure
from confbound.parametric._affine import Affine
from confbound.parametric._bound import _check
from confbound.parametric._certify import _around
from confbound.parametric._family import _doubt, _rows, enclosed_pair, traced_family
from confbound.parametric._functions import Box, Enclosed, Traced, _as_form, centre_of, reach_of
from confbound.parametric._search import _neighbourhood, _trimmed
from tests.parametric.support import WAIT, family
from tests.single import UNIT, batched, uniform, wide

pytestmark = [pytest.mark.optimised, pytest.mark.usefixtures("in_32_bits")]

POINTS = np.array([*itertools.product([-1, -0.5, 0, 1], repeat=2)])


def form(terms, radius=0.0):
    return Affine(terms[0], terms[1:], radius + 0 * terms[0])


def at_points(form):
    """The middle of a form with two slopes at each of the points, which are on the last axis."""
    return wide(form.centre)[..., None] + wide(form.slopes) @ POINTS.T


def forms(terms):
    """Many forms, laid out as `batched` returns them."""
    return Affine(terms[..., 0], terms[..., 1:], 0)


def assert_encloses(form, exact):
    assert (np.abs(exact - at_points(form)) <= wide(form.radius)[..., None]).all()


@pytest.mark.parametrize("slope", [1, 1e-9])
def test_sums_and_products(slope):
    """With small slopes, nothing but the margin is left in the radius of a product."""
    terms = uniform(2, 3, low=-1) * np.float32([1, slope, slope])

    def results(terms):
        x, y = map(form, terms)
        return x + y, x * y, x.lower, x.upper

    added, product, lower, upper = batched(results, terms)
    x, y = (at_points(forms(side)) for side in terms.swapaxes(0, 1))
    assert_encloses(added, x + y)
    assert_encloses(product, x * y)
    assert (lower <= x.min(-1)).all() and (x.max(-1) <= upper).all()


def test_a_product_of_forms_with_radii():
    terms = uniform(2, 3, low=-1)
    product = batched(lambda terms: form(terms[0], 0.25) * form(terms[1], 0.5), terms)
    x, y = (at_points(forms(side)) for side in terms.swapaxes(0, 1))
    for dx, dy in itertools.product([-0.25, 0.25], [-0.5, 0.5]):
        assert_encloses(product, (x + dx) * (y + dy))


@pytest.mark.parametrize("count", [7, 300])
def test_a_sum_along_an_axis(count):
    terms = uniform(3, count)
    summed = batched(lambda terms: form(terms).sum(), terms)
    assert_encloses(summed, at_points(forms(terms.swapaxes(1, 2))).sum(1))


@pytest.mark.parametrize(("count", "slope"), [(3, 1), (3, 1e-9), (300, 1e-9)])
def test_a_sum_of_products(count, slope):
    terms = uniform(2, 3, count, low=-1) * np.float32([[1], [slope], [slope]])
    summed = batched(lambda terms: form(terms[0]).dot(form(terms[1])), terms)
    x, y = (at_points(forms(side.swapaxes(1, 2))) for side in terms.swapaxes(0, 1))
    assert_encloses(summed, (x * y).sum(1))


@pytest.mark.parametrize("total", [Affine.sum, lambda x: x.dot(Affine.constant(jnp.ones((32, 1))))])
def test_a_sum_that_loses_every_term_but_the_first(total):
    terms = jnp.full((32, 64), 0.99 * UNIT).at[0].set(1)
    summed = jax.jit(total)(Affine.constant(terms))
    assert (1 + 31 * 0.99 * UNIT - wide(summed.centre) <= wide(summed.radius)).all()


def test_terms_of_second_order_cancel_in_a_sum_of_products():
    """The sum is u₁u₂ - u₁u₂ - (u₁ + u₂)², which is never above 0."""
    x, y = [[0, 0, 0], [1, 1, 1], [0, 0, 1]], [[0, 0, 0], [0, 0, -1], [1, -1, -1]]
    summed = form(jnp.float32(x)).dot(form(jnp.float32(y)))
    assert (summed.lower, summed.upper) == pytest.approx((-4, 0), abs=1e-4)


def test_a_product_that_underflows():
    tiny = Affine.constant(jnp.float32(1e-30))
    assert float((tiny * tiny).radius) >= 1e-60


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_gives_no_bound(bad):
    broken = Affine.constant(jnp.float32(bad)) * Affine.constant(jnp.float32(0))
    assert (broken.lower, broken.upper) == (-np.inf, np.inf)


@pytest.mark.parametrize("way", [lambda f: f, jax.jit])
def test_the_box_holds_the_corners_as_they_were_given(way):
    low = np.random.default_rng(0).normal(size=100)
    lower, upper = map(wide, way(lambda low, high: Box(low, high).ends)(low, low + 1))
    assert (lower <= low).all() and (low + 1 <= upper).all()
    np.testing.assert_allclose(lower, low, rtol=3e-7)


def test_one_corner_in_float32_does_not_round_the_other():
    with jax.enable_x64():
        assert Box(np.float32([0.5]), 0.7).ends.upper == 0.7


def test_the_point_that_is_tried_may_be_in_the_users_box():
    box = Box(0.1, 0.7).ends
    for face, given in zip(box, (0.1, 0.7), strict=True):
        lower, upper = map(wide, _neighbourhood(np.asarray(face), box))
        assert wide(box.lower) <= lower <= given <= upper <= wide(box.upper)


def test_the_reach_of_a_part():
    ends = np.sort(uniform(2, low=-1) ** 5)
    centre, reach = batched(lambda x: (centre_of(cb.Interval(*x)), reach_of(cb.Interval(*x))), ends)
    assert (np.abs(ends - centre[:, None]).max(-1) <= reach).all()


@pytest.mark.parametrize("width", [0.5, 1e-6])
def test_the_mean_value_form(width):
    def function(xp, x, y):
        return xp.exp(x * y) / (1 + y) + xp.maximum(x, y)

    traced = Traced(lambda theta: function(jnp, *theta), Box([0, 0], [2, 2]))

    def enclosed(low):
        part = cb.Interval(low, low + width)
        return traced.on(part)[0].form, centre_of(part), reach_of(part), part

    found, *rest = batched(enclosed, uniform(2))
    centre, reach, low, high = (x[:, None] for x in jax.tree.leaves(rest))
    thetas = (centre + reach * POINTS).clip(low, high)
    linear = (wide(found.slopes)[:, None] * (thetas - centre) / reach).sum(-1)
    errors = function(np, *np.moveaxis(thetas, -1, 0)) - found.centre[:, None] - linear
    assert (np.abs(errors) <= found.radius[:, None]).all()


@pytest.mark.parametrize("upper", [1 + 2 * UNIT, 2])
def test_the_form_holds_the_whole_interval_at_the_centre(upper):
    """The middle of two neighbouring floats is not a float."""
    value = cb.Interval(jnp.ones(2), jnp.full(2, upper))
    found = _as_form(Enclosure(value, cb.Interval(*jnp.zeros((2, 2, 1)))), jnp.float32).form
    assert (np.abs(wide(value)[:, 0] - wide(found.centre)) <= wide(found.radius)).all()


def test_a_product_of_two_parameters_is_enclosed_with_nothing_to_spare():
    box = Box([1, 1], [3, 3])
    found = jax.jit(lambda: Traced(lambda x: x[0] * x[1], box).on(box.ends)[0].form)()
    assert 1 <= found.radius < 1.0001


def test_shares_of_shares_are_in_doubt_only_if_they_do_not_sum_to_one():
    box = Box([0.1] * 3, [0.3] * 3)

    @jax.jit
    def doubt(leak):
        def row(theta):
            x, y, z = theta
            return jnp.stack([x * y * z, x * (1 - y * z), 1 - x + leak * (x - 0.2)])

        return _doubt(Traced(row, box).on(box.ends)[0], box.ends).size

    assert doubt(0.0) < 0 < doubt(1.0)


def rows_of(given, once=0.0):
    given = jnp.float32(given)
    return _rows(Enclosed.constant(given, jnp.float32), jnp.float32(once))


def assert_holds(form, exact):
    assert wide(form.lower) <= exact <= wide(form.upper)


@pytest.mark.parametrize("mass", [1 - 9e-6, 1 + 9e-6])
def test_a_row_stands_for_its_normalised_self(mass):
    assert_holds(rows_of([mass]).mean(Affine.constant(jnp.ones(1))), 1)


def test_a_row_whose_sum_moves():
    weights = Affine(jnp.ones(1), jnp.full((1, 1), 9e-6), jnp.zeros(1))
    given = Enclosed(weights, cb.Interval(weights.lower, weights.upper), weights.slopes)
    rows = _rows(given, jnp.float32(0))
    assert_holds(rows.scale, 1 / (1 + 9e-6))
    assert_holds(rows.scale, 1 / (1 - 9e-6))


@pytest.mark.parametrize(("centre", "radius"), [(1 + 9e-6, 0), (1, 9e-6), (1 - 9e-6, 1)])
def test_the_scale_of_a_row_to_second_order(centre, radius):
    """Only float64 can show it. A row's check has roundings, so a sum may be just over 1e-5 off."""
    masses = np.clip([centre - radius, centre + radius], 1 - 1.01e-5, 1 + 1.01e-5)
    with jax.enable_x64():
        weights = Affine.constant(jnp.full(1, float(centre)), radius)
        given = Enclosed(weights, cb.Interval(weights.centre, weights.centre), weights.slopes)
        scale = _rows(given, jnp.zeros(())).scale
    assert (np.abs(1 / masses - wide(scale.centre)) <= wide(scale.radius)).all()


def test_a_subnormal_weight_is_possible():
    assert rows_of(np.float32([1, 1e-42])).possible.all()


def test_a_weight_just_below_zero_counts_as_zero():
    assert_holds(rows_of([1, -4e-7]).mean(Affine.constant(jnp.float32([0, 1]))), 0)


def test_a_weight_may_have_been_rounded():
    assert_holds(rows_of([0.5, 0.5], 1e-3).weights.moved(lambda x: x[0]), 0.5005)


def enclosed_problem(mdp, pair=None):
    box = Box(0.25, 0.25)
    mdp, traced = traced_family(mdp, pair or family(WAIT), box, "pair")
    return jax.jit(lambda: enclosed_pair(mdp, traced, box.ends))()


def test_the_rewards_and_the_discount_as_they_were_given():
    pair = enclosed_problem(cb.ConfMDP([0.1, 0.7], 0.9, [1.0, 0.0]))
    for found, given in (pair.reward, [0.1, 0.7]), (pair.discount, 0.9):
        assert (np.abs(wide(found.centre) - given) <= 1.000001 * wide(found.radius)).all()


def test_a_reward_function_from_64_bit_mode_counts_as_rounded():
    with jax.enable_x64():
        mdp = cb.ConfMDP(lambda *_: np.float32(0.1), np.float32(0.5), np.float32([1, 0]))
    reward = enclosed_problem(mdp).reward
    assert (np.abs(wide(reward.centre) - 0.1) <= wide(reward.radius)).all()


def test_rewards_on_outcomes_count_as_rounded_if_the_problem_does():
    one = np.ones((1, 1, 1), "f")
    mdp = cb.ConfMDP(np.zeros(1), 0.5, np.ones(1))
    pair = cb.Pair(one[0], cb.Sparse(np.zeros((1, 1, 1), "i"), one, 0.1 * one))
    with jax.enable_x64():
        reward = enclosed_problem(mdp, lambda _: pair).reward
    assert np.abs(wide(reward.centre) - 0.1) <= wide(reward.radius)


@jax.jit
def checked(pair, values):
    """Returns the values with their margin, and whether that holds."""
    counted = jnp.ones((1, 2), bool)
    margin, holds = _check(pair, Affine.constant(values), values, counted, False, False)
    return (Affine.constant(values) + margin).upper[0], holds


@pytest.mark.parametrize(("field", "radius", "most"), [("reward", 0.5, 3), ("discount", 0.25, 4)])
def test_values_of_zero_lack_the_largest_reward_at_the_largest_discount(field, radius, most):
    pair = enclosed_problem(cb.ConfMDP([1.0, 0.0], 0.5, [1.0, 0.0]))
    pair = pair._replace(**{field: Affine.constant(getattr(pair, field).centre, radius)})
    upper, holds = checked(pair, jnp.zeros(2))
    assert holds and upper >= most


def test_the_clock_pays_for_any_values():
    """Left alone, the machine earns 1/(1 - 0.5·0.75) = 1.6, whatever values are proposed."""
    pair = enclosed_problem(cb.ConfMDP([1.0, 0.0], 0.5, [1.0, 0.0]))
    values = np.r_[uniform(2, low=-3, high=3), np.float32([[np.nan, 0], [0, -np.inf]])]
    uppers, holds = batched(lambda values: checked(pair, values), values)
    assert (uppers[:-2] >= 1.6).all() and holds[:-2].all() and not holds[-2:].any()


def test_the_ends_of_the_certificate():
    lower, upper = np.sort(np.r_[uniform(2, low=-1) ** 5, np.float32([[2e-38, 3e-38]])]).T
    certificate = cb.Certificate(*_around(jnp.asarray(lower), jnp.asarray(upper)))
    assert (wide(certificate.lower) <= lower).all() and (upper <= wide(certificate.upper)).all()


@pytest.mark.parametrize("face", [0, 1000])
@pytest.mark.parametrize("sign", [1, -1])
def test_what_is_trimmed_off_cannot_win(sign, face):
    """At 0 the length's own rounding shows, and at 1000 that of taking it from the face."""
    slopes, surplus = uniform(100, low=0.5).ravel(), np.random.default_rng(0).random(20_000) / 2
    part = cb.Interval(*jnp.sort(jnp.outer(jnp.array([face, face - 1.3 * sign]), slopes**0), 0))
    kept = _trimmed(part, sign * slopes, jnp.float32(surplus))
    assert (wide(kept.upper) - wide(kept.lower) >= wide(reach_of(part)) * surplus / slopes).all()
    assert (kept[sign > 0] == face).all() and (kept.upper - kept.lower < 1).all()
