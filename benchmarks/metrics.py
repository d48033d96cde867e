"""How the sample-based scores grow with the number of draws, beside one sort of the same draws."""

import math
import time
import timeit
from collections.abc import Callable
from functools import partial

import torch

from torchregress.metrics import crps, energy_score

ROWS = 16
DRAWS = (1_000, 10_000, 100_000)


def seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, timer=time.process_time, number=1, repeat=3))


def run() -> list[dict]:
    """One row for each score and size. `exponent` is the growth since the last size: 2 would be quadratic."""
    rows = []
    for score, d in ((crps, 1), (energy_score, 3)):
        last = None
        for count in DRAWS:
            draws, target = torch.randn(count, ROWS, d, dtype=torch.float64), torch.randn(ROWS, d)
            taken = seconds(partial(score, draws, target))
            sorting = seconds(draws.permute(1, 2, 0).contiguous().sort)
            exponent = None if last is None else math.log10(taken / last)
            rows.append(
                {"metric": score.__name__, "draws": count, "over_sort": taken / sorting, "exponent": exponent}
            )
            last = taken
    return rows


if __name__ == "__main__":
    print(*run(), sep="\n")
