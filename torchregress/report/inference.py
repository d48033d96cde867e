"""The page that says whether to trust a posterior."""

import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from torchregress._utils.sampling import resample
from torchregress.inference import PosteriorEstimator
from torchregress.inference.proposals import Design
from torchregress.inference.simulations import find_difference
from torchregress.metrics.posteriors import (
    sbc_uniformity_pvalue,
    simulation_based_calibration_ranks,
    tarp_coverage,
    typicality_pvalue,
)
from torchregress.report.figures import BLUE, HEIGHT, INK, WIDTH, embed, label, panels
from torchregress.report.findings import LEVEL, Finding, failed, number, passed, skipped
from torchregress.report.page import as_text, write_page
from torchregress.report.posteriors import plot_posterior, plot_ranks, plot_tarp

Replicate = Callable[[Tensor], Tensor]
"""The simulator: from parameters (k, d) to simulations (k, ...)."""

CORNER_DRAWS, MOST_PLOTTED = 10_000, 8
RANKED_DRAWS, REWEIGHTED_DRAWS, PARTICLES = 99, 1000, 500
LEAST_CASES = 20
MOST_ENTRIES_SHOWN = 60

_RESEMBLANCE, _PREDICTIVE = "Resemblance to the simulations", "Posterior predictive check"
_SBC, _TARP = "Simulation-based calibration", "TARP coverage"
_MORE = "Simulate more, or try another method."


class Card(NamedTuple):
    title: str
    finding: Finding
    plot: Figure | None = None


