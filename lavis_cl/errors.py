"""The error that reaches a user as one line, without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A fault in the user's configuration, files or run, with a message that names the cause."""


def unknown(kind: str, name: object, known: Iterable[str], prefix: str = "") -> UserError:
    """The error for a name outside `known`: it suggests the nearest one, or else lists them all."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(str(name), choices, n=1)
    advice = f"did you mean '{prefix}{nearest[0]}'?" if nearest else f"choose from: {', '.join(choices)}"
    return UserError(f"unknown {kind} '{prefix}{name}'; {advice}")
