"""Hydra's entry point."""

import sys
from typing import Any

import hydra
from omegaconf import DictConfig, OmegaConf

from torchregress.errors import InputError, unknown
from torchregress.spec import CONFIGS, checked, choices


def train(arguments: list[str]) -> None:
    """Run what the command line's overrides describe."""
    for group, _, names in (argument.partition("=") for argument in arguments):
        if group.isidentifier() and (CONFIGS / group).is_dir():
            for name in set(names.split(",")) - {*choices(group), "null"}:
                raise unknown(group, name, choices(group))
    sys.argv[1:] = arguments
    _job()


@hydra.main(config_path=str(CONFIGS), config_name="train", version_base="1.3")
def _job(config: DictConfig) -> float | None:
    # Unresolved, so that a column named ${a} stays text.
    spec: Any = OmegaConf.to_container(config, resolve=False)
    try:
        checked(spec)
        from torchregress.harness.run import run
        from torchregress.harness.suites import run_suite

        return run_suite(spec) if spec.get("suite") else run(spec)
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")
