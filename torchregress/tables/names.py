"""Matching column names as people type them."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from difflib import get_close_matches

from torchregress._utils.errors import InputError, unknown

UNNAMED = "Unnamed: "


def key(name: object) -> str:
    """What is left of a name without its letter case, spaces, underscores and a header's leading #.

    Examples:
        >>> key("# Lot area") == key("lot_area")
        True
    """
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", str(name)).casefold()).lstrip("#")


class Header:
    """A table's column names, in which a name finds itself or else its only other spelling."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self.spellings: dict[str, list[str]] = defaultdict(list)
        for name, count in Counter(self.names).items():
            if count > 1:
                raise InputError(f"{count} columns are named {name!r}. Give each its own name.")
            self.spellings[key(name)].append(name)

    def __contains__(self, name: object) -> bool:
        return key(name) in self.spellings

    def find(self, name: str, kind: str = "column") -> str:
        matches = self.spellings.get(key(name), [])
        if not matches:
            raise unknown(kind, name, self.names)
        if name not in matches and len(matches) > 1:
            raise InputError(f"{name!r} could be any of the columns {matches}. Spell it as the table does.")
        return name if name in matches else matches[0]

    def require(self, names: list[str]) -> list[str]:
        """The table's spelling of each of the columns that a model needs."""
        if missing := [name for name in names if name not in self]:
            listing = ", ".join(map(repr, missing[:10])) + (", ..." if len(missing) > 10 else "")
            spare = [name for name in self.names if name not in names]
            near = get_close_matches(missing[0], spare, n=1)
            hint = f"Is {near[0]!r} meant to be {missing[0]!r}?" if near else "Add them."
            raise InputError(f"The table is missing columns that the model needs: {listing}. {hint}")
        found = [self.find(name) for name in names]
        if len(set(found)) < len(set(names)):
            shared = Counter(found).most_common(1)[0][0]
            twins = [name for name, match in zip(names, found, strict=True) if match == shared]
            raise InputError(f"The model needs the columns {twins}, but the table has only {shared!r}.")
        return found


def names_a_code(name: str) -> bool:
    """Whether a column's name suggests that its numbers are labels rather than amounts.

    Examples:
        >>> [names_a_code(name) for name in ("ID", "shop_id", "customerId", "acid", "lines of code")]
        [True, True, True, False, False]
    """
    *words, last = (word.lower() for word in re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", name.strip()))
    if words[-1:] == ["of"]:
        return False
    return last in ("id", "pid", "objid", "code", "zip", "zipcode", "postcode") or key(name) == "unnamed:0"
