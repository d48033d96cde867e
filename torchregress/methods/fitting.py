"""From rows to a calibrated model: linear start, likelihood, SLS's window, calibration."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from threading import RLock
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from torchregress.data import RegressionDataModule
from torchregress.methods import ranks
from torchregress.methods.devices import placement, shared
from torchregress.methods.network import fit_network
from torchregress.methods.sls import fit_window
from torchregress.methods.training import Stages, Train
from torchregress.model import Model
from torchregress.model.calibrated import single_precision
from torchregress.model.config import Spec
from torchregress.tables import Rows

_TURN = RLock()
"""Threads share torch's generator, so their fits take turns to stay reproducible."""


@dataclass
class Fit:
    """A fitted model, the data as it was split, and what training found, such as K."""

    model: Model
    data: RegressionDataModule
    facts: dict[str, Any]


def fit(spec: Spec, rows: Rows | RegressionDataModule, train: Train | None = None) -> Fit:
    """Split the rows, train the spec's method and calibrate it. The global random state is left alone.

    With `trainer.devices` above 1, every process calls this with the same rows, and gets the same model.

    Args:
        rows: The rows, or the data module that has split them.
        train: What runs each stage, by default `Stages`.
    """
    placement(spec["trainer"])
    with reproducible(spec):
        data = RegressionDataModule(rows, spec) if isinstance(rows, Rows) else rows
        train = train or Stages(spec)
        model, facts = fit_network(spec, data, train)
        if model.window is not None:
            facts |= fit_window(model, data, train)
        if len(data.calibration):
            model.calibrate(data.calibration)
        if shared(spec["trainer"]):
            # Each process has scored every row once, but unlike processors may round differently.
            state, facts = ranks.from_first((model.state_dict(), facts))
            model.load_state_dict(state)
    return Fit(model, data, facts)


@contextmanager
def reproducible(spec: Spec) -> Iterator[None]:
    """Work with the spec's seed and number of threads, and put the caller's back afterwards."""
    threads = spec["trainer"]["threads"]
    with _TURN, torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        before = torch.get_num_threads()
        try:
            with threadpool_limits(threads), single_precision():
                torch.set_num_threads(threads)
                torch.default_generator.manual_seed(spec["seed"])
                yield
        finally:
            torch.set_num_threads(before)