class PosteriorReport:
    """Gathers the checks of a fitted posterior, and writes them as one self-contained page.

    Args:
        names, labels: The parameters' names as text, and as Matplotlib is to show them.
        coverage: That of the credible intervals.

    Attributes:
        metrics: The figures of the checks so far.
        table: The summary of the observation's posterior as text: a header, and a row for each parameter.
    """

    def __init__(
        self, estimator: PosteriorEstimator, names: Sequence[str], labels: Sequence[str], coverage: float
    ) -> None:
        self.fitted, self.names, self.labels, self.coverage = estimator.fitted, names, labels, coverage
        self.metrics: dict[str, Any] = {}
        self.table: list[list[str]] = []
        self.corner: Figure | None = None
        self._cards = {
            title: Card(title, skipped(reason))
            for titles, reason in (
                ((_RESEMBLANCE, _PREDICTIVE), "It needs an observation."),
                ((_SBC, _TARP), f"It needs {LEAST_CASES} test simulations."),
            )
            for title in titles
        }

    @property
    def cards(self) -> list[Card]:
        return list(self._cards.values())

    def check_observation(self, observed: Any, x: Tensor, replicate: Replicate | None, count: int) -> None:
        """Summarise the first observation's posterior, and compare it with simulations.

        Args:
            x: The simulations that trained.
            replicate: The simulator, which is run for `count` draws of the posterior.
        """
        first = self.fitted.summaries.observations(observed)[:1]
        posterior = self.fitted.posterior(first)
        draws = posterior.sample((CORNER_DRAWS,))[:, 0]
        figures = torch.cat(
            [posterior.mean, posterior.stddev, posterior.mode, *posterior.interval(self.coverage)]
        )
        self.table = [["parameter", "mean", "standard deviation", "mode", "lower", "upper"]]
        self.table += [
            [name, *_digits(*row)] for name, row in zip(self.names, figures.T.tolist(), strict=True)
        ]
        self.corner = plot_posterior(draws[:, :MOST_PLOTTED], labels=self.labels[:MOST_PLOTTED])
        self.metrics["entropy"] = -posterior.log_prob(draws[:, None]).mean().item()

        fault = (
            "The prior or the simulator cannot produce it, so its posterior is a guess. Check its units too."
        )
        self._compare(_RESEMBLANCE, "resemblance_p", first[0], x, "simulations", fault)
        if replicate is None or count < LEAST_CASES:
            self._add(
                _PREDICTIVE, skipped(f"It needs the simulator, and {2 * LEAST_CASES} test simulations.")
            )
            return
        fault = "Either the posterior is wrong, or no parameters reproduce the observation."
        self._compare(_PREDICTIVE, "predictive_p", first[0], replicate(draws[:count]), "replicates", fault)

    def check_calibration(self, theta: Tensor, x: Tensor, design: Design | None = None) -> None:
        """Check the posteriors of simulations that did not train.

        Args:
            design: Where their parameters were drawn, after rounds. The posteriors are then reweighted to it,
                and only the half nearest the observation count, since the network is not meant for others.
        """
        prior, summaries = self.fitted.prior, self.fitted.summaries
        usable = summaries.succeeded(x) & prior.log_prob(theta).isfinite()
        if design is None and find_difference(prior, theta[theta.isfinite().all(1)]):
            for title in (_SBC, _TARP):
                self._add(title, skipped("It needs parameters that were drawn from the prior."))
            return
        theta, x = theta[usable].cpu(), x[usable]
        if design is not None and len(x) >= LEAST_CASES:
            theta, x = (values[self._nearest_half(x)] for values in (theta, x))
        if len(x) < LEAST_CASES:
            return
        posterior = self.fitted.posterior(x[:, None], PARTICLES)
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            draws = posterior.sample((RANKED_DRAWS if design is None else REWEIGHTED_DRAWS,)).cpu()
        if design is None:
            self.metrics["nll"] = -posterior.log_prob(theta).mean().item()
        else:
            draws = resample(draws, design.log_ratio(draws), torch.rand(len(x), RANKED_DRAWS))
        self._judge_draws(draws.transpose(0, 1), theta)

    def write(self, path: str | os.PathLike[str], facts: Mapping[str, Any]) -> None:
        """Write the page, with the `facts` of the fit among its figures."""
        write_page(
            path,
            "posterior.html",
            title=f"Posterior by {self.fitted.approach.name}",
            cards=[card._replace(plot=card.plot and embed(card.plot)) for card in self.cards],  # type: ignore[arg-type]
            rows=self.table,
            corner=self.corner and embed(self.corner),
            hidden=max(len(self.names) - MOST_PLOTTED, 0),
            coverage=self.coverage,
            sequential=self.fitted.observed is not None,
            figures=[(name, as_text(value)) for name, value in {**facts, **self.metrics}.items()],
        )

    def _add(self, title: str, finding: Finding, plot: Figure | None = None) -> None:
        self._cards[title] = Card(title, finding, plot)

    def _compare(self, title: str, key: str, observed: Tensor, x: Tensor, noun: str, fault: str) -> None:
        """Test m observations, (m, ...), against simulations."""
        summaries = self.fitted.summaries
        if len(x := x[summaries.succeeded(x)]) < LEAST_CASES:
            return self._add(title, skipped(f"Only {len(x)} {noun} succeeded."))
        entries, seen = summaries.entries(x), summaries.entries(observed)
        values = [typicality_pvalue(entries, each) for each in seen[:MOST_PLOTTED]]
        p = self.metrics[key] = min(1.0, len(values) * min(values))
        if p <= max(LEVEL, 1 / (len(x) + 1)) or (min(values) * (len(x) + 1) < 1.5 and self._far(observed)):
            finding = failed(f"The observation is unlike the {len(x):,} {noun} (p = {number(p)}). {fault}")
        else:
            finding = passed(f"The observation could be one of the {len(x):,} {noun} (p = {number(p)}).")
        self._add(title, finding, _plot_entries(entries, seen[0]))

    def _far(self, observed: Tensor) -> bool:
        return bool(self.fitted.far_outside(observed[None]))

    def _nearest_half(self, x: Tensor) -> Tensor:
        """A choice by x alone, which leaves the checks valid."""
        assert self.fitted.observed is not None
        summaries = self.fitted.summaries
        offsets = (summaries(x[:, None])[:, 0] - summaries(self.fitted.observed)[0].mean(0)).abs()
        distances = (offsets / offsets.mean(0)).nan_to_num(0).norm(dim=1)
        return distances.argsort()[: math.ceil(len(x) / 2)]

    def _judge_draws(self, draws: Tensor, theta: Tensor) -> None:
        ranks = simulation_based_calibration_ranks(draws, theta)
        sbc = sbc_uniformity_pvalue(ranks, n_bins=min(10, len(theta) // 10), n_posterior_samples=RANKED_DRAWS)
        tarp, p = tarp_coverage(draws, theta), sbc["bonferroni_min_p_value"]
        central = ((ranks + 0.5) / (RANKED_DRAWS + 1) - 0.5).abs() <= self.coverage / 2
        self.metrics |= {"n_test": len(theta), "coverage": central.double().mean().item(), "sbc_p": p}
        self.metrics |= {key: tarp[key] for key in ("tarp_error", "tarp_error_bound")}

        held = f"The {self.coverage:.0%} intervals hold {self.metrics['coverage']:.0%} of the true values."
        if p < LEVEL:
            worst = self.names[int(sbc["p_values"].argmin())]
            finding = failed(f"The ranks of the true {worst} are uneven (p = {number(p)}). {held} {_MORE}")
        else:
            finding = passed(f"The true values' ranks among the draws are even (p = {number(p)}). {held}")
        name, shown = self.fitted.approach.name, slice(3)
        worst_first = sbc["p_values"].argsort()[shown].tolist()
        names = [self.names[j] for j in worst_first]
        self._add(_SBC, finding, plot_ranks({name: ranks[:, worst_first]}, RANKED_DRAWS, names))

        text = (
            f"The joint coverage is off by at most {tarp['tarp_error']:.0%}. Chance alone explains up to "
            f"{tarp['tarp_error_bound']:.0%}."
        )
        exceeded = tarp["tarp_error"] > tarp["tarp_error_bound"]
        self._add(_TARP, failed(f"{text} {_MORE}") if exceeded else passed(text), plot_tarp({name: tarp}))


def _digits(mean: float, deviation: float, *others: float) -> list[str]:
    """Figures with enough digits to show two of the standard deviation's."""
    values = (mean, deviation, *others)
    spare = math.log10(max(map(abs, values)) / deviation) if 0 < deviation < math.inf else 0
    return [f"{value:.{2 if i == 1 else 3 + int(spare)}g}" for i, value in enumerate(values)]


def _plot_entries(entries: Tensor, observed: Tensor) -> Figure:
    """Each entry of the observation, in the standard deviations and the 68% and 95% bands of simulations."""
    shown = torch.linspace(0, len(observed) - 1, min(len(observed), MOST_ENTRIES_SHOWN)).round().long()
    values = entries[:, shown].numpy()
    centre, spread = values.mean(0), np.where(values.std(0) > 0, values.std(0), 1)
    figure, (axis,) = panels(width=WIDTH, height=HEIGHT)
    for tail in (0.025, 0.16):
        ends = np.quantile((values - centre) / spread, [tail, 1 - tail], axis=0)
        axis.vlines(shown, *ends, color=BLUE, alpha=0.3, linewidth=min(12, 160 / len(shown)))
    axis.plot(shown, (observed[shown].numpy() - centre) / spread, "o", color=INK, markersize=3)
    axis.locator_params("x", integer=True)
    label(axis, "entry of the observation", "standard deviations")
    return figure
