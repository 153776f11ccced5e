import jax
import jax.numpy as jnp
import numpy as np
import ot
import pytest
from scipy.sparse.csgraph import shortest_path

import confbound as cb
from tests import oracle

RANDOM = np.random.default_rng(0)
POINTS = RANDOM.random((12, 2))
EDGES = np.array([(i, (i + 1) % 12) for i in range(12)] + [(0, 6), (6, 0), (2, 2)])
LENGTHS = RANDOM.uniform(0.5, 2, len(EDGES))


def euclidean(points):
    return np.linalg.norm(points[:, None] - points, axis=-1)


def graph_distances():
    direct = np.full((12, 12), np.inf)
    np.minimum.at(direct, tuple(EDGES.T), LENGTHS)
    return shortest_path(direct, directed=False)


def grid_distances(shape, spacing):
    cells = np.stack(np.unravel_index(np.arange(np.prod(shape)), shape), -1) * spacing
    return np.abs(cells[:, None] - cells).sum(-1).astype(float)


METRICS = {
    "discrete": lambda: (cb.metrics.discrete(12), 1 - np.eye(12)),
    "line": lambda: (cb.metrics.line(POINTS[:, 0]), euclidean(POINTS[:, :1])),
    "grid": lambda: (
        cb.metrics.grid((2, 1, 3, 2), [1, 5, 2, 0.5]),
        grid_distances((2, 1, 3, 2), [1, 5, 2, 0.5]),
    ),
    "euclidean": lambda: (cb.metrics.euclidean(POINTS), euclidean(POINTS)),
    "graph": lambda: (cb.metrics.graph(12, EDGES, LENGTHS), graph_distances()),
    "matrix": lambda: (cb.metrics.matrix(euclidean(POINTS) ** 0.5), euclidean(POINTS) ** 0.5),
}


