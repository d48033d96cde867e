"""What a suite is, and the simplest one: a grid of data sets, methods and seeds."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from types import MappingProxyType
from typing import Any, Self

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from torchregress._utils.errors import InputError
from torchregress._utils.registry import register
from torchregress.cli.settings import resolved
from torchregress.cli.sources import open_data
from torchregress.data import RegressionDataModule
from torchregress.methods.building import build_method, build_part
from torchregress.methods.config import Config, PartConfig, Spec, compose_spec, defaults
from torchregress.methods.fitting import Fit, fit, reproducible, split_data
from torchregress.model import Part
from torchregress.report.evaluation import evaluate

Job = dict[str, Any]
"""Built-in values that name one piece of a suite's work, such as a method and a seed."""

Options = Mapping[str, Any]
"""The command line's dotted keys."""


class Suite:
    """Many fits, compared in one table. A subclass defines `jobs` and `run`.

    Its config names it with `_target_`, and the config's other keys are its arguments, as plain data. Each
    job's results are saved as it ends, and it may run in another process, on a new instance.

    Attributes:
        keys: The entries that name a line of the table. Rows that share them are averaged.
        columns: The figures to show, by default all but `seed`.
        notes: A paragraph for the page.
        shared: The `coverage` and `trainer` settings that the command line changed.
        config_dir: The folder of the user's own configs, if there is one.

    Examples:
        >>> class Sizes(Suite):
        ...     keys = ("dataset.n_fit",)
        ...
        ...     def jobs(self):
        ...         return [{"dataset.n_fit": n} for n in (200, 400)]
        ...
        ...     def run(self, job):
        ...         return [self.evaluate(self.fit(job | {"method": "gaussian", "backbone": "linear"}))]
        >>> suite = Sizes()
        >>> suite.run(suite.jobs()[0])[0]["n_test"]
        600
    """

    keys: Sequence[str] = ("dataset", "method")
    columns: Sequence[str] | None = None
    notes: str = ""
    shared: Options = MappingProxyType({})
    config_dir: str | None = None

    @classmethod
    def of(cls, spec: Spec, config_dir: str | None = None) -> Self:
        """The suite of composed settings, which is registered as their `kind`, or is their `_target_`."""
        arguments = {key: value for key, value in spec["suite"].items() if key != "name"}
        name = arguments.pop("_target_", None) or arguments.pop("kind", None)
        if name is None:
            raise InputError(
                "A suite needs a _target_: torchregress.cli.suites.GridSuite, or your own class."
            )
        source = build_part(PartConfig(name), Suite, "suite").source
        if not (isinstance(source, type) and issubclass(source, cls)):
            raise InputError(f"A suite must be a subclass of {cls.__name__}, which {name} is not.")
        suite, default = Part(source, arguments).build(), defaults()
        trainer = spec["trainer"] | {"progress": False}
        changed = [
            key for key in trainer if key not in default["trainer"] or trainer[key] != default["trainer"][key]
        ]
        coverage = {} if spec["coverage"] == default["coverage"] else {"coverage": spec["coverage"]}
        suite.shared = {f"trainer.{key}": trainer[key] for key in changed} | coverage
        suite.config_dir = config_dir
        return suite

    def jobs(self) -> list[Job]:
        """The work to do, in the same order at every call."""
        raise NotImplementedError(f"{type(self).__name__} must define jobs.")

    def run(self, job: Job) -> list[dict[str, Any]]:
        """A job's results, as flat rows. Each gets the job's own entries too."""
        raise NotImplementedError(f"{type(self).__name__} must define run.")

    def fits(self, job: Job) -> list[Options]:
        """The options of a job's fits, so that it runs again once their configs, data or code change."""
        return []

    def compose(self, options: Options) -> Spec:
        """The settings of one fit: its own options, over the `shared` ones."""
        spec = compose_spec({"config_dir": self.config_dir, **self.shared, **options})
        return (
            resolved(OmegaConf.create(spec, flags={"allow_objects": True}), HydraConfig.get())
            if HydraConfig.initialized()
            else spec
        )

    def fit(self, options: Options, data: Any = None) -> Fit:
        """Train and calibrate as `torchregress train` would. The facts include `fit_seconds`.

        Args:
            data: Rows or a data module, in place of the options' data set.
        """
        config = Config.parse(self.compose(options))
        with reproducible(config.seed, config.trainer.threads):
            data, rest = open_data(config) if data is None else (data, None)
            started = time.perf_counter()
            fitted = fit(config, split_data(data, build_method(config), config.trainer, rest))
        fitted.facts["fit_seconds"] = time.perf_counter() - started
        return fitted

    def evaluate(self, fitted: Fit) -> dict[str, Any]:
        """The figures that a run would write to metrics.json."""
        model, data = fitted.tested or fitted.model, fitted.data
        test = data.test if isinstance(data, RegressionDataModule) else data.held_out("test", model.embed)
        if not test:
            raise InputError("A suite compares fits on test rows, but has none. Raise trainer.test_fraction.")
        return fitted.facts | evaluate(model, test)


@register
@dataclass
class GridSuite(Suite):
    """Each method on each data set with each seed, and the figures of each run's metrics.json.

    Args:
        datasets, methods: Names of configs, or of `variants`.
        seeds: The table has the mean and the standard error over these.
        options: Those of every fit, such as {"backbone": "cnn"}.
        variants: Further names, each with the options that it stands for.
        columns: The figures to show. results.json has them all.
    """

    datasets: Sequence[str]
    methods: Sequence[str]
    seeds: Sequence[int] = (0,)
    options: Options = field(default_factory=dict)
    variants: Mapping[str, Options] = field(default_factory=dict)
    columns: Sequence[str] | None = (
        *("coverage", "coverage_at_least", "coverage_at_most", "log_volume", "box_width"),
        *("rmse", "nll", "crps", "fit_seconds"),
    )

    def jobs(self) -> list[Job]:
        axes = {name: listed(self, name) for name in ("datasets", "methods", "seeds")}
        return [dict(zip(("dataset", "method", "seed"), job, strict=True)) for job in product(*axes.values())]

    def fits(self, job: Job) -> list[Options]:
        dataset, method = (self.variants.get(job[axis], {}) for axis in ("dataset", "method"))
        return [{**self.options, **job, **dataset, **method}]

    def run(self, job: Job) -> list[dict[str, Any]]:
        return [self.evaluate(self.fit(options)) for options in self.fits(job)]


def listed(suite: Suite, name: str) -> Sequence[Any]:
    """A suite's setting, once it is known to be a list with something in it."""
    values = getattr(suite, name)
    if not isinstance(values, list | tuple) or not values:
        raise InputError(f"suite.{name} must be a list such as [a,b], not {values!r}.")
    return values
