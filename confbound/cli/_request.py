"""What the user asked for on the command line, as plain data that needs no JAX.

Each option is declared once, with its help, as a field of `Request`. The commands pick their
options from those fields, and the sources say which of them they take.
"""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import confbound as cb
from confbound.cli._parsing import between_commas

FINITE = ("thermostat", "frozen-lake", "teacher-student", "racetrack", "tandem-queue")
CONTINUOUS = ("continuous-thermostat", "linear-system", "mass-spring", "tilted-plane")
DEFAULT_CONFIDENCE = 0.95


class BoundName(StrEnum):
    """Each value of --bound names a function in `confbound.bounds`."""

    certify = "certify"
    total_variation = "total-variation"
    coupled = "coupled"
    decoupled_measured = "decoupled-measured"
    decoupled = "decoupled"
    decoupled_as_printed = "decoupled-as-printed"


class ChangedPart(StrEnum):
    """The value of --change says what `improve` may alter."""

    policy = "policy"
    config = "config"
    both = "both"


_BOUNDS = ", ".join(BoundName)
# The panels of the help.
_MODEL = "For tables and environments"
_CANDIDATES = "Candidates"
_ERROR = "If the model may be wrong"
_DECISION = "Costs and limits"
_LOG = "For logs"
_FEATURES = "For logs with features"
_TRIALS = "For trials"
_OUTPUT = "Output"


def _option(usage: str, text: str, panel: str | None = None, **limits: Any) -> Any:
    """Declares an option from its usage, such as "--seed NUMBER", its help and its panel."""
    flag, _, metavar = usage.partition(" ")
    return typer.Option(flag, metavar=metavar or None, help=text, rich_help_panel=panel, **limits)


# `confbound trials` words these options its own way.
FOR_TRIALS = {
    "problem": typer.Argument(
        metavar="TABLE",
        help="A .csv, .tsv, .xlsx or .parquet. It has the columns current and candidate, with a "
        "row for each pair, or policy and outcome, with a row for each trial. It may also have "
        "task, and pair or seed. An outcome is a number, or a word such as success or fail.",
    ),
    "return_range": _option(
        "--return-range LO HI", "The least and the greatest outcome that is possible.", _TRIALS
    ),
    "confidence": _option("--confidence NUMBER", "Between 0 and 1. 0.95 by default.", _TRIALS),
    "column": _option(
        "--column ROLE=HEADING", "What a column holds, as in outcome=grasp.", _TRIALS
    ),
    "ignore": _option("--ignore A,B,...", "Columns that have no bearing on the outcomes.", _TRIALS),
}


