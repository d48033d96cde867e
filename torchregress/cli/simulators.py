"""`dataset=simulator`: its prior and simulator, and simulations that are saved as they finish."""

import inspect
import math
import random
import sys
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from joblib import Parallel, delayed
from torch import Tensor
from tqdm import tqdm

from torchregress._utils.batches import chunks
from torchregress._utils.errors import InputError, require_known
from torchregress._utils.files import atomic
from torchregress.distributions.priors import Prior
from torchregress.inference.files import Priors
from torchregress.inference.summaries import Summaries
from torchregress.methods.building import import_object

BATCHES = 32
"""In a round, by default. It does not depend on the number of processes, so neither do the results."""


@dataclass(frozen=True)
class SimulatorConfig:
    """`configs/dataset/simulator.yaml` explains each setting, and gives its default."""

    prior: Any
    simulator: Any
    path: str | None
    observed: str | None
    inference: str
    sequential: bool | None
    simulations: int
    n_test: int
    n_jobs: int
    batch_size: int | None
    names: list[str] | None
    labels: list[str] | None

    def __post_init__(self) -> None:
        if not isinstance(self.prior, Mapping) or not self.prior:
            raise InputError(
                "Give dataset.prior, as in {_target_: torch.distributions.Uniform, low: 0, high: 1}."
            )
        if (self.simulator is None) == (self.path is None):
            raise InputError(
                "Give either dataset.simulator, with its _target_, or dataset.path, an .npz file."
            )
        if self.sequential not in (None, True, False):
            raise InputError(f"dataset.sequential must be true or false, not {self.sequential!r}.")
        if self.sequential and (self.simulator is None or self.observed is None):
            raise InputError("dataset.sequential needs both dataset.simulator and dataset.observed.")
        for key, least in {"simulations": 1, "n_test": 0, "n_jobs": -1, "batch_size": 1}.items():
            value = getattr(self, key)
            if not (isinstance(value, int) and value >= least) and (key, value) != ("batch_size", None):
                raise InputError(f"dataset.{key} must be a whole number of at least {least}, not {value!r}.")
        if not self.n_jobs:
            raise InputError("dataset.n_jobs cannot be 0. Give a number of processes, or -1 for all cores.")
        for key in ("names", "labels"):
            if not isinstance(getattr(self, key), list | None):
                raise InputError(f"dataset.{key} must be a list such as [a,b], not {getattr(self, key)!r}.")

    @classmethod
    def parse(cls, dataset: Mapping[str, Any], defaults: Mapping[str, Any]) -> Self:
        """From a config that may leave out what it does not change."""
        require_known("option", (f"dataset.{key}" for key in dataset), [f"dataset.{key}" for key in defaults])
        if dataset.get("path") is not None:
            for key in ("simulations", "n_jobs", "batch_size"):
                if dataset.get(key, defaults[key]) != defaults[key]:
                    raise InputError(f"A file of simulations would ignore dataset.{key}. Leave it out.")
        return cls(**{each.name: dataset.get(each.name, defaults[each.name]) for each in fields(cls)})

    def build_prior(self) -> tuple[Priors, list[str]]:
        """The prior, and a name for each of its parameters."""
        whole = "_target_" in self.prior
        parts = {
            str(name): _made(each) for name, each in ({"theta": self.prior} if whole else self.prior).items()
        }
        names = []
        for name, part in parts.items():
            size = Prior(part).d
            names += [name] if size == 1 else [f"{name}_{i}" for i in range(size)]
        chosen = names if self.names is None else list(map(str, self.names))
        if not len(chosen) == len(set(chosen)) == len(names):
            raise InputError(
                f"The prior has {len(names)} parameters, which need distinct names, not {chosen}."
            )
        return parts["theta"] if whole else list(parts.values()), chosen

    def build_simulator(self) -> Callable[[Tensor], Any]:
        """A function with its other arguments, or an instance of a class."""
        if not isinstance(self.simulator, Mapping) or "_target_" not in self.simulator:
            raise InputError(f"dataset.simulator needs a _target_, but is {self.simulator!r}.")
        source, arguments = _call(self.simulator)
        made = isinstance(source, type)
        try:
            inspect.signature(source).bind(*([] if made else ["theta"]), **arguments)
        except TypeError as error:
            raise InputError(
                f"Cannot call {self.simulator['_target_']}: {error}. Correct its config."
            ) from None
        return source(**arguments) if made else partial(source, **arguments)


