"""Parsing the values of options that hold a list, an amount or a number."""

import math
import re
from collections.abc import Collection


def between_commas(names: str | None) -> list[str]:
    """Splits a list such as "a, b" into its names. An option that is absent has none."""
    return [name.strip() for name in (names or "").split(",") if name.strip()]


def amounts_by_name(
    flag: str, entries: list[str] | None, names: Collection[str]
) -> dict[str, float]:
    """Reads the NAME=AMOUNT entries of a flag. The names that are left out get 0."""
    amounts = {}
    for entry in entries or []:
        name = entry.rpartition("=")[0]
        if name not in names:
            raise ValueError(
                f"{flag} {entry}: write NAME=AMOUNT, where NAME is one of {', '.join(names)}."
            )
        if name in amounts:
            raise ValueError(f"{flag} is given twice for {name}.")
        amounts[name] = amount_of(flag, entry)
    return dict.fromkeys(names, 0.0) | amounts


def amount_of(flag: str, entry: str) -> float:
    """Returns the number after the last "=" of an entry, and raises if there is none."""
    if (amount := finite_number(entry.rpartition("=")[2])) is None:
        raise ValueError(f"{flag} {entry}: the amount must be a finite number.")
    return amount


def design_of(text: str | None) -> dict[str, float] | None:
    """Reads --design, whose chances may be written as 0.25, 1/4 or 25%. A label may hold commas."""
    if text is None:
        return None
    design, rest = {}, text.strip()
    while entry := re.match(r"(.+?)=([^,=/%]+)(?:/([^,=]+)|(%))?\s*(?:,|$)", rest):
        label, above, below, percent = entry.groups()
        chance, divisor = finite_number(above), 100 if percent else finite_number(below or "1")
        if chance is None or not divisor or label.strip() in design:
            break
        design[label.strip()], rest = chance / divisor, rest[entry.end() :]
    if rest or not design:
        raise ValueError(
            f"--design {text}: write ACTION=CHANCE once for each action, between commas, as in "
            "call=1/3,email=2/3."
        )
    return design


def finite_number(text: str) -> float | None:
    """Returns the number that the text spells, or None if it is not a finite number."""
    try:
        return number if math.isfinite(number := float(text)) else None
    except ValueError:
        return None