@dataclass(frozen=True)
class Request:
    """Holds the options of all commands. Those that a command lacks keep their defaults."""

    problem: Annotated[
        list[str],
        typer.Argument(
            metavar="PROBLEM",
            help=f"A built-in name ({', '.join(FINITE)}), gym:ID, a saved .npz, or a table: "
            ".csv, .tsv, .csv.gz, .xlsx or .parquet. "
            "In place of probability it may have count, or lower and upper. "
            "A table with none of these is a log, with a row for each step. "
            "One with the action's probability and no next state is a log with features. "
            "Several tables or environments become alternative configurations. "
            f"All commands but certify also take {', '.join(CONTINUOUS)}.",
        ),
    ]
    discount: Annotated[
        float | None, _option("--discount NUMBER", "From 0 to 1. At 1, episodes must end.", _MODEL)
    ] = None
    average: Annotated[
        bool, _option("--average", "Judge by the long-run reward or cost for each step.", _MODEL)
    ] = False
    current_policy: Annotated[
        Path | None,
        _option(
            "--current-policy TABLE",
            "The policy in use now. By default, what a log or counts show, and otherwise uniform.",
            _MODEL,
        ),
    ] = None
    initial: Annotated[
        Path | None, _option("--initial TABLE", "The start distribution.", _MODEL)
    ] = None
    coordinates: Annotated[
        Path | None,
        _option("--coordinates TABLE", "The states' positions, for their distances.", _MODEL),
    ] = None
    weights: Annotated[
        str | None,
        _option("--weights W,W,...", "The mix of configurations. By default, the first.", _MODEL),
    ] = None
    column: Annotated[
        list[str] | None,
        _option("--column ROLE=HEADING", "What a column holds, as in state=mileage.", _MODEL),
    ] = None
    horizon: Annotated[
        int | None, _option("--horizon STEPS", "End a finite problem after so many steps.", min=1)
    ] = None
    no_time_limit: Annotated[
        bool, _option("--no-time-limit", "Let episodes outlast a gym: time limit.", _MODEL)
    ] = False

    policy: Annotated[
        list[str] | None,
        _option(
            "--policy TABLE",
            "A new policy, under the current configuration. With features, it may be a column of "
            "its probability of each logged action, action=COLUMN, or LABEL=COLUMN,...",
            _CANDIDATES,
        ),
    ] = None
    configs: Annotated[
        list[str] | None,
        _option(
            "--config NAME|TABLE",
            "One of the problem's configurations, or a transition table, under the current policy. "
            "With a log, a logged configuration in which to judge each --policy.",
            _CANDIDATES,
        ),
    ] = None
    saved: Annotated[
        list[str] | None,
        _option("--saved NPZ", "A policy with a configuration, from improve --save.", _CANDIDATES),
    ] = None

    bound: Annotated[
        BoundName | None, _option("--bound NAME", f"One of {_BOUNDS}. The first is the default.")
    ] = None
    bounds: Annotated[
        list[BoundName] | None, _option("--bound NAME", f"Only these of {_BOUNDS}. Repeatable.")
    ] = None
    lookahead: Annotated[
        int | None,
        _option("--lookahead STEPS", "How far the default bound looks ahead.", min=0, max=10**6),
    ] = None
    change: Annotated[ChangedPart, _option("--change", "What may change.")] = ChangedPart.both
    max_updates: Annotated[
        int | None, _option("--max-updates COUNT", "Stop after this many updates.", min=0)
    ] = None
    seed: Annotated[
        int | None,
        _option("--seed NUMBER", "For a log or a simulator. 0 by default.", min=0, max=2**32 - 1),
    ] = None

    error: Annotated[
        str | None,
        _option(
            "--error [KIND:]SIZE",
            "Certify for every model this near the given one: 10% lets each probability be off by "
            "a tenth of itself. Other kinds are like total-variation:2% and wasserstein:0.01.",
            _ERROR,
        ),
    ] = None
    shared_error: Annotated[
        bool, _option("--shared-error", "A changed row of the model keeps its error.", _ERROR)
    ] = False
    unlisted: Annotated[
        str | None,
        _option(
            "--unlisted WHAT",
            "The transitions that counts leave out: impossible, same-reward, or what they pay.",
            _ERROR,
        ),
    ] = None

    cost: Annotated[
        list[str] | None,
        _option("--cost NAME=AMOUNT", "What a candidate or configuration costs once.", _DECISION),
    ] = None
    step_cost: Annotated[
        list[str] | None,
        _option("--step-cost NAME=AMOUNT", "What one costs at every step.", _DECISION),
    ] = None
    at_least: Annotated[
        list[str] | None,
        _option("--at-least TABLE=LEVEL", "A lower limit on the table's return.", _DECISION),
    ] = None
    at_most: Annotated[
        list[str] | None,
        _option("--at-most TABLE=LEVEL", "An upper limit on the table's return.", _DECISION),
    ] = None
    allowed: Annotated[
        Path | None,
        _option("--allowed TABLE", "The only states and actions that may gain.", _DECISION),
    ] = None
    deterministic: Annotated[
        bool, _option("--deterministic", "Take one action in each state.", _DECISION)
    ] = False
    max_changes: Annotated[
        int | None,
        _option("--max-changes COUNT", "The most states whose policy changes.", _DECISION, min=0),
    ] = None

    return_range: Annotated[
        tuple[float, float] | None,
        _option(
            "--return-range LO HI",
            "The least and the most that can be earned from any point of an episode on. Required.",
            _LOG,
        ),
    ] = None
    cost_range: Annotated[
        tuple[float, float] | None,
        _option("--cost-range LO HI", "The same for a log of costs: what can be paid.", _LOG),
    ] = None
    confidence: Annotated[
        float | None,
        _option("--confidence NUMBER", "Between 0 and 1. 0.95 by default. Also for counts.", _LOG),
    ] = None
    train_rows: Annotated[
        int | None,
        _option("--train-rows COUNT", "Leading rows that choose, and do not judge.", _LOG, min=0),
    ] = None
    config: Annotated[
        str | None,
        _option("--config NAME", "The new policy's configuration. By default it is chosen.", _LOG),
    ] = None
    current_config: Annotated[
        str | None, _option("--current-config NAME", "The configuration of --current-policy.", _LOG)
    ] = None
    estimate: Annotated[
        bool, _option("--estimate", "Add a bootstrap interval, which has no guarantee.", _LOG)
    ] = False

    ignore: Annotated[
        str | None,
        _option("--ignore A,B,...", "Columns that you know to be harmless.", _MODEL),
    ] = None
    assume: Annotated[
        str | None,
        _option("--assume A,B,...", "What you know of a log that a check has refused.", _LOG),
    ] = None

    design: Annotated[
        str | None,
        _option(
            "--design ACTION=CHANCE,...",
            "For a randomised experiment, each action's exact probability, as in a=1/3,b=2/3.",
            _FEATURES,
        ),
    ] = None
    fitted: Annotated[
        bool,
        _option("--fitted", "The probabilities are estimates, so nothing is certified.", _FEATURES),
    ] = False
    features: Annotated[
        str | None,
        _option("--features A,B,...", "The columns that were known before the action.", _FEATURES),
    ] = None
    categorical: Annotated[
        str | None,
        _option(
            "--categorical A,B,...", "Features, or the action, whose numbers are names.", _FEATURES
        ),
    ] = None
    hidden: Annotated[
        int | None,
        _option(
            "--hidden UNITS", "Fit a neural policy, not a linear one.", _FEATURES, min=1, max=1024
        ),
    ] = None

    budget: Annotated[
        int | None,
        _option(
            "--budget PAIRS",
            "The most pairs that you planned to run. Give it only if the rows are in the order of "
            "the trials, and keep it the same as the table grows.",
            _TRIALS,
            min=1,
        ),
    ] = None
    current: Annotated[
        str | None, _option("--current NAME", "The policy in use now, or its column.", _TRIALS)
    ] = None
    candidate: Annotated[
        str | None, _option("--candidate NAME", "The new policy, or its column.", _TRIALS)
    ] = None
    margin: Annotated[
        float, _option("--margin AMOUNT", "A loss that you would put up with.", _TRIALS, min=0)
    ] = 0.0
    lower_is_better: Annotated[
        bool, _option("--lower-is-better", "The outcomes are costs, times or errors.", _TRIALS)
    ] = False
    wins: Annotated[
        bool, _option("--wins", "With no range, compare the chance of winning a pair.", _TRIALS)
    ] = False
    unpaired: Annotated[
        bool, _option("--unpaired", "The two policies' trials are independent lists.", _TRIALS)
    ] = False

    json: Annotated[bool, _option("--json", "Print JSON instead of text.", _OUTPUT)] = False
    plot: Annotated[Path | None, _option("--plot FILE", "A .png, .pdf or .svg.", _OUTPUT)] = None
    output: Annotated[
        Path | None, _option("--output CSV", "Write the new policy, if it is certified.", _OUTPUT)
    ] = None
    save: Annotated[
        Path | None,
        _option("--save NPZ", "Write it all, for certify --saved or as a PROBLEM.", _OUTPUT),
    ] = None

    @property
    def title(self) -> str:
        """Returns PROBLEM as it was typed, for reports and messages."""
        return " ".join(self.problem)

    @property
    def columns(self) -> dict[str, list[str]] | None:
        """Maps each role in --column to its headings. Two headings make one label together."""
        headings = {}
        for entry in self.column or []:
            role, _, heading = entry.partition("=")
            if not (role and heading):
                raise ValueError(f"--column {entry}: write ROLE=HEADING, as in state=mileage.")
            headings.setdefault(role, []).append(heading)
        return headings or None

    def table(self, path: Path | str | None) -> Any:
        """Returns a table that an option names, which may use the headings of --column too."""
        return cb.io.with_headings(path, self.columns)

    @property
    def ignored(self) -> list[str]:
        """Returns the headings that --ignore lists."""
        return between_commas(self.ignore)

    @property
    def declarations(self) -> dict[str, Any]:
        """Returns --ignore and --assume, as keyword arguments for either reader of logs."""
        return {"ignore": self.ignored, "assume": between_commas(self.assume)}

    @property
    def inputs(self) -> list[Path]:
        """Returns every argument that may name a file which the command reads."""
        names = [*self.problem, self.current_policy, self.initial, self.coordinates, self.allowed]
        for candidates in (self.policy, self.configs, self.saved):
            names += candidates or []
        for limits in (self.at_least, self.at_most):
            names += [entry.rpartition("=")[0] for entry in limits or []]
        return [Path(name) for name in names if name]

    def refuse(self, flags: str, why: str) -> None:
        """Raises if any of the flags, which are listed between spaces, was given by the user.

        A flag counts as given if its field differs from the default. `why` ends the error's
        message.
        """
        for flag in flags.split():
            field = flag.removeprefix("--").replace("-", "_")
            if getattr(self, field) != getattr(Request, field):
                raise ValueError(f"{flag} cannot be used here: {why}.")

    def key(self) -> Any:
        """Returns the JAX random key that --seed stands for."""
        import jax

        return jax.random.key(self.seed or 0)

    def required_discount(self) -> float:
        """Returns --discount, or 1 for --average, and raises if there is neither."""
        if self.average:
            return 1.0
        if self.discount is None:
            raise ValueError(
                f"{self.problem[0]} has no discount. Give one, as in --discount 0.95, or --average."
            )
        return self.discount
