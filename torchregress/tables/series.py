"""A time and a series' label that come as arguments, beside the features of which they become a part."""

from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd

from torchregress._utils.errors import InputError
from torchregress.tables.columns import Header
from torchregress.tables.rows import Parts, as_parts

_ARGUMENTS = {"time": "time", "group": "groups"}


def with_series(parts: Parts, names: Mapping[str, Any] | None = None) -> tuple[Parts, list[str]]:
    """Training rows whose time, and with a time whose group, are features too. And the columns that adds.

    One that is named like a feature, or has the same cells as one, is that feature from then on.

    Args:
        names: By role, the name that it came with, if any.

    Examples:
        >>> parts, added = with_series(as_parts({"day": [1, 2]}, [3, 4], time=[1, 2], groups=["a", "b"]))
        >>> parts["time"].columns.tolist(), parts["features"].columns.tolist(), added
        (['day'], ['day', 'group'], ['group'])
    """
    if "time" not in parts:
        return parts, []
    features, named, added = parts["features"], {}, []
    for role in [role for role in _ARGUMENTS if role in parts]:
        column = _one_column(parts, role)
        own = (names or {}).get(role)
        alike = (name for name, each in features.items() if each.equals(column))
        name = own if own in features else next(alike, None)
        if name is None:
            name = own if isinstance(own, str) else role
            while name in Header(features.columns):
                name += "+"
            features = features.assign(**{name: column})
            added.append(name)
        named[role] = features[[name]]
    return parts | named | {"features": features}, added


def completed(
    features: pd.DataFrame, columns: Mapping[str, str], roles: dict[str, Any], needed: Collection[str]
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """New rows' features and arguments, where each has the time and the group that the other was given.

    Args:
        columns: The model's names for the columns of "time" and "group", where it has them.
        needed: The features that it uses.
    """
    header, roles = Header(features.columns), dict(roles)
    for role, name in columns.items():
        argument, found = _ARGUMENTS[role], header.find(name) if name in header else None
        if roles.get(argument) is not None:
            given = _one_column(as_parts(features, **{argument: roles[argument]}), role)
            features = features.assign(**{found or name: given})
        elif found:
            roles[argument] = features[found]
        elif name in Header(needed):
            raise InputError(
                f"The model needs each row's {role}. Give {argument}=, or X with a column {name!r}."
            )
    return features, roles


def _one_column(parts: Parts, role: str) -> pd.Series:
    if parts[role].shape[1] != 1:
        raise InputError(f"{role} must be one column, with shape (rows,), not {parts[role].shape}.")
    return parts[role].iloc[:, 0]
