import subprocess
import sys

import pytest
import torch
from torch.distributions import Normal
from torchmetrics import MetricCollection

from torchregress import metrics as m

generator = torch.Generator().manual_seed(0)
X, Y, MEAN = (torch.randn(101, 2, generator=generator) for _ in range(3))
X = X[X[:, 1].argsort()]
GROUPS, LAW = torch.arange(101) // 40, Normal(MEAN, 1 + X.abs())
ONE, UPPER = Normal(MEAN[:, 0], 1), Y[:, 0].where(X[:, 0] > 0, torch.inf)
COVERED, SIZE = m.joint_coverage(LAW, Y, 0.8, reduction="none"), m.log_volume(LAW, 0.8, reduction="none")
DRAWS = torch.randn(101, 5, 2, generator=generator)


def plain(rows):
    return Normal(LAW.loc[rows], LAW.scale[rows]), Y[rows]


def censored(rows):
    return Normal(MEAN[rows, 0], 1), Y[rows, 0], UPPER[rows]


CASES = {
    "rmse": (m.RMSE, plain, m.rmse(LAW, Y)),
    "nll": (m.NLL, plain, m.nll(LAW, Y)),
    "crps": (m.CRPS, plain, m.crps(LAW, Y)),
    "energy": (
        m.EnergyScore,
        lambda r: (DRAWS[r].transpose(0, 1), Y[r]),
        m.energy_score(DRAWS.transpose(0, 1), Y),
    ),
    "pinball": (
        lambda: m.PinballScore([0.3]),
        lambda r: (MEAN[r, None], Y[r]),
        m.pinball_score(MEAN[:, None], Y, [0.3]),
    ),
    "interval": (lambda: m.IntervalScore(0.8), plain, m.interval_score(LAW, Y, 0.8)),
    "joint": (lambda: m.JointCoverage(0.8), plain, m.joint_coverage(LAW, Y, 0.8)),
    "marginal": (lambda: m.MarginalCoverage(0.8, 2), plain, m.marginal_coverage(LAW, Y, 0.8)),
    "width": (lambda: m.IntervalWidth(0.8, 2), plain, m.interval_width(LAW, 0.8)),
    "volume": (lambda: m.LogVolume(0.8), plain, SIZE.mean()),
    "calibration": (lambda: m.CalibrationError(2), plain, m.calibration_error(LAW, Y)),
    "pit": (
        lambda: m.PITHistogram(4, 2),
        plain,
        torch.stack([u.histc(4, 0, 1) / 101 for u in LAW.cdf(Y).T], 1),
    ),
    "censored_nll": (m.CensoredNLL, censored, m.censored_nll(ONE, Y[:, 0], UPPER)),
    "censored": (lambda: m.CensoredCoverage(0.8), censored, m.censored_coverage(ONE, Y[:, 0], UPPER, 0.8)),
    "frequency": (lambda: m.ErrorByFrequency(Y), plain, m.error_by_frequency(LAW, Y, Y)),
    "group": (
        lambda: m.CoverageByGroup(3, 0.8),
        lambda r: (*plain(r), GROUPS[r]),
        m.coverage_by_group(COVERED, GROUPS).coverage,
    ),
    "size": (lambda: m.CoverageBySize(3, 0.8), plain, m.coverage_by_size(COVERED, SIZE, 3).coverage),
    "slab": (
        lambda: m.WorstSlabCoverage(level=0.8),
        lambda r: (*plain(r), X[r]),
        torch.tensor(m.worst_slab_coverage(COVERED, X).coverage),
    ),
}


def check(name, batches):
    build, arguments, expected = CASES[name]
    metric = build()
    for rows in batches:
        metric(*arguments(rows))
    torch.testing.assert_close(metric.compute(), expected, check_dtype=False, rtol=1e-6, atol=1e-6)
    return metric


@pytest.mark.parametrize("name", CASES)
def test_uneven_shuffled_batches_give_the_functions_value(name):
    check(name, torch.randperm(101).split([3, 70, 28]))


def run_rank(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for sizes in ([80, 21], [101, 0]):
        rows = torch.arange(101).split(sizes)[rank]
        results = {name: check(name, [rows] if len(rows) else []) for name in CASES}
        assert results["joint"].interval() == m.binomial_interval(int(COVERED.sum()), 101)
    torch.distributed.destroy_process_group()


def test_two_ranks_count_each_row_once_even_if_one_has_none(tmp_path):
    command = [sys.executable, "-W", "ignore", __file__, str(tmp_path / "store")]
    ranks = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
    try:
        assert [rank.wait(180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_metrics_that_agree_on_the_first_batch_stay_apart_in_a_collection():
    collection = MetricCollection(
        {
            "central": m.JointCoverage(0.5),
            "most": m.JointCoverage(0.99),
            "size_half": m.CoverageBySize(1, 0.5),
            "size_most": m.CoverageBySize(1, 0.99),
        }
    )
    for y in (0.0, 2.0):
        collection.update(Normal(torch.zeros(4), 1), torch.full((4,), y))
    expected = {"central": 0.5, "most": 1, "size_half": 0.5, "size_most": 1}
    assert {name: value.item() for name, value in collection.compute().items()} == expected


def test_the_functions_do_not_import_torchmetrics():
    code = "import sys, torchregress.metrics; sys.exit('torchmetrics' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


if __name__ == "__main__":
    run_rank(int(sys.argv[2]), sys.argv[1])
