"""One run of `dataset=simulator`: simulate, fit the posterior, check it, and write the folder."""

import shutil
import sys
import textwrap
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchregress._utils import configs
from torchregress._utils.errors import InputError
from torchregress.cli import folders
from torchregress.cli.folders import RunFolder, write_json
from torchregress.cli.inputs import load_arrays
from torchregress.cli.posteriors import read_observations, summary_table
from torchregress.cli.processes import allow_workers
from torchregress.cli.provenance import file_digest
from torchregress.cli.run import estimator_options, seeded_run
from torchregress.cli.settings import key_of
from torchregress.cli.simulators import SavedSimulator, SimulatorConfig
from torchregress.distributions.priors import Prior
from torchregress.inference import PosteriorEstimator, Rounds
from torchregress.inference.proposals import Design
from torchregress.inference.sequential import seed_for
from torchregress.inference.summaries import as_numbers, summaries_for
from torchregress.methods.building import build_part
from torchregress.methods.config import Config, Spec, defaults
from torchregress.methods.devices import shared
from torchregress.model.model import seeded
from torchregress.report.inference import PosteriorReport
from torchregress.report.posteriors import axis_labels
from torchregress.tables import write_batches


@dataclass
class Simulated:
    """The pairs that trained, and those that are kept for the checks.

    Attributes:
        design: Where the test parameters were drawn, if that was not the prior.
    """

    theta: Tensor
    x: Tensor
    test: tuple[Tensor, Tensor] | None = None
    design: Design | None = None


def run(spec: Spec, config: Config, folder: RunFolder, brief: bool = False) -> dict[str, Any]:
    """Fill a claimed folder, using any simulations that it holds already, and return the metrics.

    Args:
        brief: Whether to print nothing, as in a sweep.
    """
    allow_workers()
    settings = SimulatorConfig.parse(spec["dataset"], configs.read("dataset/simulator"))
    _require_same_observations(spec)
    progress = config.trainer.progress and not brief
    with seeded_run(config), _printing_warnings():
        prior, names = settings.build_prior()
        labels = axis_labels(names, len(names), settings.labels)
        embedding = _embedding(spec, config)
        estimator = PosteriorEstimator(
            prior,
            settings.inference,
            embedding=embedding,
            random_state=config.seed,
            options=_options(spec, config),
        )
        estimator.checked_options()
        kind = summaries_for(embedding)
        observed, columns = None, list[str]()
        if settings.observed is not None:
            observed, _, columns = read_observations(str(settings.observed))
        started, simulate = time.perf_counter(), None
        if settings.simulator is None:
            data = _fit_to_file(estimator, settings, config.seed)
        else:
            simulate = SavedSimulator(
                settings.build_simulator(), kind, settings, folder.jobs, config.seed, progress
            )
            data = _fit_to_simulator(estimator, simulate, observed, folder)
        facts = estimator.facts_ | {"fit_seconds": time.perf_counter() - started}

        estimator.model_.metadata |= {"names": names, "columns": columns, "coverage": config.coverage}
        if embedding is not None:
            estimator.model_.metadata["backbone"] = build_part(config.backbone).state()["arguments"]
        with folder.writing(folders.MODEL) as draft:
            estimator.save(draft)
        if simulate is not None:
            with folder.writing(folders.SIMULATIONS) as draft:
                np.savez(draft, theta=data.theta.numpy(force=True), x=data.x.numpy())
        report = PosteriorReport(estimator, names, labels, config.coverage)
        if observed is not None:
            with folder.writing(folders.PREDICTIONS) as draft:
                write_batches(draft, [summary_table(estimator, observed, names, config.coverage)])
            replicate = None if simulate is None else partial(simulate, "predictive")
            report.check_observation(observed, data.x, replicate, settings.n_test // 2)
        if data.test is not None:
            report.check_calibration(*data.test, data.design)
        with folder.writing(folders.REPORT) as draft:
            report.write(draft, facts)
    metrics = facts | report.metrics
    # Written last, so that it marks a finished run.
    with folder.writing(folders.METRICS) as draft:
        write_json(draft, metrics)
    folder.remove(folders.CHECKPOINT)
    shutil.rmtree(folder.jobs, ignore_errors=True)
    if not brief:
        print("", *_summary(report, facts), f"{'Results':<11}{folder.path}", sep="\n")
    return metrics


def _require_same_observations(spec: Spec) -> None:
    path, digest = spec["dataset"].get("observed"), spec["provenance"].get("observed_sha256")
    if digest is not None and file_digest(Path(str(path))) != digest:
        raise InputError(f"{path} has changed since the run began. Restore it, or start anew.")


def _embedding(spec: Spec, config: Config) -> nn.Module | None:
    """A backbone of the user's own is the posterior's embedding."""
    if "_target_" not in spec["backbone"]:
        return None
    if not isinstance(network := build_part(config.backbone).build(), nn.Module):
        raise InputError(f"A backbone must be a torch module, which {config.backbone.name} is not.")
    return network.requires_grad_(False) if config.frozen else network


def _options(spec: Spec, config: Config) -> Spec:
    """The estimator's options: what differs from the defaults, and a method that is named although usual."""
    if shared(config.trainer):
        raise InputError("A posterior's networks are too small for trainer=ddp. See dataset.n_jobs.")
    usual, options = defaults()["trainer"], estimator_options(spec)
    options = {key: value for key, value in options.items() if key != "backbone.frozen"}
    if spec["trainer"]["test_fraction"] != usual["test_fraction"]:
        raise InputError("A simulator's run would ignore trainer.test_fraction. Set dataset.n_test.")
    del options["trainer.test_fraction"]
    for key in ("accelerator", "logger", "checkpoint_seconds", "rows_in_memory"):
        if spec["trainer"][key] != usual[key]:
            options[f"trainer.{key}"] = spec["trainer"][key]
    named = "method" in map(key_of, spec["provenance"]["overrides"]) or config.name != "mdn"
    return {"method": config.name} | options if named and "method" not in options else options


def _fit_to_file(estimator: PosteriorEstimator, settings: SimulatorConfig, seed: int) -> Simulated:
    arrays = load_arrays(str(settings.path))
    if not {"theta", "x"} <= arrays.keys():
        raise InputError(f"{settings.path} must be an .npz file with arrays theta and x.")
    theta, x = as_numbers("theta", arrays["theta"]), summaries_for(estimator.embedding).read("x", arrays["x"])
    if len(theta) != len(x) or settings.n_test > len(x) // 2:
        raise InputError(
            f"{settings.path} has {len(theta)} rows of theta and {len(x)} of x. It needs as many of each, "
            f"and twice dataset.n_test, which is {settings.n_test}."
        )
    theta = theta.reshape(len(theta), -1)
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))
    test, train = order.tensor_split([settings.n_test])
    estimator.fit(theta[train], x[train])
    return Simulated(theta[train], x[train], (theta[test], x[test]) if len(test) else None)


