"""Regions and boxes of every method for several targets, beside the smallest possible region."""

import time
from itertools import product
from typing import Any

import torch
from torch import Tensor

from torchregress._utils.errors import InputError
from torchregress.cli.sources import design
from torchregress.cli.suites import variant
from torchregress.data.synthetic.multivariate import KnownDensity
from torchregress.methods import fit
from torchregress.methods.config import Spec
from torchregress.model import Model
from torchregress.regions import Box, Region
from torchregress.tables import Rows

KEYS = ("dataset", "method")

_OPTIONS = {"sls_low_rank": {"method": "sls", "method.mode": "low_rank"}}


def jobs(spec: Spec) -> list[Spec]:
    grid = product(*(spec["suite"][axis] for axis in ("datasets", "methods", "seeds")))
    return [dict(zip(("dataset", "method", "seed"), job, strict=True)) for job in grid]


def run_job(spec: Spec, job: Spec) -> list[dict[str, Any]]:
    spec = variant(spec, job | _OPTIONS.get(job["method"], {}))
    source = design(spec["dataset"]) if "design" in spec["dataset"] else None
    if not isinstance(source, KnownDensity):
        raise InputError(f"This suite needs a design with a known density, which {job['dataset']} is not.")
    started = time.perf_counter()
    fitted = fit(spec, source.rows(job["seed"]))
    seconds, model, test = time.perf_counter() - started, fitted.model, fitted.data.test
    smallest = source.smallest_log_volume(test.features.to_numpy(), spec["coverage"]).mean()
    sets = {"": (model.region(test), model.interval(test))} | _uncalibrated(model, test)
    return [
        job
        | {"method": job["method"] + label}
        | _measure(region, box, test, smallest)
        | {"fit_seconds": seconds}
        for label, (region, box) in sets.items()
    ]


def _uncalibrated(model: Model, test: Rows) -> dict[str, tuple[Region, tuple[Tensor, Tensor]]]:
    """What one would get by trusting the fit: SLS's own threshold, or a Gaussian's marginal intervals."""
    if model.window is not None:
        region = model.window.region(model.context(model.outputs(model.inputs(test)))).in_units(model.scaler)
        return {", raw": (region, region.bounds())}
    if not model.spec["method"]["name"].endswith("gaussian"):
        return {}
    law, sigmas = model.law(test), torch.special.ndtri(torch.tensor((1 + model.coverage) / 2))
    box = law.mean - sigmas * law.stddev, law.mean + sigmas * law.stddev
    return {f", ±{sigmas:.3f} sigma": (Box(*box), box)}


def _measure(region: Region, box: tuple[Tensor, Tensor], test: Rows, smallest: float) -> dict[str, float]:
    y = torch.tensor(test.y)
    lower, upper = box
    log_volume = region.log_volume().mean()
    inside = (lower <= y) & (y <= upper)
    figures = {
        "coverage": region.contains(y),
        "log_volume": log_volume,
        "volume_ratio": (log_volume - smallest).exp(),
        "box_coverage": inside.all(1),
        "marginal_coverage": inside,
        "box_width": upper - lower,
    }
    return {name: values.double().mean().item() for name, values in figures.items()}
