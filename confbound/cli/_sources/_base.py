"""What every kind of source provides: the options that it takes, and a report for each command.

An option is refused unless the source lists it. Ignoring one would let a user believe that a
certificate allows for something that it does not.
"""

import abc
import dataclasses
from typing import Any

import confbound as cb
from confbound.cli._report import Report
from confbound.cli._request import Request
from confbound.cli._sections._ranking import with_config

TABLE_OPTIONS = "--discount --current-policy --initial --coordinates --weights"

# These fields of `Request` are never refused here. `configs` and `bounds` share their flags with
# other fields, so the commands that have them check them.
_ALWAYS_TAKEN = ("problem", "json", "plot", "configs", "bounds")

_USUAL_REASONS = {
    "--average": "only a finite model gives the long run",
    "--features --hidden --categorical --design --fitted": (
        "it is for logs with features, and {title} is not one"
    ),
    "--return-range --cost-range --train-rows --current-config --estimate --config --confidence": (
        "it is for logs, and {title} is a model. A log has a row for each step, and no column "
        "headed 'probability'"
    ),
    "--assume": "it is for logs, and {title} is a model",
    "--cost --step-cost --at-least --at-most --allowed --deterministic --max-changes": (
        "it needs a finite model"
    ),
    "--seed": "it is for logs and simulators, and a finite problem is not sampled",
    TABLE_OPTIONS: "it is for tables and environments, and {title} has its own",
    "--column --ignore": "{title} is not a table",
    "--no-time-limit": "it is for gym: environments",
    "--unlisted": "it is for a table of counts",
}


class ProblemSource(abc.ABC):
    """A source is what PROBLEM names. Each command calls the method of the same name.

    Attributes:
        takes: The flags of the options that it takes, between spaces.
        reasons: Why it does not take others, where the usual reason would not fit. Each key is a
            list of flags, and "{title}" in a reason stands for PROBLEM.
        why_alone: Why it cannot be one of several PROBLEMs, as the rest of a sentence.
        heading: The label of the report's first line.
        default_baseline: What gains are measured from, if there is no --current-policy.
    """

    takes: str
    reasons: dict[str, str] = {}
    why_alone: str | None = None
    heading = "Problem"
    default_baseline = "the problem's own starting point"

    def __init__(self, request: Request) -> None:
        self.request = request

    @abc.abstractmethod
    def inspect(self) -> Report:
        """Describes the source, and judges nothing."""

    @abc.abstractmethod
    def certify(self) -> Report:
        """Gives each candidate an interval on its gain, and a verdict."""

    @abc.abstractmethod
    def improve(self) -> Report:
        """Searches for a certified improvement."""

    @abc.abstractmethod
    def tightness(self) -> Report:
        """Compares the bounds with the true gain, along one step."""

    def check_options(self) -> None:
        """Raises for the first option that was given and that this source does not take.

        The error gives the source's own reason if it has one, then the usual one, then a generic
        one.
        """
        fields = [field.name for field in dataclasses.fields(Request)]
        every_flag = [f"--{x.replace('_', '-')}" for x in fields if x not in _ALWAYS_TAKEN]
        last_resort = " ".join(every_flag), "{title} does not take it"
        taken = self.takes.split()
        for flags, reason in (*self.reasons.items(), *_USUAL_REASONS.items(), last_resort):
            refused = " ".join(flag for flag in flags.split() if flag not in taken)
            self.request.refuse(refused, reason.format(title=self.request.title))

    def open_report(self, costs: bool = False, average: bool = False) -> Report:
        """Starts a report with the line that says what was read."""
        report = Report(self.request, costs, average)
        report.fact(self.heading, self.request.title, costs=costs)
        return report

    def add_baseline(self, report: Report) -> None:
        """Adds the line that says what gains are measured from."""
        policy, config = self.request.current_policy, self.request.current_config
        baseline = self.default_baseline if policy is None else with_config(str(policy), config)
        report.fact("Baseline", baseline, baseline=baseline)

    def built_in(self) -> Any:
        """Builds the reference problem that PROBLEM names."""
        return getattr(cb.problems, self.request.title.replace("-", "_"))()
