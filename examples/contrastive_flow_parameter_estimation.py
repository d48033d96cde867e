"""Recover a signal strength under a nuisance shift with a contrastive flow and four baselines."""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from torchregress._utils.files import atomic
from torchregress.cli.suites.contrastive import ContrastiveSuite
from torchregress.data.synthetic.pseudo_experiments import PARAMETERS
from torchregress.methods.config import compose_spec
from torchregress.report.posteriors import plot_scan


@dataclass(frozen=True)
class SharedConfig:
    n_train: int = 512
    events_per_experiment: int = 128
    leaky: bool = False
    batch_size: int = 64
    lr: float = 2e-3
    n_negatives: int = 4
    mu_grid_size: int = 31
    nuisance_grid_size: int = 21

    def suite(self, epochs: int, **settings: object) -> ContrastiveSuite:
        """The suite of this configuration."""
        settings |= {
            "n_train": self.n_train,
            "events": self.events_per_experiment,
            "leaky": self.leaky,
            "n_negatives": self.n_negatives,
            "grid": [self.mu_grid_size, self.nuisance_grid_size],
        }
        trainer = {
            "trainer.max_epochs": epochs,
            "trainer.batch_size": self.batch_size,
            "trainer.learning_rate": self.lr,
        }
        own = {f"suite.{key}": value for key, value in settings.items()}
        return ContrastiveSuite.of(compose_spec({"suite": "contrastive_compare"} | trainer | own))


@dataclass(frozen=True)
class ContrastiveFlowConfig(SharedConfig):
    n_test: int = 48
    n_epochs: int = 40
    context_dim: int = 32
    flow_type: str = "nsf"
    n_transforms: int = 4
    seed: int = 7
    make_plot: bool = True
    plot_path: str = "contrastive_flow_scan.png"


@dataclass(frozen=True)
class ContrastiveFlowComparisonConfig(SharedConfig):
    n_test: int = 1000
    epochs: int = 30
    hidden: int = 64
    flow_context_dim: int = 32
    flow_transforms: int = 4
    n_posterior_samples: int = 256
    seed: int = 17


def run_demo(cfg: ContrastiveFlowConfig | None = None) -> dict[str, float]:
    """Train one contrastive flow, scan its likelihood, and return the errors of the posterior medians."""
    cfg = cfg or ContrastiveFlowConfig()
    flow = {"context_dim": cfg.context_dim, "flow_type": cfg.flow_type, "n_transforms": cfg.n_transforms}
    suite = cfg.suite(cfg.n_epochs, n_test=cfg.n_test, **flow)
    estimator = suite.train({"Method": "ContrastiveFlow", "seed": cfg.seed})
    (theta, x), axes = suite.held_out(cfg.seed), suite.axes()
    if cfg.make_plot:
        plot_scan(estimator.posterior(x[:1]).scan(axes), truth=theta[0], names=PARAMETERS).savefig(
            cfg.plot_path
        )
    errors = (estimator.posterior(x).scan(axes).median - theta).abs().mean(0)
    return {f"{name}_mae": error for name, error in zip(PARAMETERS, errors.tolist(), strict=True)}


def run_comparison(
    cfg: ContrastiveFlowComparisonConfig | None = None, summary_json_path: str | Path | None = None
) -> list[dict]:
    """One row of figures for each of the five methods."""
    cfg = cfg or ContrastiveFlowComparisonConfig()
    suite = cfg.suite(
        cfg.epochs,
        seeds=[cfg.seed],
        n_test=cfg.n_test,
        hidden=cfg.hidden,
        context_dim=cfg.flow_context_dim,
        n_transforms=cfg.flow_transforms,
        n_posterior_samples=cfg.n_posterior_samples,
    )
    rows = [job | row for job in suite.jobs() for row in suite.run(job)]
    if summary_json_path is not None:
        with atomic(summary_json_path) as scratch:
            scratch.write_text(json.dumps(rows, indent=2))
    return rows


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", choices=["demo", "compare", "all"], default="all")
    parser.add_argument(
        "--no-plot", action="store_true", help=f"do not write {ContrastiveFlowConfig.plot_path}"
    )
    parser.add_argument("--summary-json-path", help="write the comparison's rows to this file")
    options = parser.parse_args(arguments)
    if options.mode != "compare":
        print(run_demo(ContrastiveFlowConfig(make_plot=not options.no_plot)))
    if options.mode != "demo":
        rows = run_comparison(summary_json_path=options.summary_json_path)
        print(
            pd.DataFrame(rows).drop(columns="seed").round(4).to_string(index=False),
            ContrastiveSuite.notes,
            sep="\n\n",
        )


if __name__ == "__main__":
    main()
