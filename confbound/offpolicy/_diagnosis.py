"""Explains why a certificate from importance weights is as wide as it is."""

import dataclasses
import math
from typing import Any

from jaxtyping import PyTree

from confbound.numerics import Certificate, violated_names
from confbound.offpolicy._certify import PROBABILITIES, certify
from confbound.offpolicy._dataset import Dataset
from confbound.offpolicy._design import apparent_design
from confbound.offpolicy._ratios import Policy

# With fewer effective episodes than this, or beyond so many times the log, a forecast is noise.
_FEWEST_EFFECTIVE = 10
_FARTHEST_MULTIPLE = 10**4


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """A certificate, and what stands in its way. Only the certificate has a guarantee.

    Attributes:
        episodes: How many judged the candidate. If there are units, it is their number.
        effective_episodes: How many unweighted episodes they are worth.
        unsupported: The candidate's chance, in a row, of an action that the logging policy never
            takes there, or that of `current` if it is greater. Without the probability of every
            action, it is only as much as the importance weights show beyond their noise.
        cut_short: The share of the episodes that did not terminate.
        estimated_gain: The gain that the episodes point to.
        at_worst, at_best: Where the ends would lie with endless episodes like these.
        episodes_needed: About how many would settle the sign. None if no number would, or if these
            episodes cannot tell.
        design: The design that the propensities look like, if none was declared. Otherwise None.
    """

    certificate: Certificate
    episodes: int
    effective_episodes: float
    unsupported: float
    cut_short: float
    estimated_gain: float
    at_worst: float
    at_best: float
    episodes_needed: int | None
    design: tuple[float, ...] | None

    @staticmethod
    def of(certificate: Certificate, data: Dataset) -> "Diagnosis":
        """Reads the figures from a certificate, and drops a forecast that is only noise."""
        names = [field.name for field in dataclasses.fields(Diagnosis)[1:-1]]
        figures = {name: certificate.details[name].item() for name in names}
        needed = figures["episodes_needed"]
        can_tell = figures["effective_episodes"] >= _FEWEST_EFFECTIVE
        is_near = needed <= _FARTHEST_MULTIPLE * figures["episodes"]
        figures["episodes_needed"] = math.ceil(needed) if can_tell and is_near else None
        may_be_experiment = data.design is None and data.episodes.order is None and not data.fitted
        design = apparent_design(data.action, data.probability) if may_be_experiment else None
        return Diagnosis(certificate, **figures, design=design)

    def __str__(self) -> str:
        if PROBABILITIES in (violated := violated_names(self.certificate)):
            return (
                "The certificate does not apply: the weights average more than 1. So the logged "
                "probabilities are too small, or the policy's are not those of the logged actions, "
                "or the policy was fitted to these episodes."
            )
        margins = () if (met := self.certificate.compliance) is None else met.margins.tolist()
        unmet = [
            f"The return under constraints[{i}] may be {-margin:.3g} below its level."
            for i, margin in enumerate(margins)
            if -math.inf < margin < 0
        ]
        if violated:
            cause = f"The certificate does not apply. It could not show: {', '.join(violated)}."
            return " ".join([cause, *unmet])
        sentences = [
            *unmet,
            f"Once weighted, the {self.episodes:,} episodes are worth about "
            f"{self.effective_episodes:,.0f}.",
        ]
        has_gaps = max(self.unsupported, self.cut_short) >= 5e-4
        if has_gaps:
            sentences.append(
                f"About {self.unsupported:.1%} of the policy's choices are actions that the "
                f"logging policy never takes there, and {self.cut_short:.1%} of the episodes were "
                "cut short. Both count at the worst of the range."
            )
        if self.certificate.lower <= 0 <= self.certificate.upper:
            sentences.append(self._forecast(has_gaps))
        if self.design is not None:
            sentences.append(
                "Each action has the same propensity in every row. If the log is a randomised "
                "experiment, declare its `design` (--design), which may narrow the interval a lot."
            )
        return " ".join(sentences)

    def _forecast(self, has_gaps: bool) -> str:
        """Says what would settle the sign. Gaps are unsupported actions or episodes cut short."""
        if (needed := self.episodes_needed) is not None:
            sign = "gain" if self.at_worst > 0 else "loss"
            return f"About {needed:,} episodes like these would settle the sign, as a {sign}."
        if self.effective_episodes < _FEWEST_EFFECTIVE:
            return "That is too few for a forecast. Try a policy that is nearer to the logged one."
        if has_gaps:
            return "No number of episodes like these would settle the sign."
        return "They show no difference in return from which to forecast."


def diagnose(data: Dataset, policy: Policy, params: PyTree, **options: Any) -> Diagnosis:
    """`certify`, with the reasons for the width of its interval. It takes the same arguments.

    Returns:
        An object that prints as advice. It has the `certificate`, the number of `episodes`, the
        `effective_episodes` that their weights leave, the candidate's `unsupported` mass on actions
        that the logging policy never takes, the share of episodes that were `cut_short`, an
        `estimated_gain`, the mean gains `at_worst` and `at_best`, the `episodes_needed` to
        settle the sign, or None, and any undeclared `design` that the log looks like.

    Examples:
        >>> import jax.numpy as jnp
        >>> import confbound as cb
        >>> lever = jnp.arange(20) % 2
        >>> data = cb.offpolicy.Dataset(jnp.zeros(20), lever, 1.0 * lever, jnp.full(20, 0.5))
        >>> logits = jnp.log(jnp.array([0.4, 0.6]))
        >>> why = cb.offpolicy.diagnose(data, lambda x, seen: x, logits, return_range=(0, 1))
        >>> bool(why.certificate.improves), why.episodes_needed
        (False, 48)
    """
    return Diagnosis.of(certify(data, policy, params, **options), data)
