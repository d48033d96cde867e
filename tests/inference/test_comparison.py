import json
from dataclasses import replace

import pytest
import torch

from examples import contrastive_flow_parameter_estimation as example
from torchregress._utils.errors import InputError
from torchregress.cli.sources import design
from torchregress.cli.suites.contrastive import ContrastiveSuite
from torchregress.data.synthetic import pseudo_experiments
from torchregress.methods.config import compose, compose_spec
from torchregress.metrics import simulation_based_calibration_ranks, tarp_coverage
from torchregress.report.posteriors import plot_posterior, plot_ranks, plot_tarp

SMALL = {"n_train": 256, "mu_grid_size": 11, "nuisance_grid_size": 9}


def test_summaries_match_the_mixtures_moments():
    mu, nu = 1.2, -0.4
    proportion, means = 0.228, torch.tensor([1.6 * mu + 0.35 * nu, 0.8 * nu])
    events = torch.distributions.MixtureSameFamily(
        torch.distributions.Categorical(torch.tensor([proportion, 1 - proportion])),
        torch.distributions.Normal(means, torch.tensor([0.7, 1.11])),
    )
    theta = torch.tensor([[mu, nu]]).expand(200, 2)
    fixed, leaky = (pseudo_experiments.simulate(theta, 2000, leaky).mean(0) for leaky in (False, True))
    assert fixed[:2].tolist() == pytest.approx([events.mean.item(), events.stddev.item()], abs=0.01)
    assert events.cdf(fixed[3:6]).tolist() == pytest.approx([0.1, 0.5, 0.9], abs=0.005)
    above = 1 - events.cdf(torch.tensor([1.5, 0.6, 0.6 + 0.4 * nu]))
    assert [*fixed[6:].tolist(), leaky[7].item()] == pytest.approx(above.tolist(), abs=0.005)


def test_the_data_set_is_seeded_and_does_not_leak_by_default():
    dataset = compose({"dataset": "pseudo_experiments"}).dataset
    rows, leaky = design(dataset).rows(3), design(dataset | {"leaky": True}).rows(3)
    assert rows.targets == ["mu", "nuisance"] and len(rows) == 2000
    assert rows.features.columns[(rows.features != leaky.features).any()].tolist() == ["above_cut"]


def test_every_method_of_the_comparison_beats_the_prior(tmp_path):
    cfg = example.ContrastiveFlowComparisonConfig(n_test=60, epochs=1, flow_transforms=2, **SMALL)
    rows = example.run_comparison(cfg, tmp_path / "summary.json")
    assert json.loads((tmp_path / "summary.json").read_text()) == rows and len(rows) == 5
    for row in rows:
        # The prior's median errs by 0.275.
        assert row["ParamMAE"] < 0.15 and 0 < row["ParamMAE_se"] < 0.02 and row["Rank_acc"] > 0.6
        assert {"Method", "Dim0_MAE", "Dim1_MAE", "SBC_min_p", "TARP_err", "train_s", "eval_s"} < set(row)


def test_the_demo_recovers_the_parameters_and_plots_its_scan(tmp_path):
    cfg = example.ContrastiveFlowConfig(n_epochs=1, n_transforms=1, **SMALL)
    errors = example.run_demo(replace(cfg, plot_path=str(tmp_path / "scan.png")))
    assert errors["mu_mae"] < 0.14 and errors["nuisance_mae"] < 0.18
    assert (tmp_path / "scan.png").read_bytes().startswith(b"\x89PNG")


def test_the_suite_names_its_methods():
    with pytest.raises(InputError, match="NeuralRatio"):
        ContrastiveSuite.of(compose_spec({"suite": "contrastive_compare", "suite.methods": ["Ratio"]})).jobs()


def test_plots_show_their_data_and_keep_names_as_text(tmp_path):
    draws, truth, names = 0.5 * torch.randn(400, 99, 2), torch.randn(400, 2), [r"$\bad{$", "b"]
    ranks = plot_ranks({"narrow": simulation_based_calibration_ranks(draws, truth)}, 99, names)
    band, bars = (patch.get_data().values for patch in ranks.axes[0].patches)
    assert bars.mean() == pytest.approx(1) and bars[0] > band[0] > bars[5]
    result = tarp_coverage(draws, truth)
    tarp, corner = plot_tarp({"narrow": result}), plot_posterior(draws[0], truth[0], names)
    assert tarp.axes[0].lines[0].get_ydata().tolist() == result["coverage"].tolist()
    assert corner.axes[0].lines[0].get_xdata()[0] == truth[0, 0].item()
    for figure in (ranks, corner):
        figure.savefig(tmp_path / "figure.png", dpi=30)