def pairs(n, count=24):
    """Distributions from far apart to very close, half of them with zero weights."""
    random = np.random.default_rng(n)
    p, target = random.dirichlet(np.ones(n), (2, count))
    p[::2, : n // 3] = target[::2, n // 4 : n // 2] = 0
    p, target = oracle.normalised(p), oracle.normalised(target)
    sizes = np.logspace(0, -4, count)[:, None]
    return p, (1 - sizes) * p + sizes * target


def exact(p, q, distances):
    """POT on the cancelled problem, which keeps its relative accuracy for close pairs."""
    signed = oracle.normalised(p) - oracle.normalised(q)
    return np.array(
        [oracle.wasserstein(d.clip(0), (-d).clip(0), distances) * d.clip(0).sum() for d in signed]
    )


@pytest.mark.parametrize("name", METRICS)
def test_brackets_enclose_pots_answer_tightly(name):
    metric, distances = METRICS[name]()
    p, q = pairs(12)
    (lower, upper), truth = cb.wasserstein(p, q, metric), exact(p, q, distances)
    assert (lower <= truth * (1 + 1e-11)).all() and (truth <= upper * (1 + 1e-11)).all()
    assert (upper <= lower * (1 + (1e-11 if name in ("discrete", "line") else 0.01))).all()


@pytest.mark.parametrize("name", METRICS)
def test_seminorm_over_neighbours_is_the_one_over_all_pairs(name):
    metric, distances = METRICS[name]()
    for values in np.random.default_rng(1).normal(size=(20, 12)):
        truth = oracle.steepest(lambda i, j, f=values: abs(f[i] - f[j]), distances)
        assert truth <= cb.lipschitz.seminorm(values, metric) <= truth * (1 + 1e-12)


@pytest.mark.parametrize("name", ["grid", "graph"])
def test_row_constants_over_neighbours_match_pot_over_all_pairs(name):
    metric, distances = METRICS[name]()
    config = np.random.default_rng(2).dirichlet(np.ones(12), (12, 1))
    mdp = cb.ConfMDP(np.zeros(12), 0.5, np.full(12, 1 / 12), metric)
    truth = oracle.row_constant(config[:, 0], distances, distances)
    assert truth <= cb.lipschitz.config(mdp, cb.Pair(np.ones((12, 1)), config)) <= 1.01 * truth


@pytest.mark.parametrize("spread", [1, 1e-3])
def test_many_points_in_float32_even_where_the_shared_kernel_fails(spread):
    random = np.random.default_rng(3)
    points = spread * random.random((80, 2)) + (spread < 1) * random.integers(0, 2, (80, 2))
    p, q = np.float32(pairs(80))
    (lower, upper), truth = (
        cb.wasserstein(p, q, cb.metrics.euclidean(points)),
        exact(p, q, euclidean(points)),
    )
    assert upper.dtype == np.float32
    assert (lower <= truth).all() and (truth <= upper).all() and (upper <= 1.1 * truth).all()
    assert np.median(upper / truth) < 1.05


def test_one_sinkhorn_iteration_is_loose_and_still_true():
    p, q = pairs(12)
    lower, upper = cb.wasserstein(p, q, cb.metrics.euclidean(POINTS, iterations=1))
    truth = exact(p, q, euclidean(POINTS))
    assert (lower <= truth).all() and (truth <= upper).all() and (upper > 1.05 * truth).any()


def test_a_grid_too_large_for_sinkhorn_is_exact_for_a_shift():
    blob = np.zeros((80, 80))
    blob[10:14, 20:23] = 1 / 12
    lower, upper = cb.wasserstein(
        blob.ravel(), np.roll(blob, 7, 0).ravel(), cb.metrics.grid((80, 80), 0.5)
    )
    assert 3.5 - 1e-8 < lower <= 3.5 <= upper < 3.5 + 1e-8


@pytest.mark.parametrize("name", ["line", "euclidean"])
def test_gradient_is_right_for_close_and_zero_weight_distributions(name):
    metric, distances = METRICS[name]()
    p, q = pairs(12)
    gradient = jax.jit(jax.vmap(jax.grad(lambda q, p: cb.wasserstein(p, q, metric).upper)))
    slopes, truth = np.asarray(gradient(q, p)), exact(p, q, distances)
    # W is homogeneous in q - p, and convex: a subgradient attains it and is 1-Lipschitz.
    np.testing.assert_allclose((slopes * (q - p)).sum(1), truth, rtol=0.01)
    assert (np.abs(slopes[:, :, None] - slopes[:, None]) <= distances + 1e-9).all()
    assert (gradient(p, p) == 0).all()


def test_derivative_in_the_points_matches_finite_differences():
    p, q = (x[1:2] for x in pairs(12))
    direction = np.random.default_rng(4).normal(size=POINTS.shape)
    expected = oracle.central_difference(lambda x: exact(p, q, euclidean(x))[0], POINTS, direction)
    gradient = jax.jit(jax.grad(lambda x: cb.wasserstein(p, q, cb.metrics.euclidean(x)).upper[0]))(
        POINTS
    )
    assert np.vdot(gradient, direction) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("cost", [np.array([[0, 1], [1, 0]]), np.float32([[0, 1], [1, 0]])])
def test_plain_answers_where_ott_alone_fails(cost):
    metric = cb.metrics.matrix(cost)
    lower, upper = cb.wasserstein(
        [[0.5, 0.5], [1.0, -1e-17]], [[0.5004, 0.4996], [0.0, 1.0]], metric
    )
    np.testing.assert_allclose([lower, upper], [[0.0004, 1], [0.0004, 1]], rtol=2e-5)


def test_a_single_point_has_no_distance_and_no_slope():
    for metric in (
        cb.metrics.euclidean([[1.0, 2.0]]),
        cb.metrics.graph(1, []),
        cb.metrics.line([3]),
    ):
        assert cb.wasserstein([1.0], [1.0], metric) == (0, 0)
        assert cb.lipschitz.seminorm([5.0], metric) == 0


def test_traced_graph_lengths_give_the_same_distances():
    p, q = pairs(12)
    upper = jax.jit(
        lambda lengths: cb.wasserstein(p, q, cb.metrics.graph(12, EDGES, lengths)).upper
    )
    np.testing.assert_allclose(upper(LENGTHS), exact(p, q, graph_distances()), rtol=0.01)


def test_sinkhorn_divergence_and_its_gradient_match_pot():
    metric, distances = METRICS["euclidean"]()

    def entropic(a, b):
        plan = ot.sinkhorn(a, b, distances, 0.2, numItermax=10**4, stopThr=1e-13)
        return (plan * (distances + 0.2 * np.log(plan / np.outer(a, b)))).sum()

    def divergence(p):
        return entropic(p, q) - entropic(p, p) / 2 - entropic(q, q) / 2

    p, q = (x[1] for x in pairs(12))
    ours = jax.jit(jax.value_and_grad(lambda p: cb.sinkhorn_divergence(p, q, metric, epsilon=0.2)))
    value, gradient = ours(p)
    direction = oracle.tangent_to(p)
    assert value == pytest.approx(divergence(p), rel=1e-6)
    assert gradient @ direction == pytest.approx(
        oracle.central_difference(divergence, p, direction), rel=1e-4
    )
    assert jnp.isfinite(ours(np.eye(12)[0])[1]).all()


def test_sinkhorn_divergence_at_a_small_epsilon_is_right_or_says_so():
    p, q, line = [0.6, 0.4], [0.4, 0.6], cb.metrics.line([0, 1])
    # As ε falls, each plan becomes the optimal one, and only its entropy is left.
    entropy = -np.dot(p, np.log(p))
    information = 0.8 * np.log(0.4 / 0.24) + 0.2 * np.log(0.2 / 0.36)
    expected = 0.2 + 1e-4 * (information - entropy)
    assert cb.sinkhorn_divergence(p, q, line, epsilon=1e-4) == pytest.approx(expected, rel=1e-8)
    with pytest.warns(UserWarning, match="did not converge"):
        cb.sinkhorn_divergence([0.5, 0.5], [0.5004, 0.4996], line, epsilon=1e-4)
    with pytest.warns(UserWarning, match="did not converge"):
        assert cb.sinkhorn_divergence(*np.float32([p, q]), line, epsilon=1e-12) == np.inf
