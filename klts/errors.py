"""The one exception that klts raises for something its user can put right."""

import difflib
from collections.abc import Iterable


class KltsError(ValueError):
    """Bad input, settings or checkpoint. The message is one line and names the cause."""


def make_unknown_name_error(kind: str, name: object, valid: Iterable[str]) -> KltsError:
    """The error for a misspelt name, which lists the valid ones."""
    names = list(valid)
    close = difflib.get_close_matches(str(name), names, n=1)
    hint = f" (did you mean {close[0]}?)" if close else ""
    return KltsError(f"unknown {kind} {name!r}{hint}; choose from {', '.join(names)}")


def get_first_line(error: BaseException) -> str:
    """Returns the first line of a library's error, to quote in a `KltsError`."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
