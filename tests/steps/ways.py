"""Each way in for a table whose columns are named by role, under headings that mean nothing."""

import numpy as np

import confbound as cb
from tests.cli.support import confbound

ROLES = "state", "feature", "action", "reward", "probability", "terminated", "episode"


def from_arrays(rows, headings=None, **options):
    others = rows.drop(columns=list(ROLES), errors="ignore").rename(columns=headings or {})
    options["others"] = {name: column.to_numpy() for name, column in others.items()}
    column = {name: rows[name].to_numpy() for name in rows}.get
    if "state" in rows:
        fields = map(column, ("state", "action", "reward", "next", "terminated", "episode"))
        sizes = {"states": rows["state"].max() + 1, "actions": rows["action"].max() + 1}
        return cb.logs.Log(*fields, **sizes, **options)
    if (ended := column("terminated")) is not None:
        episode = rows.get("episode", np.cumsum(ended) - ended)
        options |= {"episode": episode, "terminated": ended}
    fields = map(column, ("feature", "action", "reward", "probability"))
    return cb.offpolicy.Dataset(*fields, **options)


def from_table(source, headings, **options):
    roles = {role: heading for role, heading in headings.items() if role in ROLES}
    if "state" in roles:
        return cb.io.read_log(source, columns=roles, **options)
    return cb.io.read_decisions(source, features=[roles.pop("feature")], **roles, **options)


def from_frame(rows, headings, **options):
    return from_table(rows.rename(columns=headings), headings, **options)


def from_file(rows, headings, **options):
    rows.rename(columns=headings).to_csv("log.csv", index=False)
    return from_table("log.csv", headings, **options)


def flags(headings):
    named = [f"--column={x}={headings[x]}" for x in ROLES if x in headings and x != "feature"]
    return named + [f"--features={headings[x]}" for x in ("feature",) if x in headings]


def from_the_command_line(rows, headings):
    """Raises the command's message, as the other ways raise theirs."""
    rows.rename(columns=headings).to_csv("log.csv", index=False)
    options = "--discount", 0.5, "--return-range", -1, 2
    raise ValueError(confbound("improve", "log.csv", *flags(headings), *options, code=1).err)


def unseen_headings(rows, random):
    return {name: "".join(random.choice(list("bcdfghjklmqvwxz"), 7)) for name in rows}


WAYS = from_arrays, from_frame, from_file, from_the_command_line
