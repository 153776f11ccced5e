"""Proposes updates for a built-in family by planning, with no gradient ascent.

Under one configuration, the best policy comes from policy iteration, or from a linear programme if
there are constraints. If the configuration may change too, a line search moves it uphill and plans
anew at each point. The judge certifies the result like any other proposal.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from confbound.families import Family, Mixture, Tabular, softmax, to_logits
from confbound.model import successors
from confbound.numerics import compiled
from confbound.optimize._judge import Iterate, ModelJudge
from confbound.optimize._limits import Policy, PolicyLimits
from confbound.optimize._line_search import PlannedConfig, Shares, best_on_lines, uphill_targets
from confbound.optimize._programme import Levels, Plan, best_plan, blend
from confbound.optimize._selection import within_limits
from confbound.optimize._tables import EvaluatedPolicy, PolicyValues, Tables, TablesOf
from confbound.search import Ascent, search_sizes

_RELATIVE_SLACK = 1e-7
_ATTEMPTS = 3
_HALVINGS = 0.5 ** np.arange(1, 16)
# A probability of 0 has no logit to differentiate by, so gradients are taken this far inside.
_INSIDE = 1e-4
# Rows that are not visited yet count for this little, so that they are ready when they are.
_FAINT_VISITS = 1e-12


class Planner:
    """Proposes the best pair that it can find, and then a shorter step for a weak bound."""

    def __init__(
        self, judge: ModelJudge, limits: PolicyLimits, ascent: Ascent, tables: TablesOf
    ) -> None:
        assert isinstance(judge.family, Family)
        self._judge = judge
        self._family = judge.family
        self._limits = limits
        self._ascent = ascent
        self._tables = tables
        at_least = np.array(judge.requirements.levels, float)
        self._levels = Levels(at_least, _RELATIVE_SLACK * np.abs(at_least))
        self._best: PlannedConfig | None = None
        self._target: PyTree = None

    @property
    def is_worthwhile(self) -> bool:
        """Returns whether planning is likely to beat gradient ascent.

        A plan is the best for the model alone, so a robust bound uses one only for constraints.
        """
        requirements = self._judge.requirements
        is_solvable = self._ascent.project is None and not self._limits.moves_config
        is_priced = requirements.cost_function is not None
        has_constraints = bool(requirements.starts)
        return has_constraints or (self._judge.trusts_model and (is_priced or is_solvable))

    def __call__(self, current: Iterate, negligible: float) -> Iterator[PyTree]:
        """Yields proposals, or None to say that no proposer can do better than `current`."""
        # Under a fixed configuration the best plan never changes, so it is made once.
        if self._best is None or self._limits.moves_config:
            self._best, self._target = self._clear_of_rounding(current), None
        if self._best is None:
            return
        run = self._best.plan.run
        if self._target is None:
            self._target = self._with_policy(self._best.params, run.policy)
        target = self._target
        net_return = run.returns[0] - float(self._judge.requirements.cost(target))
        if net_return - current.net_return > negligible + current.noise:
            yield target
            yield self._shorter_step(current, target, run)
        elif self._judge.trusts_model and self._is_exhaustive() and not run.is_blocked:
            # The plan is no better than `current`, and no other proposer could search further.
            yield None

    def _clear_of_rounding(self, current: Iterate) -> PlannedConfig | None:
        """Finds the best plan, and plans again with more slack if it fails a constraint's proof.

        The judge takes rounding errors off each margin, so a plan must aim a little above the
        level.
        """
        if not len(self._levels.aim):
            return self._best_trial(current)
        if run := self._tables(current.params).run(current.policy):
            self._widen_slack(run, current.margins)
        best = None
        for _ in range(_ATTEMPTS):
            if (best := self._best_trial(current)) is None:
                break
            pair = self._family(self._with_policy(best.params, best.plan.run.policy))
            margins = np.array(self._judge.requirements.margins(pair), float)
            if (margins >= 0).all() or not self._widen_slack(best.plan.run, margins):
                break
        return best

    def _widen_slack(self, run: EvaluatedPolicy, margins: np.ndarray) -> bool:
        """Widens the slack to twice the gap between the planned and the certified margins.

        It returns whether any slack was too narrow.
        """
        errors = np.nan_to_num(run.returns[1:] - self._levels.at_least - margins, posinf=0)
        too_narrow = self._levels.slack < 2 * errors
        self._levels = self._levels._replace(slack=np.maximum(self._levels.slack, 2 * errors))
        return bool(too_narrow.any())

    def _is_exhaustive(self) -> bool:
        """Returns whether the planner has searched all that gradient ascent could reach.

        Plans ignore projections and costs of the policy, and line searches may miss a narrow way.
        """
        params = self._judge.start.params
        is_priced = "policy" in params and self._cost_slopes(params, "policy").any()
        # A mixture of two configurations is a single line, which the line search covers.
        one_line = not self._limits.moves_config or params["config"].size == 2
        is_smooth = isinstance(self._family.config, Mixture) and not len(self._levels.aim)
        return self._ascent.project is None and not is_priced and (one_line or is_smooth)

    def _best_trial(self, current: Iterate) -> PlannedConfig | None:
        """Finds the best configuration and policy that it can, within the policy's limits.

        A plan keeps the ceilings on each action's probability, but not the discrete limits: one
        action in each state, or few changes. With those, each plan is cut down to fit, and the
        configuration is then improved for that policy. The result is None if no policy is found.
        """
        ceiling = self._limits.ceiling
        if (here := self._planned(current.params, ceiling, [current.policy])) is None:
            return None
        if not self._limits.discrete:
            return self._with_better_config(here, ceiling)
        free = [here]
        # On the first update, the best configuration without discrete limits is tried as well.
        if self._limits.moves_config and self._best is None:
            free.append(self._with_better_config(here, ceiling))
        trials = []
        for trial in free:
            run = within_limits(
                trial.tables, trial.plan, self._limits, self._levels, current.policy
            )
            if run is not None:
                plan = Plan(run, trial.plan.prices, [run.policy])
                limited = self._trial(trial.params, trial.tables, plan)
                # With its own rows as ceilings, the policy stays while the configuration moves.
                trials.append(self._with_better_config(limited, ceiling=run.policy))
        return max(trials, key=lambda trial: trial.merit, default=None)

    def _planned(
        self, params: PyTree, ceiling: Policy, seeds: list[Policy]
    ) -> PlannedConfig | None:
        """Plans the best policy under the configuration of `params`, and ranks the result.

        `ceiling` is the most probability that each action may have, and `seeds` are policies to
        start from. The result is None if no policy was found whose episodes end.
        """
        tables = self._tables(params)
        plan = best_plan(tables, ceiling, self._levels, seeds)
        return None if plan is None else self._trial(params, tables, plan)

    def _trial(self, params: PyTree, tables: Tables, plan: Plan) -> PlannedConfig:
        """Ranks a plan by its shortfall from the constraints, and then by its net return."""
        feasibility, gross = self._levels.merit(plan.run)
        net = gross - float(self._judge.requirements.cost(params))
        return PlannedConfig(
            params, tables, plan, (feasibility if np.isfinite(net) else -np.inf, net)
        )

    def _with_better_config(self, origin: PlannedConfig, ceiling: Policy) -> PlannedConfig:
        """Improves the configuration by line searches from `origin`.

        It plans anew at each point, since at an active constraint neither the policy nor the
        configuration can move without the other.
        """
        if not self._limits.moves_config:
            return origin

        shares = self._shares(origin.params, "config")
        targets = uphill_targets(shares, self._config_slopes(origin), self._allowed("config"))
        if isinstance(self._family.config, Mixture) and self._best is None:
            # With a policy to suit it, a configuration may be the best even if it lies downhill.
            targets += list(np.eye(len(shares)))

        def attempt(target: Shares, size: float, near: PlannedConfig) -> PlannedConfig | None:
            params = self._with_config(origin.params, (1 - size) * shares + size * target)
            return self._planned(params, ceiling, near.plan.parts)

        return best_on_lines(attempt, origin, shares, targets)

    def _config_slopes(self, trial: PlannedConfig) -> Shares:
        """Returns the gradient of the plan's net return in the configuration's probabilities.

        By the envelope theorem it is that of the Lagrangian, at the plan's own prices.
        """
        tables, (run, prices, _) = trial.tables, trial.plan
        values = np.nan_to_num(tables.priced(run.policy, prices).v, neginf=0)
        future = (
            float(self._judge.start.evaluation.mdp.discount)
            * values[np.asarray(successors(tables.config))]
        )
        paid = sum(price * each for price, each in zip(prices, tables.paid, strict=True))
        # By the policy gradient theorem, a slot's slope is its row's visits times r + γv.
        slopes = (run.visits[:, None] * run.policy + _FAINT_VISITS)[..., None] * (paid + future)
        if isinstance(self._family.config, Mixture):
            slopes = (np.asarray(self._family.config.vertices) * slopes).sum((1, 2, 3))
        return slopes - prices[0] * self._cost_slopes(trial.params, "config")

    def _cost_slopes(self, params: PyTree, side: str) -> Shares:
        """Returns the cost's gradient in one side's probabilities, up to a constant per row."""
        if self._judge.requirements.cost_function is None:
            return np.zeros(params[side].shape)
        inside = self._shares(params, side) + _INSIDE
        inside /= inside.sum(-1, keepdims=True)

        def cost(logits: jax.Array) -> jax.Array:
            return jnp.asarray(self._judge.requirements.cost(params | {side: logits}), float)

        slopes = jax.grad(cost)(jnp.asarray(np.log(inside), params[side].dtype))
        # Through a softmax, a logit's slope is p·(p's own slope less a constant for the row).
        return np.nan_to_num(np.asarray(slopes, float)) / inside

    def _shorter_step(self, current: Iterate, target: PyTree, run: EvaluatedPolicy) -> PyTree:
        """Finds the part of the way to `target` that a weak bound certifies best.

        The step is halved until a shorter one certifies less.
        """
        here = PolicyValues.of(current.evaluation)
        gains = here.visits * here.advantage_of(run.policy)
        order = np.argsort(-gains)

        def fewer_changes(share: float) -> PyTree:
            """Changes only this share of the states that gain, with the most valuable first."""
            chosen = order[: int(np.ceil(share * (gains > 0).sum()))]
            policy = here.policy.copy()
            policy[chosen] = run.policy[chosen]
            return self._with_policy(current.params, policy)

        def blended(share: float) -> PyTree:
            """Blends the visits of both ends, along which every return is linear."""
            params = current.params
            if self._limits.moves_config:
                old, new = (self._shares(each, "config") for each in (params, target))
                params = self._with_config(params, (1 - share) * old + share * new)
            ends = run._replace(policy=here.policy, visits=here.visits), run
            return self._with_policy(params, blend(ends, [1 - share, share], here.policy).policy)

        def attempt(share: float, _: object) -> tuple[float, PyTree]:
            params = fewer_changes(share) if self._limits.discrete else blended(share)
            return self._judge(current, params, 0).gain, params

        sizes = _HALVINGS
        if self._limits.discrete:
            # Shares that would change less than half a state are left out.
            sizes = np.r_[1, sizes[sizes * (gains > 0).sum() > 0.5]]
        standing = 0.0, current.params
        return search_sizes(attempt, sizes, standing, lambda x, y: x[0] > y[0], patience=1).trial[1]

    def _allowed(self, side: str) -> np.ndarray:
        """Marks the entries of the "policy" or "config" side that may be positive."""
        rule = getattr(self._family, side)
        return np.asarray(rule.allowed if isinstance(rule, Tabular) else True)

    def _shares(self, params: PyTree, side: str) -> Shares:
        """Returns the distributions that one side's logits stand for."""
        return np.asarray(softmax(params[side], jnp.asarray(self._allowed(side))), float)

    def _with_config(self, params: PyTree, shares: Shares) -> PyTree:
        """Returns the params whose configuration has these probabilities."""
        logits = to_logits(jnp.asarray(shares, params["config"].dtype))
        return self._ascent.constrain(params | {"config": logits}, params)

    def _with_policy(self, params: PyTree, policy: Policy) -> PyTree:
        """Returns the params for a policy.

        A row that is as at the start gets the start's own logits, so that it has exactly the same
        probabilities and does not count as changed.
        """
        if "policy" not in params:
            return params
        moved = self._limits.changed(policy) | self._limits.must_change
        start = self._judge.start.params["policy"]
        logits = _logits_where(moved, policy.astype(start.dtype), start)
        return self._ascent.constrain(params | {"policy": logits}, params)


@compiled
def _logits_where(is_moved: np.ndarray, policy: Policy, otherwise: jax.Array) -> jax.Array:
    """Returns the policy's logits in the states that have moved, and `otherwise` in the rest."""
    return jnp.where(is_moved[:, None], to_logits(policy), otherwise)
