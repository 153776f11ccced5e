"""What the heading of a column means, to every reader, and which row holds the headings."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, product
from typing import Any, NamedTuple

from confbound.io._files import listing

HEADER_WITHIN = 50
Names = Mapping[str, Any] | None

# What a transition table may have in place of probabilities.
AMOUNTS = ("count", "lower", "upper")
ORDER = ("episode", "time", "step")
COSTS = "cost costs immediatecost expectedcost stagecost"
# A clock that all episodes share. A mere `time` may count from each one's start.
SHARED_CLOCKS = "timestamp timestamps datetime date ts unixtime walltime createdat charttime"
SHARED_COUNTERS = "globalstep totalsteps"


class _Words(NamedTuple):
    """The bare headings of one column, between spaces.

    Attributes:
        in_models, in_logs: In the other kind of table, these count only for a required column
            that has no other heading: beside `state`, a model's `obs` is something else.
        fallback: These count only for want of a usual heading.
    """

    anywhere: str
    in_models: str = ""
    in_logs: str = ""
    fallback: str = ""


_VOCABULARY = {
    "state": _Words(
        "state s st currentstate stateid idstate fromstate statefrom idstatefrom",
        in_models="from source sourcestate src origin",
        in_logs="states obs observation observations",
        fallback="from source startstate",
    ),
    "action": _Words(
        "action a at act actionid idaction decision", in_logs="actions", fallback="treatment"
    ),
    "next state": _Words(
        "nextstate next nextstateid statenext nexts snext sprime stateprime sp s2 st1 newstate "
        "tostate stateto idstateto successor successorstate",
        in_models="to destination destinationstate dest dst target targetstate",
        in_logs="nextstates nextobs obsnext newobs nextobservation nextobservations",
        fallback="to destination endstate",
    ),
    "reward": _Words(
        "reward rewards r rew payoff immediatereward", in_models="expectedreward", in_logs="rt"
    ),
    "config": _Words(
        "config configuration",
        in_models="idoutcome outcomeid outcome alternative scenario",
        in_logs="configs configid configurationid",
        fallback="scenario alternative idoutcome",
    ),
    "probability": _Words(
        "probability probabilities prob proba pr p transitionprobability transitionprob transprob "
        "chance"
    ),
    "action probability": _Words(
        "probability probabilities prob proba pr p chance propensity propensities propensityscore "
        "pscore pscores actionprobability actionprob loggingprobability loggingprob "
        "behaviorprobability behaviorprob behaviourprobability behaviourprob"
    ),
    "count": _Words("count counts n frequency freq occurrences visits"),
    "lower": _Words(
        "lower lowerlimit lowerbound lb pmin plower minprobability probabilitymin lowerprobability "
        "probabilitylower"
    ),
    "upper": _Words(
        "upper upperlimit upperbound ub pmax pupper maxprobability probabilitymax upperprobability "
        "probabilityupper"
    ),
    "episode": _Words(
        "episode episodes ep episodeid epid epsid episodeindex episodeidx episodenumber episodeno "
        "trajectory trajectoryid traj trajid rollout rolloutid",
        fallback="run runid trial trialid session sessionid stay stayid icustayid case caseid "
        "patient patientid subject subjectid user userid customer customerid",
    ),
    # These two are read only if the user names them.
    "environment": _Words("environment env"),
    "unit": _Words("unit"),
    "time": _Words(f"time {SHARED_CLOCKS}", fallback=SHARED_COUNTERS),
    "step": _Words(
        "step steps t timestep timesteps stepid stepindex stepidx stepnumber stepno episodestep "
        "stepinepisode"
    ),
    "terminated": _Words(
        "terminated terminateds isterminated terminates termination terminations terminals"
    ),
    "truncated": _Words(
        "truncated truncateds istruncated truncation truncations timeout timeouts timedout "
        "timelimit timelimittruncated cutshort censored"
    ),
    # These two mean termination in some libraries, and a time limit or either in others.
    "terminal": _Words("terminal isterminal"),
    "done": _Words("done isdone dones episodedone episodeend endsepisode episodeterminals"),
}
# A label may be made of several columns.
_LABELS = ("state", "action", "next state", "episode", "config", "environment", "unit")


def bare(heading: object) -> str:
    """The heading without case, spaces, punctuation and units."""
    without_units = re.sub(r"\(.*\)|\[.*\]", "", str(heading).casefold())
    primed = re.sub(r"(?<=\w)['’′]$", "prime", without_units.strip())
    return re.sub(r"[\W_]", "", primed)


def words_in(heading: object) -> list[str]:
    """The words and numbers of a heading, in lower case, so that `pCall_2` has p, call and 2."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(heading))
    return re.findall(r"[^\W\d_]+|\d+", spaced.casefold())


