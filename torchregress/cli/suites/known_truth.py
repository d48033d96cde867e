"""Suites on synthetic data sets, which measure each method's distance from the known truth."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchregress import metrics
from torchregress._utils.batches import Batch
from torchregress._utils.errors import InputError, require_known
from torchregress._utils.registry import register
from torchregress.cli.sources import design
from torchregress.cli.suites.base import GridSuite, Job, Options, Suite, listed
from torchregress.data.synthetic import SyntheticData
from torchregress.data.synthetic.multivariate import KnownDensity
from torchregress.data.synthetic.pathologies import Pathology
from torchregress.methods.building import build_method
from torchregress.methods.config import Config
from torchregress.model import Model
from torchregress.regions import Box, Region
from torchregress.tables import Rows

T = TypeVar("T", bound=SyntheticData)

PROBES = 2000
"""How many rows the distance from the truth is measured on."""


@register
@dataclass
class MultivariateSuite(GridSuite):
    """A grid of data sets that are each a `KnownDensity`, whose smallest possible region is known.

    Args:
        sigma_boxes: The methods to show also by their own mean ± so many standard deviations.
    """

    columns: Sequence[str] | None = None
    sigma_boxes: Sequence[str] = ()

    notes = "Regions and boxes of every method for several targets, beside the smallest possible region."

    def run(self, job: Job) -> list[dict[str, Any]]:
        (options,) = self.fits(job)
        source = _source(Config.parse(self.compose(options)), KnownDensity)
        fitted = self.fit(options, source.rows(job["seed"]))
        model, rows = fitted.model, fitted.data.test
        smallest = source.smallest_log_volume(rows.features.to_numpy(), model.coverage).mean()
        test = model.batch(rows)
        sets = {"": (model.region(test), model.interval(test))} | _raw_window(model, test)
        if job["method"] in self.sigma_boxes:
            sets |= _sigma_box(model, test)
        return [
            {"method": job["method"] + label}
            | _measure(region, box, test["y"], smallest)
            | {"fit_seconds": fitted.facts["fit_seconds"]}
            for label, (region, box) in sets.items()
        ]


@register
@dataclass
class PathologySuite(Suite):
    """Methods beside a plain baseline, on data sets that are each a `Pathology`.

    Args:
        methods: For each data set, its baseline and then the others.
        seeds: The table has the mean and the standard error over these.
        datasets: Some of those in `methods`, by default all.
    """

    methods: Mapping[str, Sequence[str]]
    seeds: Sequence[int] = (0,)
    datasets: Sequence[str] | None = None

    keys = ("dataset", "metric", "method")
    columns = ("error", "error_over_baseline", "coverage", "width", "fit_seconds")
    notes = (
        "Each pathology's methods beside a plain baseline, which comes first. The error is a distance from "
        "the design's known truth. Above 1 in error_over_baseline, a method lost. A baseline gets the "
        "exposure as a feature, and ignores censoring, propensities and measurement errors. Coverage and "
        "width are those of the calibrated intervals on test rows."
    )

    def jobs(self) -> list[Job]:
        datasets = listed(self, "datasets") if self.datasets else list(self.methods)
        require_known("data set of this suite", datasets, self.methods)
        return [{"dataset": name, "seed": seed} for name, seed in product(datasets, listed(self, "seeds"))]

    def fits(self, job: Job) -> list[Options]:
        return [job | {"method": name} for name in self.methods[job["dataset"]]]

    def run(self, job: Job) -> list[dict[str, Any]]:
        results = [self._compare(options) for options in self.fits(job)]
        return [each | {"error_over_baseline": each["error"] / results[0]["error"]} for each in results]

    def _compare(self, options: Options) -> dict[str, Any]:
        config = Config.parse(self.compose(options))
        source = _source(config, Pathology)
        rows = source.rows(config.seed)
        read = build_method(config).build_loss(rows.features.shape[1], 1).roles
        fitted = self.fit(options, _as_read(rows, read))
        model, test = fitted.model, fitted.data.test

        x, truth = source.probe(PROBES, np.random.default_rng([config.seed, 1]))
        neutral = {"exposure": np.ones(len(x))} if "exposure" in rows.extras else {}
        neutral |= {} if rows.x_error is None else {"x_error": np.zeros_like(x)}
        estimate = _estimate(model, _as_read(Rows.from_arrays(x, **neutral), read), source.levels)
        error = np.sqrt(np.mean((estimate.numpy(force=True) - truth) ** 2))
        figures = {"error": float(error), "fit_seconds": fitted.facts["fit_seconds"]}
        # A censored test row cannot say whether it was covered.
        if "lower" not in rows.extras:
            box = model.interval(test)
            figures["coverage"] = metrics.joint_coverage(box, torch.tensor(test.y)).item()
            figures["width"] = metrics.interval_width(box).item()
        return {"metric": source.metric, "method": options["method"]} | figures


def _source(config: Config, kind: type[T]) -> T:
    if not isinstance(source := design(config.dataset), kind):
        raise InputError(f"This suite needs data sets whose truth it knows: subclasses of {kind.__name__}.")
    return source


def _raw_window(model: Model, test: Batch) -> dict[str, tuple[Region, tuple[Tensor, Tensor]]]:
    """What one would get by trusting a frontier's own threshold, if the model has one."""
    if model.window is None:
        return {}
    region = model.window.region(model.context(model.outputs(model.inputs(test)))).in_units(model.scaler)
    return {", raw": (region, region.bounds())}


def _sigma_box(model: Model, test: Batch) -> dict[str, tuple[Region, tuple[Tensor, Tensor]]]:
    """The intervals that would each cover a Gaussian target on its own."""
    law, sigmas = model.law(test), torch.special.ndtri(torch.tensor((1 + model.coverage) / 2))
    box = law.mean - sigmas * law.stddev, law.mean + sigmas * law.stddev
    return {f", ±{sigmas:.3f} sigma": (Box(*box), box)}


def _measure(region: Region, box: tuple[Tensor, Tensor], y: Tensor, smallest: float) -> dict[str, float]:
    log_volume = metrics.log_volume(region)
    figures = {
        "coverage": metrics.joint_coverage(region, y),
        "log_volume": log_volume,
        "volume_ratio": (log_volume - smallest).exp(),
        "box_coverage": metrics.joint_coverage(box, y),
        "marginal_coverage": metrics.marginal_coverage(box, y).mean(),
        "box_width": metrics.interval_width(box).mean(),
    }
    return {name: value.item() for name, value in figures.items()}


def _as_read(rows: Rows, read: frozenset[str]) -> Rows:
    """The rows as someone would give them to a method that reads only these roles."""
    if "exposure" in rows.extras.keys() - read:
        rows = replace(rows, features=rows.features.assign(exposure=rows.extras["exposure"]))
    extras = {role: column for role, column in rows.extras.items() if role in read}
    return replace(rows, extras=extras, x_error=rows.x_error if "x_error" in read else None)


def _estimate(model: Model, rows: Rows, levels: tuple[float, ...] | None) -> Tensor:
    """The mean, or the quantiles. A method that has none offers its point or its interval in their place."""
    if levels is None:
        return model.point(rows)[:, 0]
    try:
        return model.quantiles(rows, list(levels))[..., 0]
    except InputError:
        return model.point(rows) if len(levels) == 1 else torch.cat(model.interval(rows), 1)
