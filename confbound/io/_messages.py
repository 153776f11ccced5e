"""The wording that all readers share in their errors and warnings."""

import inspect
import warnings
from collections.abc import Iterable

_MOST_LISTED = 5


def listing(labels: Iterable[object]) -> str:
    """Quotes the first few labels, and says how many more there are."""
    quoted = [repr(str(label)) for label in labels]
    rest = len(quoted) - _MOST_LISTED
    return ", ".join(quoted[:_MOST_LISTED]) + (f" and {rest:,} more" if rest > 0 else "")


def shown(name: object) -> str:
    """Returns a name as it is, or escaped if a terminal might act on some character in it."""
    return str(name) if str(name).isprintable() else repr(str(name))


def warn(message: str) -> None:
    """Issues a warning that points at the user's call into `io`, however deep we are in it."""
    frame = inspect.currentframe()
    level = 1
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(f"{__package__}."):
        frame = frame.f_back
        level += 1
    warnings.warn(message, stacklevel=level)
