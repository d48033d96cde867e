"""Each pathology's methods beside a plain baseline, which comes first.

The error is a distance from the design's known truth. Above 1 in error_over_baseline, a method lost. A
baseline gets the exposure as a feature, and ignores censoring, propensities and measurement errors. Coverage
and width are those of the calibrated intervals on test rows.
"""

import time
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch

from torchregress._utils.errors import InputError, unknown
from torchregress._utils.registry import registered
from torchregress.cli.sources import design
from torchregress.cli.suites import variant
from torchregress.data.synthetic.pathologies import Pathology
from torchregress.losses import Loss
from torchregress.methods import fit
from torchregress.methods.config import Spec
from torchregress.model import Model
from torchregress.model.encoding import roles
from torchregress.tables import Rows

KEYS = ("dataset", "metric", "method")
COLUMNS = ("error", "error_over_baseline", "coverage", "width", "fit_seconds")

_PROBES = 2000


def jobs(spec: Spec) -> list[Spec]:
    methods = spec["suite"]["methods"]
    for name in (datasets := spec["suite"]["datasets"] or list(methods)):
        if name not in methods:
            raise unknown("data set of this suite", name, methods)
    return [{"dataset": name, "seed": seed} for name, seed in product(datasets, spec["suite"]["seeds"])]


def run_job(spec: Spec, job: Spec) -> list[dict[str, Any]]:
    results = [
        _run(variant(spec, job | {"method": name})) for name in spec["suite"]["methods"][job["dataset"]]
    ]
    ratios = [result["error"] / results[0]["error"] for result in results]
    return [
        job | result | {"error_over_baseline": ratio} for result, ratio in zip(results, ratios, strict=True)
    ]


def _run(spec: Spec) -> dict[str, Any]:
    if not isinstance(source := design(spec["dataset"]), Pathology):
        raise InputError(f"This suite needs a pathology's design, which {spec['dataset']['name']} is not.")
    rows, read = source.rows(spec["seed"]), registered(Loss)[spec["method"]["loss"]].roles
    started = time.perf_counter()
    fitted = fit(spec, _as_read(rows, read))
    seconds, model = time.perf_counter() - started, fitted.model

    x, truth = source.probe(_PROBES, np.random.default_rng([spec["seed"], 1]))
    neutral = {"exposure": np.ones(len(x)), "x_error": np.zeros_like(x)}
    probes = _as_read(
        Rows.from_arrays(x, **{role: neutral[role] for role in roles(rows) & set(neutral)}), read
    )
    error = np.sqrt(np.mean((_estimate(model, probes, source.levels).numpy(force=True) - truth) ** 2))
    figures = {"error": float(error), "fit_seconds": seconds}
    # A censored test row cannot say whether it was covered.
    figures |= {} if "lower" in rows.extras else _intervals(model, fitted.data.test)
    return {"metric": source.metric, "method": spec["method"]["name"]} | figures


def _as_read(rows: Rows, read: frozenset[str]) -> Rows:
    """The rows as someone would give them to a method that reads only these roles."""
    if "exposure" in rows.extras.keys() - read:
        rows = replace(rows, features=rows.features.assign(exposure=rows.extras["exposure"]))
    extras = {role: column for role, column in rows.extras.items() if role in read}
    return replace(rows, extras=extras, x_error=rows.x_error if "x_error" in read else None)


def _estimate(model: Model, rows: Rows, levels: tuple[float, ...] | None) -> torch.Tensor:
    """The mean, or the quantiles. A method that has none offers its point or its interval in their place."""
    if levels is None:
        return model.point(rows)[:, 0]
    try:
        return model.quantiles(rows, list(levels))[..., 0]
    except InputError:
        return model.point(rows) if len(levels) == 1 else torch.cat(model.interval(rows), 1)


def _intervals(model: Model, test: Rows) -> dict[str, float]:
    y = torch.tensor(test.y)
    lower, upper = (end.cpu() for end in model.interval(test))
    inside = (lower <= y) & (y <= upper)
    return {"coverage": inside.double().mean().item(), "width": (upper - lower).mean().item()}
