"""Errors that the user can remedy."""

import re
import shlex
import sys
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from numbers import Real


class InputError(ValueError):
    """Bad data or settings. The message names the cause and the remedy, so no traceback is needed."""


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest one suggested.

    Examples:
        >>> print(unknown("method", "mnd", ["mdn", "sls"]))
        Unknown method 'mnd'. Did you mean 'mdn'? Choose from: mdn, sls.
    """
    names = sorted(known)
    nested = [each for each in names if each.endswith(f".{name}")]
    hint = "".join(
        f" Did you mean {match!r}?"
        for match in nested[:1] or get_close_matches(str(name).lower(), names, n=1)
    )
    listing = ", ".join(names[:60]) + (", ..." if len(names) > 60 else "")
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {listing}.")


def require_known(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    """Raise `unknown` for the first of `names` that is not among `known`."""
    for name in names:
        if name not in known:
            raise unknown(kind, name, known)


def shell_word(word: str) -> str:
    """One word of a command that a message suggests, quoted for this system's shell.

    On Windows that is in double quotes, the only kind that both cmd and PowerShell know.
    """
    if sys.platform != "win32":
        return shlex.quote(word)
    if re.fullmatch(r"[\w+=:./\\-]+", word, re.ASCII):
        return word
    # Backslashes are literal, except before a quote.
    return '"' + re.sub(r'(\\+)(?="|\Z)', r"\1\1", word).replace('"', '""') + '"'


def check_coverage(coverage: object) -> None:
    """Refuse a coverage outside (0, 1)."""
    if not isinstance(coverage, Real) or not 0 < float(coverage) < 1:
        raise InputError(
            f"coverage must lie strictly between 0 and 1, such as 0.9 for 90%, not {coverage!r}."
        )