def _fit_to_simulator(
    estimator: PosteriorEstimator, simulate: SavedSimulator, observed: Any, folder: RunFolder
) -> Simulated:
    settings, prior = simulate.config, Prior(estimator.prior)
    single = observed is not None and len(observed) == 1
    if single if settings.sequential is None else settings.sequential:
        rounds = _run_rounds(estimator, simulate, observed, folder)
        data = Simulated(rounds.theta, rounds.x, design=rounds.like_latest(settings.n_test))
    else:
        theta = prior.points(settings.simulations, simulate.seed)
        data = Simulated(theta, simulate("training", theta))
        estimator.fit(data.theta, data.x)
    if settings.n_test:
        with seeded(seed_for(simulate.seed, "test")):
            theta = prior.sample(settings.n_test) if data.design is None else data.design.sample()
        data.test = theta, simulate("test", theta)
    return data


def _run_rounds(
    estimator: PosteriorEstimator, simulate: SavedSimulator, observed: Any, folder: RunFolder
) -> Rounds:
    rounds = Rounds(estimator, observed, simulate.config.simulations)
    if folder.owns(folders.CHECKPOINT):
        path = folder.path / folders.CHECKPOINT
        rounds = Rounds.load(path, estimator.prior, estimator.embedding, estimator.options)
        rounds.estimator = estimator
    while rounds.remaining:
        theta = rounds.ask()
        with folder.writing(folders.CHECKPOINT) as draft:
            rounds.save(draft)
        rounds.tell(simulate(f"round{len(rounds.sizes) + 1}", theta))
    rounds.fit()
    return rounds


def _summary(report: PosteriorReport, facts: dict[str, Any]) -> Iterator[str]:
    rounds = f" in {len(facts['rounds'])} rounds" if "rounds" in facts else ""
    failed = f", and {facts['n_dropped']:,} that failed" if facts["n_dropped"] else ""
    yield f"{'Fitted':<11}{facts['method']} to {facts['n_simulations']:,} simulations{rounds}{failed}"
    for name, mean, deviation, _, lower, upper in report.table[1:]:
        yield f"{name:<10} {mean} ± {deviation}, with {report.coverage:.0%} between {lower} and {upper}"
    for card in report.cards:
        text = f"{card.finding.verdict.upper():<11}{card.title}. {card.finding.text}"
        yield textwrap.fill(text, 110, subsequent_indent=11 * " ")


@contextmanager
def _printing_warnings() -> Iterator[None]:
    """A warning is for the user, who has no use for the line of our source that gave it."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
        yield
