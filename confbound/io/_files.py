"""Paths, writing a file so that a failure leaves the old one intact, and messages about files."""

import contextlib
import importlib
import inspect
import os
import shutil
import uuid
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

FilePath = str | os.PathLike[str]
# The same, for `isinstance`.
PATH = str | os.PathLike
_MOST_LISTED = 5


def as_path(path: Any) -> Path:
    if not isinstance(path, PATH):
        raise ValueError(f"path must be the name of a file, not a {type(path).__name__}.")
    return Path(path)


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete."""
    path = as_path(path)
    try:
        # A pipe or a device must be written to, not replaced.
        with path.open("wb") if path.exists() and not path.is_file() else _draft(path) as file:
            yield file
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


@contextlib.contextmanager
def _draft(path: Path) -> Iterator[BinaryIO]:
    target = path.resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def listing(labels: Iterable[object]) -> str:
    """The first few labels, quoted."""
    quoted = [repr(str(label)) for label in labels]
    rest = len(quoted) - _MOST_LISTED
    return ", ".join(quoted[:_MOST_LISTED]) + (f" and {rest:,} more" if rest > 0 else "")


def shown(name: object) -> str:
    """A name as it is, or quoted and escaped if a terminal might act on some character in it."""
    return str(name) if str(name).isprintable() else repr(str(name))


def warn(message: str) -> None:
    """Warns at the line that called into this package, however deep we are in it."""
    frame = inspect.currentframe()
    level = 1
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(f"{__package__}."):
        frame = frame.f_back
        level += 1
    warnings.warn(message, stacklevel=level)


def require(user: str, package: str, extra: str) -> Any:
    """Imports a package that only some users need."""
    try:
        return importlib.import_module(package.lower())
    except ImportError as error:
        raise ImportError(f"{user} needs {package}: pip install 'confbound[{extra}]'.") from error