def _call(config: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    arguments = {key: value for key, value in config.items() if key not in ("_target_", "_partial_")}
    nested = {key: _made(value) for key, value in arguments.items() if isinstance(value, Mapping)}
    return import_object(str(config["_target_"])), arguments | nested


def _made(config: Any) -> Any:
    """What a config describes. A distribution gets tensors, which YAML has no way to write."""
    if not isinstance(config, Mapping) or "_target_" not in config:
        return config
    source, arguments = _call(config)
    try:
        for key in arguments.keys() & _tensor_arguments(source):
            if isinstance(arguments[key], list | Real):
                arguments[key] = torch.tensor(arguments[key], dtype=torch.float32)
        return source(**arguments)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"Cannot make {config['_target_']}: {error}") from None


def _tensor_arguments(source: Any) -> set[str]:
    if not (isinstance(source, type) and issubclass(source, torch.distributions.Distribution)):
        return set()
    return set(inspect.signature(source).parameters) - {
        "reinterpreted_batch_ndims",
        "validate_args",
        "transforms",
    }


@dataclass(frozen=True)
class SavedSimulator:
    """Simulates in batches, each with its own seed and file, so that a stopped run repeats none of them.

    Attributes:
        kind: What reads and joins the simulator's results.
        folder: Where the batches are kept.
    """

    simulator: Callable[[Tensor], Any]
    kind: type[Summaries]
    config: SimulatorConfig
    folder: Path
    seed: int
    progress: bool

    def __call__(self, stage: str, theta: Tensor) -> Tensor:
        """The simulations of parameters (k, d). Each stage of a run needs a name of its own."""
        step = self.config.batch_size or math.ceil(len(theta) / BATCHES)
        batches = {}
        for rows in chunks(len(theta), step):
            key = f"{self.seed} {stage} {rows.start}".encode() + theta[rows].numpy(force=True).tobytes()
            batches[self.folder / f"{stage}-{rows.start}-{zlib.crc32(key)}.npy"] = theta[rows].clone()
        waiting = {path: part for path, part in batches.items() if not path.exists()}
        jobs = (delayed(_simulate)(self.simulator, self.kind, part, path) for path, part in waiting.items())
        with tqdm(
            desc=stage,
            total=len(theta),
            initial=len(theta) - sum(map(len, waiting.values())),
            unit="simulation",
            # Each redrawing is a line in a log file.
            mininterval=0.1 if sys.stderr.isatty() else 30,
            disable=not self.progress,
        ) as bar:
            for count in Parallel(self.config.n_jobs, return_as="generator_unordered", batch_size=1)(jobs):
                bar.update(count)
        return self.kind.join([torch.from_numpy(np.load(path)) for path in batches])


def _simulate(simulator: Callable[[Tensor], Any], kind: type[Summaries], theta: Tensor, path: Path) -> int:
    """Run and save one batch, with every global generator seeded by its name."""
    seed = zlib.crc32(path.name.encode())
    random.seed(seed)
    np.random.seed(seed)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        x = kind.read("The simulator's result", simulator(theta))
    if len(x) != len(theta):
        raise InputError(
            f"For {len(theta)} parameters the simulator gave shape {tuple(x.shape)}. Give a row for each."
        )
    with atomic(path) as scratch, scratch.open("wb") as file:
        np.save(file, x.numpy())
    return len(theta)
