"""The cost of calibrating beside a sort, and of a mixture's intervals beside a small network."""

import time
import timeit
from collections.abc import Callable

import torch
from torch import nn

from torchregress.calibration import CTI, JointBox, SplitConformal
from torchregress.distributions import GaussianMixture

SCORES, ROWS, COMPONENTS, MEMBERS = 1_000_000, 100_000, 32, 4


def seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, timer=time.process_time, number=1, repeat=3))


def calibrating() -> list[dict]:
    """From a million predictions and targets to one new row's threshold."""
    y_pred, target, weights = torch.rand(3, SCORES, dtype=torch.float64)
    cases = {
        "plain": {},
        "weighted": {"weights": weights},
        "grouped": {"groups": torch.randint(10, (SCORES,))},
    }

    def threshold(rows: dict) -> None:
        calibrator = SplitConformal().calibrate(y_pred, target, **rows)
        calibrator.thresholds(1, **{name: values[:1] for name, values in rows.items()})

    sorting = seconds(target.sort)
    return [
        {
            "case": f"calibrate, {name}",
            "beside": "sort",
            "ratio": seconds(lambda r=rows: threshold(r)) / sorting,
        }
        for name, rows in cases.items()
    ]


@torch.no_grad()
def predicting() -> list[dict]:
    """From the mixtures of 100,000 rows, beside the ensemble that would have predicted them."""
    x, size = torch.randn(ROWS, 8), 3 * COMPONENTS // MEMBERS
    network = nn.Sequential(
        nn.Linear(8, 128), nn.SiLU(), nn.Linear(128, 128), nn.SiLU(), nn.Linear(128, size)
    )
    passing = seconds(lambda: [network(part) for _ in range(MEMBERS) for part in x.split(4096)])
    logits, centres, log_factors = torch.randn(3, ROWS, COMPONENTS)
    law = GaussianMixture(logits, centres[..., None], (0.4 * log_factors).exp()[..., None, None])
    y = law.sample()
    box, level_set = (each.calibrate(law[:2000], y[:2000]) for each in (JointBox(), CTI(per_row=True)))
    cases = {
        "shortest intervals": lambda: box.predict_interval(law),
        "level-set membership": lambda: level_set.predict_region(law).contains(y),
    }
    return [
        {"case": name, "beside": "network", "ratio": seconds(work) / passing} for name, work in cases.items()
    ]


def run() -> list[dict]:
    torch.manual_seed(0)
    return calibrating() + predicting()


if __name__ == "__main__":
    print(*run(), sep="\n")
