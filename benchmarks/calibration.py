"""The cost of calibrating beside a sort, and of a mixture's intervals beside a small network."""

import torch
from torch import nn

from benchmarks.timing import seconds
from torchregress.calibration import CTI, JointBox, SplitConformal
from torchregress.distributions import GaussianMixture

COMPONENTS, MEMBERS = 32, 4
QUICK = {"scores": 10_000, "rows": 4000}


def calibrating(scores: int) -> list[dict]:
    """From predictions and targets to one new row's threshold."""
    y_pred, target, weights = torch.rand(3, scores, dtype=torch.float64)
    cases = {
        "plain": {},
        "weighted": {"weights": weights},
        "grouped": {"groups": torch.randint(10, (scores,))},
    }

    def threshold(rows: dict) -> None:
        calibrator = SplitConformal().calibrate(y_pred, target, **rows)
        calibrator.thresholds(1, **{name: values[:1] for name, values in rows.items()})

    (sorting,) = seconds(target.sort)
    return [
        {
            "case": f"calibrate, {name}",
            "beside": "sort",
            "ratio": seconds(lambda r=rows: threshold(r))[0] / sorting,
        }
        for name, rows in cases.items()
    ]


@torch.no_grad()
def predicting(rows: int) -> list[dict]:
    """From the rows' mixtures, beside the ensemble that would have predicted them."""
    x, size = torch.randn(rows, 8), 3 * COMPONENTS // MEMBERS
    network = nn.Sequential(
        nn.Linear(8, 128), nn.SiLU(), nn.Linear(128, 128), nn.SiLU(), nn.Linear(128, size)
    )
    (passing,) = seconds(lambda: [network(part) for _ in range(MEMBERS) for part in x.split(4096)])
    logits, centres, log_factors = torch.randn(3, rows, COMPONENTS)
    law = GaussianMixture(logits, centres[..., None], (0.4 * log_factors).exp()[..., None, None])
    y = law.sample()
    box, level_set = (each.calibrate(law[:2000], y[:2000]) for each in (JointBox(), CTI(per_row=True)))
    cases = {
        "shortest intervals": lambda: box.predict_interval(law),
        "level-set membership": lambda: level_set.predict_region(law).contains(y),
    }
    return [
        {"case": name, "beside": "network", "ratio": seconds(work)[0] / passing}
        for name, work in cases.items()
    ]


def run(scores: int = 1_000_000, rows: int = 100_000) -> list[dict]:
    return calibrating(scores) + predicting(rows)
