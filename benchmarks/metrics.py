"""How the sample-based scores grow with the number of draws, beside one sort of the same draws."""

import math
from functools import partial

import torch

from benchmarks.timing import seconds
from torchregress.metrics import crps, energy_score

ROWS = 16
QUICK = {"counts": (100, 1000)}


def run(counts: tuple[int, ...] = (1000, 10_000, 100_000)) -> list[dict]:
    """One row for each score and size. `exponent` is the growth since the last size: 2 would be quadratic."""
    rows = []
    for score, d in ((crps, 1), (energy_score, 3)):
        last = None
        for count in counts:
            draws, target = torch.randn(count, ROWS, d, dtype=torch.float64), torch.randn(ROWS, d)
            taken, sorting = seconds(partial(score, draws, target), draws.permute(1, 2, 0).contiguous().sort)
            exponent = None if last is None else math.log10(taken / last)
            rows.append(
                {"metric": score.__name__, "draws": count, "over_sort": taken / sorting, "exponent": exponent}
            )
            last = taken
    return rows
