"""Every pure entry point lowers for CUDA and for a TPU, and the check can fail."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir

from tests.devices import entry_points
from tests.devices.entry_points import CASES, IN_PYTHON
from tests.devices.lowering import check
from tests.public import public_names

QUICK = (
    "certify, dense, episodic",
    "certify, large sparse, discounted",
    "certify_batch of pairs, large sparse, episodic",
    "safe_update, dense, discounted",
    "robust.certify, small sparse, average",
    "wasserstein on many points",
    "certify returns",
    "offpolicy on episodes",
    "continuous certify",
)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in CASES]
)
def test_it_lowers(name):
    check(CASES[name])


def test_each_public_name_is_lowered_or_runs_in_python():
    used = re.findall(r"\bcb\.([\w.]+)", inspect.getsource(entry_points))
    names = {name for name, _ in public_names()}
    known = {*used, *IN_PYTHON}
    missing = [x for x in names if not {x, x.partition(".")[0] + "."} & known]
    assert not missing, "Give each a case in entry_points.py, or list it in IN_PYTHON there."
    assert set(QUICK) <= set(CASES)


def test_a_host_callback_fails():
    with pytest.raises((NotImplementedError, ValueError), match="[cC]allback"):
        check(lambda x: jax.pure_callback(np.sin, x, x))


def test_what_only_a_cpu_has_fails_unless_it_is_kept_to_the_cpu():
    primitive = Primitive("only_on_a_cpu")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, lambda _, x: [x], platform="cpu")

    def call(target):
        return lambda x: jax.ffi.ffi_call(target, x)(x)

    for function, message in [
        (primitive.bind, "not found for platform"),
        (call("lapack_sgetrf_ffi"), "only a CPU has"),
        (call("sparse_solve"), "custom calls"),
    ]:
        with pytest.raises((AssertionError, NotImplementedError, ValueError), match=message):
            check(function)
        check(lambda x, f=function: jax.lax.platform_dependent(x, cpu=f, default=jnp.sin))


def test_float64_fails():
    def widened(x):
        with jax.enable_x64():
            return jnp.sin(x.astype("float64")).astype("float32")

    with pytest.raises(AssertionError, match="has float64"):
        check(widened)


@pytest.mark.parametrize("product", [jnp.matmul, jnp.convolve])
def test_a_product_without_full_precision_fails(product):
    ones = np.ones(3, "f")
    check(lambda x: product(x * ones, ones, precision="highest"))
    for precision in None, "high", ("highest", "default"):
        with pytest.raises(AssertionError, match="full precision"):
            check(lambda x, precision=precision: product(x * ones, ones, precision=precision))


@pytest.mark.cpu_only
def test_the_accelerators_branch_is_seen_and_is_not_left_in_the_caches():
    @jax.jit
    def branching(x):
        return x if jax.default_backend() == "cpu" else (x[None] @ x[None])

    with jax.enable_x64(False):
        for _ in range(2):
            assert "dot_general" not in str(branching.trace(np.float32(0.5)).jaxpr)
            with pytest.raises(AssertionError, match="full precision"):
                check(branching)
