"""Transition tables with counts, or with lower and upper limits, in place of probabilities."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from confbound.io._files import FilePath
from confbound.io.assembly import TRANSITION, Source, build
from confbound.io.sheets import Names
from confbound.io.tables._uncertain_source import uncertain_source
from confbound.io.tables._unlisted import Unlisted, check_unlisted, paying_for_unlisted
from confbound.model import Config, ConfMDP, Problem, Sparse, successors, weights, with_weights
from confbound.robust import Uncertainty, from_counts


def read_uncertain(
    path: FilePath,
    discount: float,
    *,
    unlisted: Unlisted | None = None,
    confidence: float | None = None,
    policy: Any = None,
    initial: Any = None,
    coordinates: Any = None,
    columns: Names = None,
) -> tuple[Problem, Uncertainty]:
    """A problem and its uncertainty, from a table with a column `count`, or `lower` and `upper`.

    The problem's configuration is only a guess: the frequencies, or a point between the limits. So
    certify with `robust.certify` and the uncertainty. The table's rewards are taken as known, and
    its states as all that there are.

    Args:
        path: A table as for `read_csv`, with these columns in place of probability.
        discount, policy, initial, coordinates, columns: As for `read_csv`.
        unlisted: Counts need this unless the table lists every transition. Those that it leaves
            out are "impossible", or else may happen. They then pay this number, or with
            "same-reward" what the other transitions of their state and action all pay. In a table
            of costs, the number is a cost.
        confidence: For counts, the chance that all of the limits hold. 0.95 by default.
    """
    source, own, terminal, costs = uncertain_source(
        path, discount, columns, has_start=initial is not None
    )
    is_counted = "count" in source.entries
    if not is_counted and (unlisted is not None or confidence is not None):
        raise ValueError(f"{source.origin} has limits, but unlisted and confidence are for counts.")
    if is_counted:
        check_unlisted(source, unlisted, terminal)
    problem = build(
        [source],
        discount,
        policy=policy,
        initial=initial,
        coordinates=coordinates,
        own=own,
        episodic=bool(terminal.any()),
        costs=costs,
    )
    table = _Table(source, problem.mdp, problem.pair.config)
    if is_counted:
        config, limits = table.fitted(unlisted, 0.95 if confidence is None else confidence)
        if costs and not isinstance(unlisted, str | None):
            unlisted = 0 - float(unlisted)
        mdp = paying_for_unlisted(problem.mdp, unlisted, table.listed)
    else:
        config, mdp = table.layout, problem.mdp
        limits = Uncertainty(lower=table.column("lower"), upper=table.column("upper"))
    parts = mdp, config
    problem = eqx.tree_at(
        lambda problem: (problem.mdp, problem.family.config.value), problem, parts
    )
    return problem, limits


def read_counts(path: FilePath, problem: Problem, columns: Names = None) -> np.ndarray:
    """How often each state and action `[S, A]` occurs in the problem's own table of counts."""
    loaded = uncertain_source(path, problem.mdp.discount, columns, has_start=True)
    entries = loaded.source.entries.query("not added")
    counts = np.zeros((len(problem.state_labels), len(problem.action_labels)))
    np.add.at(counts, (entries["state"], entries["action"]), entries["count"])
    return counts


@dataclasses.dataclass
class _Table:
    """A source's columns, laid out like the weights of the configuration that was built from it."""

    source: Source
    mdp: ConfMDP
    layout: Config

    def column(self, name: str) -> np.ndarray:
        """As in the configuration, an unavailable action repeats the first available one."""
        entries = self.source.entries
        state, action, slot = entries[TRANSITION].to_numpy().T
        if isinstance(self.layout, Sparse):
            slot = (np.asarray(self.layout.next_state)[state, action] == slot[:, None]).argmax(-1)
        table = np.zeros(weights(self.layout).shape)
        np.add.at(table, (state, action, slot), entries[name].to_numpy(float))
        available = np.asarray(self.mdp.available)
        first = table[np.arange(len(table)), available.argmax(-1)]
        return np.where(available[..., None], table, first[:, None])

    @property
    def listed(self) -> np.ndarray:
        """Of a table of counts, which is built with a positive probability for each of its rows."""
        return self.column("probability") > 0

    def fitted(self, unlisted: Unlisted | None, confidence: float) -> tuple[Config, Uncertainty]:
        next_state = np.broadcast_to(successors(self.layout), weights(self.layout).shape)
        # Sparse counts share one limit among all unseen successors, which is the tighter way.
        counts: Any = Sparse(next_state, self.column("count"))  # pyright: ignore[reportArgumentType]
        possible = self.listed if unlisted in (None, "impossible") else None
        config, limits = from_counts(self.mdp, counts, possible=possible, confidence=confidence)
        # The rows that the loader added after an episode's end are not in doubt.
        added = self.column("added").sum(-1) > 0
        exact = weights(self.layout)
        probability, lower, upper = (
            jnp.where(added[..., None], exact, rows)  # pyright: ignore[reportArgumentType]
            for rows in (weights(config), limits.lower, limits.upper)
        )
        elsewhere = None if limits.elsewhere is None else limits.elsewhere * ~added
        limits = dataclasses.replace(limits, lower=lower, upper=upper, elsewhere=elsewhere)
        return with_weights(self.layout, probability), limits
