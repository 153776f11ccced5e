"""Saving and loading problems."""

import io
import json
import os
import zipfile

import equinox as eqx
import jax
import numpy as np
import pytest

import confbound as cb
from tests import FIXTURES
from tests.io.support import ring, tables, write

# Written by version 1 of the format. Never write them again: they must open as they are.
DENSE = FIXTURES / "version_1_dense.npz"
SPARSE = DENSE.with_name("version_1_sparse.npz")

METRICS = {
    "discrete": lambda: cb.metrics.discrete(4),
    "line": lambda: cb.metrics.line(np.float32([3, 0, 1, 2])),
    "euclidean": lambda: cb.metrics.euclidean([[0, 0], [0, 1], [2, 0], [3, 4]], iterations=7),
    "grid": lambda: cb.metrics.grid((2, 2), [1, 0.5]),
    "graph": lambda: cb.metrics.graph(4, [(0, 1), (1, 2), (1, 3)], [1, 2, 3], iterations=3),
    "matrix": lambda: cb.metrics.matrix(2 - 2 * np.eye(4)),
}


def small_problem(*, metric=None, sparse=False, mixed=False, change="both", dtype=np.float64):
    rng = np.random.default_rng(0)

    def rows(*shape):
        return rng.dirichlet(np.ones(shape[-1]), shape[:-1]).astype(dtype)

    def config():
        return cb.Sparse(rng.integers(0, 4, (4, 2, 2)), rows(4, 2, 2)) if sparse else rows(4, 2, 4)

    mdp = cb.ConfMDP(rows(4, 2), dtype(0.9), rows(4), metric, cb.metrics.line([0.0, 2.0]))
    labels = ["=a", "é\0", "", "中"], ["go", "stop"]
    if not mixed:
        pair = cb.Pair(rows(4, 2), config())
        return cb.Problem(mdp, *cb.families.tabular(mdp, pair, change=change), *labels)
    family = cb.families.mixture(mdp, rows(4, 2), [config(), config()], rows(2), change=change)
    return cb.Problem(mdp, *family, *labels, ["x", "y"])


def assert_round_trip(folder, problem):
    cb.io.save(folder / "saved", problem)
    leaves, structure = jax.tree.flatten(cb.io.load(folder / "saved"))
    assert structure == jax.tree.structure(problem)
    for new, old in zip(leaves, jax.tree.leaves(problem), strict=True):
        assert new.dtype == old.dtype and np.array_equal(new, old)


@pytest.mark.parametrize("kind", METRICS)
def test_every_metric(tmp_path, kind):
    assert_round_trip(tmp_path, small_problem(metric=METRICS[kind]()))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("change", ["policy", "config", "both"])
def test_every_family(tmp_path, sparse, mixed, change):
    assert_round_trip(tmp_path, small_problem(sparse=sparse, mixed=mixed, change=change))


def test_float32_stays_float32(tmp_path):
    problem = small_problem(dtype=np.float32)
    assert problem.mdp.initial.dtype == np.float32
    assert_round_trip(tmp_path, problem)


def test_a_large_table(tmp_path):
    assert_round_trip(tmp_path, cb.io.read_csv(write(tmp_path, ring(800)), 0.9))


def test_version_1_dense():
    problem = cb.io.load(DENSE)
    assert problem.state_labels == ("new", "worn", "broken")
    assert problem.action_labels == ("run", "service", "replace")
    assert problem.config_labels == ("old", "sturdy")
    assert problem.mdp.discount == 0.9
    assert problem.mdp.state_metric.distance(0, 2) == 3
    assert problem.pair.policy.tolist() == [[1, 0, 0], [0.5, 0.5, 0], [0, 0, 1]]
    p, r = tables(problem)
    assert p[1, 0] == pytest.approx([0, 0.825, 0.175])
    assert r[1, 0] == pytest.approx(0.825 * 800 - 0.175 * 2500.25)


def test_version_1_sparse():
    problem = cb.io.load(SPARSE)
    assert problem.pair.config.next_state.shape == (800, 2, 2)
    assert problem.mdp.state_metric.distance(0, 799) == 19 + 39
    p, r = tables(problem)
    assert p[799, 0, [0, 799]].tolist() == [0.75, 0.25]
    assert r[10].tolist() == [10.75, -1]


@pytest.mark.parametrize(
    "where, value, cause",
    [
        (lambda p: p.family, lambda params: None, "family is a function"),
        (lambda p: p.mdp.reward, jax.tree_util.Partial(max), "reward is a function"),
        (lambda p: p.params, {}, "params must be a dict"),
        (lambda p: p.mdp.discount, np.array(1.5), "discount"),
    ],
)
def test_what_cannot_be_saved_leaves_the_old_file(tmp_path, where, value, cause):
    path = write(tmp_path, "precious", "old.npz")
    with pytest.raises(ValueError, match=f"Cannot save .*old.npz: .*{cause}"):
        cb.io.save(path, eqx.tree_at(where, small_problem(), value))
    assert path.read_text() == "precious"


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path = write(tmp_path, "precious", "old.npz")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space.*old.npz"):
        cb.io.save(path, small_problem())
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "precious"


