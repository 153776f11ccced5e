"""The pictures hold the right numbers in the right places, and can be drawn."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

import confbound as cb
from confbound.study import Tightness

POLICY = np.array([[1, 0], [0, 1], [0.5, 0.5], [0.25, 0.75], [1, 0], [0, 1]])
NOT_MATH = ["$^$", "_b", "c", "d", "e", "f"]


@pytest.fixture
def ax():
    axes = Figure().subplots()
    yield axes
    axes.figure.draw_without_rendering()


def evaluation(metric):
    """Plots only read the metric, so one compilation serves for all of them."""
    mdp = cb.ConfMDP(np.arange(6.0), 0.5, np.arange(6) / 15)
    current = cb.evaluate(mdp, cb.Pair(POLICY, np.full((6, 2, 6), 1 / 6)))
    return replace(current, mdp=cb.ConfMDP(mdp.reward, 0.5, mdp.initial, metric))


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def study(sizes, truth, **certificates):
    return Tightness(np.array(sizes), np.array(truth), certificates)


def test_returns_lie_over_their_floor(ax):
    history = np.array([1.0, 3.0, 4.0]), np.array([1.5, 0.5])
    result = cb.Improvement(None, None, *history, "converged", "statistical")
    assert cb.plot.returns(result, ax=ax) is ax
    assert [list(line.get_ydata()) for line in ax.lines] == [[1, 3, 4], [1, 2.5, 3]]
    assert legend(ax) == ["estimated return", "certified floor (statistical)"]


def test_an_estimate_is_not_drawn_as_certified(ax):
    claim = cb.Certificate(2.0, 0.5)
    history = np.array([1.0, 3.0]), np.array([1.5])
    result = cb.Improvement(None, None, *history, "converged", "estimated", certificates=(claim,))
    cb.plot.returns(result, ax=ax)
    assert list(ax.lines[1].get_ydata()) == [1, 2.5]
    assert legend(ax) == ["estimated return", "claimed floor (estimated)"]
    assert legend(cb.plot.robustness([0.1], [claim], ax=ax)) == ["claimed gain (estimated)"]


def test_costs_fall_under_their_ceiling(ax):
    history = np.array([-9.0, -7.0, -6.0]), np.array([1.5, 0.5])
    cb.plot.returns(cb.Improvement(None, None, *history, "converged", "proved"), ax=ax, costs=True)
    assert [list(line.get_ydata()) for line in ax.lines] == [[9, 7, 6], [9, 7.5, 7]]
    assert (ax.get_ylabel(), legend(ax)) == ("cost", ["estimated cost", "certified ceiling"])


def test_the_cost_to_go_is_minus_the_value(ax):
    current = evaluation(None)
    cb.plot.values(current, ax=ax, costs=True)
    assert [-bar.get_height() for bar in ax.patches] == current.v.tolist()
    assert ax.get_ylabel() == "cost to go"


def test_a_run_without_updates_gets_a_new_figure():
    result = cb.Improvement(None, None, np.ones(1), np.ones(0), "converged", "proved")
    figure = cb.plot.returns(result).figure
    assert pyplot.fignum_exists(figure.number)
    figure.draw_without_rendering()
    pyplot.close(figure)


def test_tightness_sorts_sizes_and_flags_what_is_no_guarantee(ax):
    ones = np.ones(3)
    certificates = {
        "_$^$": cb.Certificate(3 * ones, np.array([2, 0, 1]), basis="proved"),
        "paper": cb.Certificate(ones, ones, applies=np.array([0, 1, 1]), basis="as printed"),
        "never": cb.Certificate(ones, ones, applies=False, basis="proved"),
    }
    cb.plot.tightness(study([1, 0, 0.1], [4, 0, 3], **certificates), ax=ax)
    assert legend(ax) == ["true gain", "_$^$", "paper (no guarantee)", "never (does not apply)"]
    heights = [line.get_ydata() for line in ax.lines[1:]]
    np.testing.assert_array_equal(heights, [[3, 4], [2, 1], [0, np.nan], [np.nan, np.nan]])


def test_gaps_tell_tight_bounds_apart_and_cross_a_false_one(ax):
    certificates = {
        "tight": cb.Certificate(np.array([3, 4]), np.array([2.0**-30, 2.0**-20]), basis="proved"),
        "false": cb.Certificate(np.array([2, 6]), np.zeros(2), basis="as printed"),
    }
    cb.plot.gaps(study([0.1, 1], [3, 4], **certificates), ax=ax)
    heights = [line.get_ydata() for line in ax.lines]
    np.testing.assert_array_equal(heights, [[3, 4], [2.0**-30, 2.0**-20], [1, np.nan]])
    assert [crosses.get_offsets().tolist() for crosses in ax.collections] == [[], [[1, 2]]]
    assert ax.get_yscale() == "log"


@pytest.mark.parametrize("draw", [cb.plot.tightness, cb.plot.gaps])
def test_a_step_that_gains_nothing(draw, ax):
    draw(study([0.1, 1], [0, 0]), ax=ax)
    assert len(legend(ax)) == 1


def test_a_line_is_drawn_in_the_order_of_its_points(ax):
    current = evaluation(cb.metrics.line([9, 4, 3, 2, 1, 0]))
    cb.plot.values(current, ax=ax)
    np.testing.assert_array_equal(ax.lines[0].get_xydata().T, [[0, 1, 2, 3, 4, 9], current.v[::-1]])
    cb.plot.policy(current, ax=ax, action_labels=NOT_MATH[:2])
    (mesh,) = ax.collections
    np.testing.assert_array_equal(mesh.get_array(), POLICY[::-1].T)
    assert list(mesh.get_coordinates()[0, :, 0]) == [-0.5, 0.5, 1.5, 2.5, 3.5, 6.5, 11.5]


def test_a_grid_is_drawn_in_row_major_order(ax):
    current = evaluation(cb.metrics.grid((2, 3)))
    cb.plot.occupancy(current, ax=ax)
    cb.plot.policy(current, ax=ax, action_labels=NOT_MATH[:2])
    occupancy, policy = (image.get_array() for image in ax.images)
    np.testing.assert_array_equal(occupancy, current.occupancy.reshape(2, 3))
    assert policy[..., 3].tolist() == [[1, 1, 0], [0.5, 1, 1]]
    first, second = (patch.get_facecolor() for patch in ax.get_legend().get_patches())
    np.testing.assert_allclose(policy[0, :2], [first, second])
    assert legend(ax) == NOT_MATH[:2]


@pytest.mark.parametrize("metric", [None, cb.metrics.grid((1, 2, 3))])
def test_other_metrics_fall_back_to_the_state_index(ax, metric):
    current = evaluation(metric)
    cb.plot.values(current, ax=ax, state_labels=NOT_MATH)
    assert [bar.get_height() for bar in ax.patches] == current.v.tolist()
    assert [label.get_text() for label in ax.get_xticklabels()] == NOT_MATH


def test_bad_input_is_refused(ax):
    current = evaluation(None)
    with pytest.raises(ValueError, match="action_labels must have 2 labels"):
        cb.plot.policy(current, ax=ax, action_labels=NOT_MATH)
    with pytest.raises(ValueError, match="one pair"):
        cb.plot.values(jax.tree.map(lambda x: np.asarray(x)[None], current), ax=ax)
    with pytest.raises(ValueError, match="batch"):
        cb.plot.tightness(study([[1]], [[1]]), ax=ax)


def test_robustness_leaves_a_gap_where_there_is_no_certificate(ax):
    batch = cb.Certificate([2.0, 2.0, 2.0], [1.5, 0.0, np.inf], basis="statistical")
    cb.plot.robustness([0.1, 0.0, 0.2], batch, ax=ax)
    lower, upper = (line.get_ydata() for line in ax.lines[1:])
    np.testing.assert_array_equal([lower, upper], [[2, 0.5, np.nan], [2, 3.5, np.nan]])
    assert ax.get_legend().get_texts()[0].get_text() == "certified gain (statistical)"
    with pytest.raises(ValueError, match="has 3 entries"):
        cb.plot.robustness([0.1], batch)
