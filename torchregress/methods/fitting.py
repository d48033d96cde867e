"""From rows to a calibrated model: linear start, likelihood, SLS's window, calibration."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from torchregress.data import RegressionDataModule
from torchregress.methods.network import fit_network
from torchregress.methods.training import train
from torchregress.methods.window import fit_window
from torchregress.model import Model
from torchregress.spec import Spec
from torchregress.tables import Rows


@dataclass
class Fit:
    """A fitted model, the data as it was split, and what training found, such as K."""

    model: Model
    data: RegressionDataModule
    facts: dict[str, Any]


def fit(spec: Spec, rows: Rows) -> Fit:
    """Split the rows, train the spec's method and calibrate it. The global random state is left alone."""
    with _reproducible(spec):
        data = RegressionDataModule(rows, spec)
        run = partial(train, settings=spec["trainer"])
        model, facts = fit_network(spec, data, run)
        if model.window is not None:
            facts |= fit_window(model, data, run)
        if len(data.calibration):
            model.calibrate(data.calibration)
    return Fit(model, data, facts)


@contextmanager
def _reproducible(spec: Spec) -> Iterator[None]:
    threads = torch.get_num_threads()
    try:
        with torch.random.fork_rng(devices=[]), threadpool_limits(spec["trainer"]["threads"]):
            with torch.inference_mode(False), torch.enable_grad():
                torch.set_num_threads(spec["trainer"]["threads"])
                torch.default_generator.manual_seed(spec["seed"])
                yield
    finally:
        torch.set_num_threads(threads)
