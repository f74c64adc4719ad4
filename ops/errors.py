"""The errors that Roller raises on purpose."""

import difflib
from collections.abc import Iterable


class RollerError(Exception):
    """Base of every error that Roller raises on purpose."""


def unknown(kind: str, name: object, valid: Iterable[str]) -> RollerError:
    """The error for a name that is not among the valid ones, with the nearest that is."""
    names = list(valid)
    by_lower_case = {candidate.lower(): candidate for candidate in names}
    nearest = difflib.get_close_matches(str(name)[:200].lower(), by_lower_case, n=1)
    hint = f"did you mean {by_lower_case[nearest[0]]!r}?" if nearest else f"choose from {', '.join(names)}"
    return RollerError(f"unknown {kind} {name!r}: {hint}")
