"""Certificates of improvement for configurable MDPs: differentiable, compiled, and never wrong."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from confbound import (
        bounds,
        continuous,
        families,
        io,
        lipschitz,
        metrics,
        occupancy_shift,
        plot,
        problems,
    )
    from confbound._certificate import Certificate, Interval
    from confbound.bounds._batch import certify_batch
    from confbound.bounds._residual import certify
    from confbound.metrics._distances import sinkhorn_divergence, wasserstein
    from confbound.model import ConfMDP, Pair, Sparse
    from confbound.optimize.improvement import Improvement
    from confbound.optimize.loop import improve
    from confbound.optimize.update import safe_update
    from confbound.problems._problem import Problem
    from confbound.study.comparison import Alternative, compare
    from confbound.study.falsification import falsify
    from confbound.study.tightness import tightness
    from confbound.values import Advantages, Evaluation, advantages, evaluate

__all__ = [
    "Advantages",
    "Alternative",
    "Certificate",
    "ConfMDP",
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
    "compare",
    "continuous",
    "evaluate",
    "falsify",
    "families",
    "improve",
    "io",
    "lipschitz",
    "metrics",
    "occupancy_shift",
    "plot",
    "problems",
    "safe_update",
    "sinkhorn_divergence",
    "tightness",
    "wasserstein",
]

# Names are imported on first use, so that `confbound --help` does not wait for JAX.
_HOMES = {
    "Advantages": "values",
    "Alternative": "study.comparison",
    "Certificate": "_certificate",
    "ConfMDP": "model",
    "Evaluation": "values",
    "Improvement": "optimize.improvement",
    "Interval": "_certificate",
    "Pair": "model",
    "Problem": "problems._problem",
    "Sparse": "model",
    "advantages": "values",
    "certify": "bounds._residual",
    "certify_batch": "bounds._batch",
    "compare": "study.comparison",
    "evaluate": "values",
    "falsify": "study.falsification",
    "improve": "optimize.loop",
    "safe_update": "optimize.update",
    "sinkhorn_divergence": "metrics._distances",
    "tightness": "study.tightness",
    "wasserstein": "metrics._distances",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'confbound' has no attribute {name!r}")
    module = importlib.import_module(f"confbound.{_HOMES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
