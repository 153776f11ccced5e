"""How wrong the model may be, and for each candidate the worst world and the largest error."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from decimal import ROUND_FLOOR, Context
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

import confbound as cb
from confbound.cli._report import Report, nearest
from confbound.cli._request import Request, finite_number
from confbound.cli._terminal import wait_for
from confbound.model import (
    Pair,
    Problem,
    RepeatedReward,
    Sparse,
    dense,
    rewards,
    successors,
    weights,
)
from confbound.values import Evaluation

_KINDS = {
    "relative": "relative",
    "total-variation": "total_variation",
    "tv": "total_variation",
    "wasserstein": "wasserstein",
    "w": "wasserstein",
}
_MEANINGS = {
    "relative": "each probability is within {} of its own size",
    "total_variation": "{} of the probability of each state and action may be anywhere",
    "wasserstein": "each state and action is within a Wasserstein distance of {}",
    "limits": "each probability is between the table's limits",
    "counts": "each probability is between limits set from the counts",
}
SAME_REWARD = "what the others of its state and action do"
_ROWS_SHOWN = 5
_PLOTTED_SIZES = 21


class ModelError(NamedTuple):
    """The worlds that a certificate must cover.

    Attributes:
        kind: The name of the radius, or "limits" or "counts".
        size: The radius. It is 1 for a table, whose error is measured in multiples of its own.
        unlisted: What a transition pays that the model rules out, in words, if that needs saying.
    """

    uncertainty: cb.robust.Uncertainty
    kind: str
    size: float = 1.0
    confidence: float | None = None
    unlisted: str | None = None

    @property
    def is_share(self) -> bool:
        return self.kind in ("relative", "total_variation")

    @property
    def is_tabled(self) -> bool:
        return self.kind in ("limits", "counts")

    def describe(self, report: Report) -> None:
        is_wide = not self.is_tabled and self.kind != "relative"
        reaches_any_state = is_wide or self.uncertainty.elsewhere is not None
        account = {
            "kind": self.kind.replace("_", "-"),
            "size": self.size,
            "shared": self.uncertainty.shared,
            "confidence": self.confidence,
            "reaches_any_state": reaches_any_state,
        }
        size = f"{100 * self.size:.10g}%" if self.is_share else f"{self.size:.10g}"
        meaning = _MEANINGS[self.kind].format(size)
        if self.uncertainty.shared:
            meaning += ", and a changed row keeps its error"
        report.fact("Model error", meaning, error=account)
        if reaches_any_state:
            report.fact("Successors", "the world may reach successors that the model rules out")
            if self.unlisted is not None:
                verb = "costs" if report.costs else "pays"
                report.fact("Assumed", f"an unlisted transition {verb} {self.unlisted}")
        else:
            omitted = "the table leaves out" if self.is_tabled else "the model rules out"
            report.fact("Successors", f"the world reaches no successor that {omitted}")


def stated_error(request: Request) -> ModelError | None:
    """Reads --error."""
    if (text := request.error) is None:
        request.refuse("--shared-error", "it needs --error")
        return None
    name, _, amount = text.strip().rpartition(":")
    kind = _KINDS.get(name.lower() or "relative")
    size = finite_number(amount.removesuffix("%"))
    if kind is None or size is None or size <= 0 or (kind == "wasserstein" and "%" in amount):
        raise ValueError(
            f"--error must be above 0, like 10%, total-variation:2% or wasserstein:0.01, "
            f"not {text!r}."
        )
    if amount.endswith("%"):
        size /= 100
    elif size >= 1 and kind != "wasserstein":
        raise ValueError(f"--error {text}: write {amount}% or {100 * size:g}%, whichever you mean.")
    if kind != "relative":
        request.refuse("--horizon", "it takes only a relative --error")
    radius: dict[str, Any] = {kind: size}
    return ModelError(cb.robust.Uncertainty(**radius, shared=request.shared_error), kind, size)


def check_rewards_are_known(problem: Problem, title: str) -> None:
    if isinstance(problem.mdp.reward, RepeatedReward):
        raise ValueError(
            f"{title} has a time limit, so it takes only a relative --error. An environment's "
            "limit can be lifted with --no-time-limit."
        )
    if (guessed := cb.io.guessed_rewards(problem)).any():
        state, action = np.argwhere(guessed)[0]
        raise ValueError(
            f"This --error may lead to any state, but {title} does not say what that pays from the "
            f"state {problem.state_labels[state]!r} under {problem.action_labels[action]!r}, whose "
            "reward depends on the next state. Use a relative error, or list those transitions "
            "with probability 0."
        )


class Worlds(NamedTuple):
    """The worlds within an error of a problem."""

    error: ModelError
    problem: Problem
    current: Evaluation

    def search(self, report: Report, name: str, pair: Pair, certificate: cb.Certificate) -> None:
        """Adds the worst world for a candidate, and the largest error that it survives."""
        report.record(worst_world=None, largest_error=None)
        if certificate.details["changes_limited_rows"]:
            return
        cost, uncertainty = float(certificate.details["cost"]), self.error.uncertainty
        multiple = cb.robust.largest_error(self.current, pair, uncertainty=uncertainty, cost=cost)
        size = None if multiple is None else multiple * self.error.size
        report.fact("Candidate", name, largest_error={"size": size, "any": multiple == math.inf})
        rows = []
        try:
            world = cb.robust.worst_world(self.current, pair, uncertainty=uncertainty)
        except ValueError as refusal:
            warnings.warn(f"No worst world for {name}. {refusal}", stacklevel=1)
        else:
            rows = self._costliest_rows(pair, world)
            gain = world.gain - cost
            model_gain = gain + world.loss.sum()
            report.record(worst_world={"gain": gain, "model_gain": model_gain, "rows": rows})
            report.fact(f"Net {report.gain} in the model", nearest(model_gain))
            report.fact("In the worst world found", nearest(gain))
        report.fact("Certified as better", self._survived(size))
        lost = f">{report.gain.capitalize()} lost"
        headings = ["State", "Action", "Next state", ">Model", ">Worst world", lost]
        report.table(headings, map(_row_in_words, rows))

    def _costliest_rows(self, pair: Pair, world: Any) -> list[dict[str, Any]]:
        """Each with the probability that rises most, before the change and after it."""
        configs = [self.current.pair.config, pair.config, world.current, world.candidate]
        # The world is sparse only if outcomes have rewards of their own. They are then kept apart.
        by_outcome = isinstance(world.current, Sparse)
        tables = np.array([(weights if by_outcome else dense)(jax.device_put(x)) for x in configs])
        next_state = np.broadcast_to(successors(world.current), tables[0].shape)
        paid = np.broadcast_to(rewards(self.current.mdp, world.current), tables[0].shape)
        ranked = np.argsort(-world.loss, axis=None, kind="stable")[:_ROWS_SHOWN]
        ranked = ranked[world.loss.ravel()[ranked] > 1e-9 * np.abs(world.loss).max()]
        rows = []
        for state, action in zip(*np.unravel_index(ranked, world.loss.shape), strict=True):
            before, after = np.split(tables[:, state, action], 2)
            slot = (after - before).max(0).argmax()
            row = {
                "state": self.problem.state_labels[state],
                "action": self.problem.action_labels[action],
                "next_state": self.problem.state_labels[next_state[state, action, slot]],
                "model": before[:, slot],
                "world": after[:, slot],
                "loss": world.loss[state, action],
            }
            if by_outcome:
                amount = paid[state, action, slot]
                row |= {"cost": 0 - amount} if self.problem.costs else {"reward": amount}
            rows.append(row)
        return rows

    def _survived(self, size: float | None) -> str:
        if size is None:
            return "not even with no error"
        if size == math.inf:
            return "at any error of this kind"
        # Rounded down, as a larger error has not been certified.
        shown = Context(3, ROUND_FLOOR).create_decimal(size).normalize()
        if self.error.is_tabled:
            return f"with limits up to {shown:f} times as far from the model"
        return f"up to an error of {shown:{'%' if self.error.is_share else 'f'}}"

    def draw(self, report: Report, alternatives: Sequence[cb.Alternative], ax: Any) -> None:
        """The axis runs past the given error, and past where nearby candidates are given up."""
        error, entries = self.error, report.values["candidates"]

        def ranked_at(multiple: float) -> dict[str, cb.Certificate]:
            uncertainty = cb.robust.scaled(error.uncertainty, multiple, self.current)
            bound = partial(cb.robust.certify, uncertainty=uncertainty)
            return cb.compare(self.current, alternatives, bound=bound)

        limits = [(entry["largest_error"] or {}).get("size") or 0 for entry in entries]
        furthest = max([1, *(size / error.size for size in limits if size < 10 * error.size)])
        multiples = np.linspace(0, 1.25 * furthest, _PLOTTED_SIZES)
        results = wait_for("Drawing", lambda: [*map(ranked_at, multiples.tolist())])
        curves = {name: [ranked[name] for ranked in results] for name in results[0]}
        cb.plot.robustness(multiples * error.size, curves, ax=ax)
        ax.axvline(error.size, color="0.3", linestyle=":")
        kind = error.kind.replace("_", " ")
        label = "multiple of the limits' width" if error.is_tabled else f"{kind} error"
        ax.set(xlabel=label, ylabel=f"certified net {report.gain}")
        if error.is_share:
            ax.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")


def _row_in_words(row: dict[str, Any]) -> list[str]:
    model, world = (
        " then ".join(dict.fromkeys(f"{probability:.4f}" for probability in row[key]))
        for key in ("model", "world")
    )
    paid = "".join(f" ({word} {row[word]:.6g})" for word in ("reward", "cost") if word in row)
    return [
        row["state"],
        row["action"],
        row["next_state"] + paid,
        model,
        world,
        nearest(row["loss"]),
    ]
