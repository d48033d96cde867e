"""Which rows of a table train, calibrate or test: those that have a weight and their targets."""

from collections.abc import Iterable

import numpy as np

from torchregress._utils.errors import InputError
from torchregress.tables.missing import screen, without_codes
from torchregress.tables.rows import Parts, Rows, assemble, numbers, require_weight, take_rows, weighted

_OUTCOMES = ("target", "lower", "upper")
_CODED = (*_OUTCOMES, "features", "x_error")


def labelled_rows(parts: Parts, codes: list[float] | None, screened: bool = True) -> Rows:
    """The rows that count, checked, with notes on those that were left out and on suspected codes.

    Args:
        codes: The numbers that stand for a missing value, or None if they are not declared.
        screened: Whether to look for undeclared codes.

    Examples:
        >>> from torchregress.tables.rows import as_parts
        >>> rows = labelled_rows(as_parts([[0], [1], [2]], [5, -200, 7], sample_weight=[1, 1, 0]), [-200])
        >>> rows.y.tolist(), rows.notes[1]
        ([[5.0]], 'Left out 1 of 3 rows, which have no target.')
    """
    require_weight(parts)
    kept, reasons = _observed(parts, codes)
    total = len(parts["features"])
    notes = [f"Left out {count} of {total} rows, which {why}." for why, count in reasons.items() if count]
    if not len(kept["features"]):
        names = list(parts["target" if "target" in parts else "lower"].columns)
        raise InputError(f"No row has a value, other than NaN, for the target {names}. {' '.join(notes)}")
    suspicions = screen([kept], _OUTCOMES, codes) if screened else []
    rows = assemble(kept)
    rows.notes += notes + suspicions
    return rows


def input_rows(parts: Parts, codes: list[float] | None) -> Rows:
    """Every row, checked, with missing values in place of the codes."""
    return assemble(_decoded(parts, codes))


def screen_batches(batches: Iterable[Parts], codes: list[float] | None) -> list[str]:
    """Look for undeclared codes as `labelled_rows` does, in a table that comes in pieces."""
    return screen((_observed(parts, codes)[0] for parts in batches), _OUTCOMES, codes)


def _decoded(parts: Parts, codes: list[float] | None) -> Parts:
    return {role: without_codes(part, codes) if role in _CODED else part for role, part in parts.items()}


def _observed(parts: Parts, codes: list[float] | None) -> tuple[Parts, dict[str, int]]:
    """The rows that count, and how many were left out for each reason."""
    present = _decoded(weighted(parts), codes)
    values = [numbers(present[role]) for role in _OUTCOMES if role in present]
    known = np.any([~np.isnan(value) for value in values if value.shape == values[0].shape], axis=0)
    complete, empty = known.all(1), ~known.any(1)
    reasons = {
        "have a weight of 0": len(parts["features"]) - len(known),
        "have no target": int(empty.sum()),
        "have only some of the targets, where a model needs all": int(np.sum(~complete & ~empty)),
    }
    return take_rows(present, complete), reasons
