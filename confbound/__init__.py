"""Certificates of improvement for configurable MDPs: differentiable, compiled, and never wrong."""

import importlib
from typing import TYPE_CHECKING, Any

from confbound._namespace import show_only_public_names

if TYPE_CHECKING:
    from confbound import (
        bounds,
        continuous,
        families,
        io,
        lipschitz,
        logs,
        metrics,
        occupancy_shift,
        offpolicy,
        parametric,
        plot,
        problems,
        robust,
        trials,
    )
    from confbound.bounds import certify, certify_batch
    from confbound.families import with_horizon
    from confbound.metrics import sinkhorn_divergence, wasserstein
    from confbound.model import ConfMDP, Pair, Problem, Sparse
    from confbound.numerics import Certificate, Interval
    from confbound.optimize import improve, safe_update
    from confbound.search import Constraint, Improvement
    from confbound.statistics import certify_returns
    from confbound.study import Alternative, compare, falsify, tightness
    from confbound.values import Advantages, Evaluation, advantages, evaluate

__all__ = [
    "Advantages",
    "Alternative",
    "Certificate",
    "ConfMDP",
    "Constraint",
    "Evaluation",
    "Improvement",
    "Interval",
    "Pair",
    "Problem",
    "Sparse",
    "advantages",
    "bounds",
    "certify",
    "certify_batch",
    "certify_returns",
    "compare",
    "continuous",
    "evaluate",
    "falsify",
    "families",
    "improve",
    "io",
    "lipschitz",
    "logs",
    "metrics",
    "occupancy_shift",
    "offpolicy",
    "parametric",
    "plot",
    "problems",
    "robust",
    "safe_update",
    "sinkhorn_divergence",
    "tightness",
    "trials",
    "wasserstein",
    "with_horizon",
]

# Names are imported on first use, so that `confbound --help` does not wait for JAX.
_HOMES = {
    "Advantages": "values",
    "Alternative": "study",
    "Certificate": "numerics",
    "ConfMDP": "model",
    "Constraint": "search",
    "Evaluation": "values",
    "Improvement": "search",
    "Interval": "numerics",
    "Pair": "model",
    "Problem": "model",
    "Sparse": "model",
    "advantages": "values",
    "certify": "bounds",
    "certify_batch": "bounds",
    "certify_returns": "statistics",
    "compare": "study",
    "evaluate": "values",
    "falsify": "study",
    "improve": "optimize",
    "safe_update": "optimize",
    "sinkhorn_divergence": "metrics",
    "tightness": "study",
    "wasserstein": "metrics",
    "with_horizon": "families",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'confbound' has no attribute {name!r}")
    module = importlib.import_module(f"confbound.{_HOMES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


show_only_public_names(__name__)