def action_in(heading: str, labels: Sequence[str]) -> str | None:
    """The action whose label the heading ends in."""
    words = words_in(heading)
    return next((x for x in labels if (own := words_in(x)) and words[-len(own) :] == own), None)


def spellings(*columns: str) -> list[str]:
    """The bare headings that mean these columns in any table."""
    return [word for column in columns for word in _VOCABULARY[column].anywhere.split()]


def column_of(heading: str) -> str:
    """What a sheet calls a column that is kept by its heading, apart from any role of that name."""
    return f"feature {heading}"


def listed(headings: Any) -> list[str]:
    """One heading or several, as a list."""
    is_many = isinstance(headings, Iterable) and not isinstance(headings, str)
    return list(map(str, headings if is_many else [headings]))


class Header(NamedTuple):
    """A row that may hold the headings.

    Attributes:
        delimiter: Empty unless the file is text.
        end: Where in the text the next row starts.
    """

    row: int
    headings: list[str]
    delimiter: str = ""
    end: int = 0


class Wanted(NamedTuple):
    """The columns that a reader looks for.

    Attributes:
        of_log: Whether the table is a log, as opposed to a model or a table about one.
        costs: Whether a column of costs will do for the reward.
        named: For columns that the user has named, the role as they wrote it and its headings.
    """

    required: Sequence[str]
    optional: Sequence[str] = ()
    of_log: bool = False
    costs: bool = False
    named: Mapping[str, tuple[str, list[str]]] = {}

    def naming(self, names: Names, also: Sequence[str] = ()) -> "Wanted":
        """With the user's `columns`. Those in `also` are read only if they are named."""
        if not isinstance(names, Mapping | None):
            raise ValueError("columns must be a dict from role to heading, as {'state': 'age'}.")
        roles = [*self.required, *self.optional, *also]
        by_word = {word: role for role in roles for tier in self._tiers(role) for word in tier}
        named = {}
        for role, given in (names or {}).items():
            headings = list(given) if isinstance(given, list | tuple) else [given]
            if (column := by_word.get(bare(role))) is None:
                known = ", ".join([*roles, "cost"])
                raise ValueError(f"columns names the role {role!r}, which is not one of {known}.")
            if column in named:
                raise ValueError(f"columns names both {named[column][0]!r} and {role!r}. Give one.")
            if not headings or (len(headings) > 1 and column not in _LABELS):
                raise ValueError(f"columns must give one heading for {role!r}, not {given!r}.")
            named[column] = role, [str(heading).strip() for heading in headings]
        return self._replace(named=named)

    def keeping(self, headings: Iterable[str], role: str = "feature") -> "Wanted":
        """With these columns too, each under the name that `column_of` gives it."""
        named = {column_of(heading): (role, [heading.strip()]) for heading in headings}
        return self._replace(named={**self.named, **named})

    def must_be_filled(self, column: str) -> bool:
        """A log may have a row with only a final state, and a flag may be left empty."""
        return column in ("state", *ORDER) if self.of_log else column != "terminated"

    def matches(self, headings: Sequence[str]) -> dict[str, list[list[int]]]:
        """For each part of each column that is there, the positions that could hold it."""
        found = {
            column: [_positions_of(name, headings) for name in names]
            for column, (_, names) in self.named.items()
        }
        taken = {i for parts in found.values() for i in chain(*parts)}
        in_roles = {i for role in found.keys() & _VOCABULARY for i in chain(*found[role])}
        free = [i for i in range(len(headings)) if i not in taken]
        # A feature must not hide the only column for a role, such as the customer's.
        kept = [column for column, (role, _) in self.named.items() if role == "feature"]
        features = sorted({i for column in kept for i in chain(*found[column])} - in_roles)
        words = list(map(bare, headings))
        for column in [*self.required, *self.optional]:
            tiers = product((free, features), self._tiers(column))
            places = ([i for i in among if words[i] in tier] for among, tier in tiers)
            found.setdefault(column, [next(filter(None, places), [])])
        return {column: parts for column, parts in found.items() if all(parts)}

    def likeliest_header(self, origin: str, rows: Sequence[Header]) -> Header:
        """The first of the rows that name the most of the columns that must be there."""
        if not (rows := [row for row in rows if any(row.headings)]):
            raise ValueError(f"{origin}: the file holds no table.")
        return min(rows, key=lambda row: (len(self.missing(row)), row.row, -len(row.headings)))

    def positions(self, origin: str, header: Header) -> dict[str, list[int]]:
        """Where each column is, from left to right. Only a named label has several positions."""
        place, headings = f"{origin}, row {header.row}", header.headings
        absent = self.missing(header)
        for role, names in (self.named[column] for column in absent if column in self.named):
            raise ValueError(
                f"{place}: columns gives {listing(names)} for the {role}, but the headings are "
                f"{listing(headings)}."
            )
        if absent:
            raise ValueError(
                f"{place}: no column for {listing(absent)} among {listing(headings)}. A header "
                f"row must name {listing(self.required)}.{self._hint(absent)}"
            )
        found = sorted(self.matches(headings).items(), key=lambda item: item[1])
        for column, parts in found:
            for one, other, *_ in (part for part in parts if len(part) > 1):
                raise ValueError(
                    f"{place}: both {headings[one]!r} and {headings[other]!r} could be the "
                    f"{column} column. Rename or delete one."
                )
        return {column: [part[0] for part in parts] for column, parts in found}

    def _tiers(self, column: str) -> list[list[str]]:
        """The column's bare headings. The first list that has one of a table's headings counts."""
        words = _VOCABULARY[column]
        own = words.in_logs if self.of_log else words.in_models
        tiers = [f"{words.anywhere} {own}", words.fallback]
        if column == "reward" and self.costs:
            tiers.append(COSTS)
        if column in self.required:
            tiers.append(f"{words.in_models} {words.in_logs}")
        return [tier.split() for tier in tiers]

    def missing(self, header: Header) -> list[str]:
        found = self.matches(header.headings)
        needed = dict.fromkeys([*self.required, *self.named])
        return [column for column in needed if column not in found]

    def _hint(self, absent: list[str]) -> str:
        if "probability" in absent and "action" not in absent:
            return (
                " Give observed steps to io.read_log, and counts or limits to io.read_uncertain: a "
                "model that is fitted to them would prove gains that are not there."
            )
        if self.of_log:
            return " If they have other headings, say which in `columns` (--column)."
        return " Costs go there as negative numbers." * (absent == ["reward"] and not self.costs)


def _positions_of(name: str, headings: Sequence[str]) -> list[int]:
    """Of the heading as it is written, or failing that, in any case and spacing."""
    exact = [i for i, heading in enumerate(headings) if heading == name]
    form, *forms = (re.sub(r"[\s_#]", "", text.casefold()) for text in [name, *headings])
    return exact or [i for i, other in enumerate(forms) if other == form]
