"""The `torchregress` command: training runs, sweeps and suites, prediction and comparison."""

from torchregress.cli.commands import main

__all__ = ["main"]
