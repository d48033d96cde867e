"""The parts of the test rows whose coverage is looked at."""

from itertools import pairwise
from typing import NamedTuple

import torch

from torchregress import metrics
from torchregress.metrics.conditional import Slices
from torchregress.report.evidence import Evidence
from torchregress.report.findings import number, too_few


class Slice(NamedTuple):
    """`p_value` is the chance of so few hits at the level promised, or at that of all rows if it is lower."""

    name: str
    hits: int
    rows: int
    p_value: float


def slices(evidence: Evidence) -> list[Slice]:
    """Groups, fifths by region size and by each feature, and the worst slab: the least likely first."""
    covered, found = evidence.covered, []
    if evidence.groups is not None:
        codes = {label: code for code, label in enumerate(dict.fromkeys(evidence.groups))}
        parts = metrics.coverage_by_group(covered, torch.tensor([codes[label] for label in evidence.groups]))
        found += _named([f"group {label}" for label in codes], parts)
    if len((parts := metrics.coverage_by_size(covered, evidence.log_volume)).labels) > 1:
        found += _named(
            [f"region size, part {i + 1} of {len(parts.rows)}" for i in range(len(parts.rows))], parts
        )
    for name, column in zip(evidence.features, evidence.x.T, strict=True):
        if len(values := column.unique()) == 2:
            flag = values.tolist() == [0, 1]
            names = [f"not {name}", name] if flag else [f"{name} = {number(value)}" for value in values]
            found += _named(names, metrics.coverage_by_group(covered, column))
        elif len((parts := metrics.coverage_by_size(covered, column)).labels) > 1:
            ends = [number(end) for end in parts.labels[:-1]]
            middle = [f"{low} < {name} ≤ {high}" for low, high in pairwise(ends)]
            found += _named([f"{name} ≤ {ends[0]}", *middle, f"{name} > {ends[-1]}"], parts)
    if (slab := metrics.worst_slab_coverage(covered, evidence.x)).rows:
        found.append(("worst slab of the features", slab.hits, slab.rows))

    rate = min(evidence.coverage, covered.double().mean().item())
    tested = [Slice(name, hits, rows, too_few(hits, rows, rate).item()) for name, hits, rows in found]
    return sorted(tested, key=lambda each: each.p_value)


def _named(names: list[str], parts: Slices) -> list[tuple[str, int, int]]:
    return list(zip(names, parts.hits.tolist(), parts.rows.tolist(), strict=True))
