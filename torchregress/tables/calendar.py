"""The cycles of the calendar that a column of dates can show."""

import numpy as np

_DAY, _WEEK, _YEAR = 1.0, 7.0, 365.2425
_COARSE = ("day", "week", "year")
_HARMONICS = {"day": (_DAY, 6), "week": (_WEEK, 3), "month": (_YEAR / 12, 1), "year": (_YEAR, 3)}

CYCLES = {
    name if k == 1 else f"{name}/{k}": period / k
    for name, (period, count) in _HARMONICS.items()
    for k in range(1, count + 1)
}
"""Each cycle's length in days. "day/2" is the day's second harmonic, which turns twice a day."""

_TURNS, _TURNS_OF_TIME = 0.9, 1.5
"""How often a cycle must have turned. Within one turn, a forecast could not tell it from the trend."""

_FINE_ENOUGH = 0.6


def cycles_of(days: np.ndarray, detailed: bool = False) -> list[str]:
    """The cycles that dates go round, in steps fine enough to see them.

    Args:
        days: Local times in days, with NaN for a missing one.
        detailed: Whether these are the rows' time. That has the month too, and the harmonics that give a
            cycle peaks such as rush hours.

    Examples:
        >>> cycles_of(np.arange(30.0)), cycles_of(np.arange(30.0), detailed=True)
        (['week'], ['week', 'week/2', 'week/3'])
    """
    distinct = np.unique(days[~np.isnan(days)])
    if len(distinct) <= 2:
        return []
    span, step = np.ptp(distinct), np.diff(distinct).min()
    turns = _TURNS_OF_TIME if detailed else _TURNS

    def shows(name: str) -> bool:
        whole = CYCLES[name.partition("/")[0]]
        return span >= turns * whole and step < _FINE_ENOUGH * CYCLES[name]

    return list(filter(shows, CYCLES if detailed else _COARSE))