def test_saving_keeps_links_and_permissions(tmp_path):
    target, link = write(tmp_path, "old"), tmp_path / "link.npz"
    target.chmod(0o600)
    link.symlink_to(target)
    cb.io.save(link, small_problem())
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert cb.io.load(target).action_labels == ("go", "stop")


def altered(folder, original, changes):
    with np.load(original) as file:
        arrays = dict(file)
    description = json.loads(arrays["description"].tobytes())
    description |= {name: value for name, value in changes.items() if name in description}
    arrays["description"] = np.frombuffer(json.dumps(description).encode(), np.uint8)
    for name in changes.keys() - description.keys():
        arrays[name] = changes[name](arrays[name]) if callable(changes[name]) else changes[name]
    np.savez(folder / "bad.npz", **{name: x for name, x in arrays.items() if x is not None})
    return folder / "bad.npz"


@pytest.mark.parametrize(
    "original, changes, cause",
    [
        (DENSE, {"confbound_version": 4}, "format version 4.*Upgrade"),
        (DENSE, {"confbound_version": None}, "not written by confbound"),
        (DENSE, {"description": np.uint8([123])}, "damaged"),
        (DENSE, {"initial": None}, "initial is missing"),
        (DENSE, {"availble": 1}, "availble is not part of the format"),
        (DENSE, {"initial": np.array([{}, {}, {}])}, "only plain numbers"),
        (DENSE, {"initial": np.ones(4) / 4}, "initial has shape"),
        (DENSE, {"discount": 1.0}, "discount must be in"),
        (DENSE, {"state_labels": ["a", "a", "b"]}, "distinct"),
        (DENSE, {"state_labels": 3}, "list of texts"),
        (DENSE, {"config_labels": ["one"]}, "1 names for 2"),
        (DENSE, {"state_metric": "sphere"}, "kind 'sphere'"),
        (DENSE, {"policy": "mixture"}, "kind 'mixture'"),
        (DENSE, {"state_metric.points": np.zeros(3)}, "coincide"),
        (DENSE, {"action_metric.n": 10**15}, "does not give 3 points"),
        (DENSE, {"policy.logits": lambda x: x * np.nan}, "not a probability"),
        (DENSE, {"policy.allowed": np.ones((3, 3))}, "must hold booleans"),
        (DENSE, {"config.vertices": lambda x: x * [[[[4]]], [[[0]]]]}, r"vertices\[0\]"),
        (DENSE, {"reward.values": lambda x: x + np.inf}, "finite"),
        (SPARSE, {"config.next_state": lambda x: x + 1}, "out of range"),
        (SPARSE, {"reward.next_state": lambda x: x[..., ::-1]}, "must be sorted"),
        (SPARSE, {"reward.elsewhere": lambda x: x + np.inf}, "finite"),
        (SPARSE, {"state_metric.shape": [2**40, 2**40]}, "does not give 800 points"),
    ],
)
def test_invalid_contents(tmp_path, original, changes, cause):
    with pytest.raises(ValueError, match=f"Cannot load .*bad.npz: .*{cause}"):
        cb.io.load(altered(tmp_path, original, changes))


def test_damaged_bytes_are_refused_or_harmless(tmp_path):
    good, expected, refused = DENSE.read_bytes(), cb.io.load(DENSE), 0
    cuts = [good[:length] for length in range(0, len(good), 97)]
    flips = [good[:i] + bytes([good[i] ^ 0x55]) + good[i + 1 :] for i in range(0, len(good), 23)]
    for data in cuts + flips:
        try:
            problem = cb.io.load(write(tmp_path, data, "bad.npz"))
        except ValueError as error:
            assert "bad.npz" in str(error)
            refused += 1
        else:
            assert eqx.tree_equal(problem, expected)
    assert refused > len(cuts)


@pytest.fixture
def nothing_unpacked(monkeypatch):
    read_array = np.lib.format.read_array

    def only_the_version(stream, **options):
        assert stream.name == "confbound_version.npy"
        return read_array(stream, **options)

    monkeypatch.setattr(np.lib.format, "read_array", only_the_version)


def test_an_oversized_file_is_refused_unread(nothing_unpacked):
    with pytest.raises(ValueError, match="limit is 1,000. .*max_bytes"):
        cb.io.load(SPARSE, max_bytes=1000)


def test_the_default_limit_is_read_from_the_zip_directory(tmp_path, nothing_unpacked):
    path = write(tmp_path, DENSE.read_bytes(), "bad.npz")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("huge.npy", b"")
        archive.getinfo("huge.npy").file_size = 2**31
    with pytest.raises(ValueError, match="limit is 2,147,483,648"):
        cb.io.load(path)


def test_a_header_that_claims_terabytes_is_refused_unread(tmp_path, nothing_unpacked):
    header, path = io.BytesIO(), write(tmp_path, DENSE.read_bytes(), "bad.npz")
    claim = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("huge.npy", header.getvalue())
    with pytest.raises(ValueError, match="huge.npy claims shape"):
        cb.io.load(path)


def test_too_many_arrays(tmp_path, nothing_unpacked):
    np.savez(tmp_path / "bad.npz", *range(65))
    with pytest.raises(ValueError, match="65 arrays"):
        cb.io.load(tmp_path / "bad.npz")
