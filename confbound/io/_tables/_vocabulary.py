"""The headings that suggest each role, as people and other libraries write them.

They are all bare: in lower case, and without spaces, punctuation or units.
"""

from typing import NamedTuple

# A transition table may have these columns in place of probabilities.
AMOUNTS = ("count", "lower", "upper")
# These columns put the rows of a log in order.
ORDER = ("episode", "time", "step")
COSTS = "cost costs immediatecost expectedcost stagecost"
# These name a time that all episodes share. A mere `time` may count from each one's start.
SHARED_CLOCKS = "timestamp timestamps datetime date ts unixtime walltime createdat charttime"
SHARED_COUNTERS = "globalstep totalsteps"


class Synonyms(NamedTuple):
    """The bare headings that suggest one role, with spaces between them.

    Attributes:
        anywhere: These count in any table.
        in_models: These count in a table about a model. In a log, they count only for a required
            column that has no other heading.
        in_logs: These are the reverse. Beside `state`, a model's `obs` is something else.
        fallback: These count only if the table has none of the usual headings.
    """

    anywhere: str
    in_models: str = ""
    in_logs: str = ""
    fallback: str = ""


VOCABULARY = {
    "state": Synonyms(
        "state s st currentstate stateid idstate fromstate statefrom idstatefrom",
        in_models="from source sourcestate src origin",
        in_logs="states obs observation observations",
        fallback="from source startstate",
    ),
    "action": Synonyms(
        "action a at act actionid idaction decision", in_logs="actions", fallback="treatment"
    ),
    "next state": Synonyms(
        "nextstate next nextstateid statenext nexts snext sprime stateprime sp s2 st1 newstate "
        "tostate stateto idstateto successor successorstate",
        in_models="to destination destinationstate dest dst target targetstate",
        in_logs="nextstates nextobs obsnext newobs nextobservation nextobservations",
        fallback="to destination endstate",
    ),
    "reward": Synonyms(
        "reward rewards r rew payoff immediatereward", in_models="expectedreward", in_logs="rt"
    ),
    "config": Synonyms(
        "config configuration",
        in_models="idoutcome outcomeid outcome alternative scenario",
        in_logs="configs configid configurationid",
        fallback="scenario alternative idoutcome",
    ),
    "probability": Synonyms(
        "probability probabilities prob proba pr p transitionprobability transitionprob transprob "
        "chance"
    ),
    "action probability": Synonyms(
        "probability probabilities prob proba pr p chance propensity propensities propensityscore "
        "pscore pscores actionprobability actionprob loggingprobability loggingprob "
        "behaviorprobability behaviorprob behaviourprobability behaviourprob"
    ),
    "count": Synonyms("count counts n frequency freq occurrences visits"),
    "lower": Synonyms(
        "lower lowerlimit lowerbound lb pmin plower minprobability probabilitymin lowerprobability "
        "probabilitylower"
    ),
    "upper": Synonyms(
        "upper upperlimit upperbound ub pmax pupper maxprobability probabilitymax upperprobability "
        "probabilityupper"
    ),
    "episode": Synonyms(
        "episode episodes ep episodeid epid epsid episodeindex episodeidx episodenumber episodeno "
        "trajectory trajectoryid traj trajid rollout rolloutid",
        fallback="run runid trial trialid session sessionid stay stayid icustayid case caseid "
        "patient patientid subject subjectid user userid customer customerid",
    ),
    # These two are read only if the user names them.
    "environment": Synonyms("environment env"),
    "unit": Synonyms("unit"),
    "time": Synonyms(f"time {SHARED_CLOCKS}", fallback=SHARED_COUNTERS),
    "step": Synonyms(
        "step steps t timestep timesteps stepid stepindex stepidx stepnumber stepno episodestep "
        "stepinepisode"
    ),
    "terminated": Synonyms(
        "terminated terminateds isterminated terminates termination terminations terminals"
    ),
    "truncated": Synonyms(
        "truncated truncateds istruncated truncation truncations timeout timeouts timedout "
        "timelimit timelimittruncated cutshort censored"
    ),
    # These two mean termination in some libraries, and a time limit or either in others.
    "terminal": Synonyms("terminal isterminal"),
    "done": Synonyms("done isdone dones episodedone episodeend endsepisode episodeterminals"),
    # The rest are for a table of trials.
    "current": Synonyms("current currentpolicy baseline control old before incumbent"),
    "candidate": Synonyms("candidate candidatepolicy new after treatment challenger"),
    "policy": Synonyms(
        "policy policyname policyid", fallback="model checkpoint method variant arm version agent"
    ),
    "outcome": Synonyms(
        "outcome result success successful issuccess succeeded passed score return reward"
    ),
    "task": Synonyms("task taskname taskid"),
    "pair": Synonyms("pair pairid pairno pairnumber", fallback="seed"),
    "trial": Synonyms("trial trialno trialnumber trialindex"),
    "date": Synonyms("date datetime", fallback="timestamp"),
}


def spellings(*roles: str) -> list[str]:
    """Lists the bare headings that suggest these roles in any kind of table."""
    return [word for role in roles for word in VOCABULARY[role].anywhere.split()]
