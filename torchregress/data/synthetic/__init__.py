"""Synthetic data sets, whose true distributions are known."""

from torchregress.data.synthetic import multivariate, pathologies, pseudo_experiments
from torchregress.data.synthetic.base import SyntheticData

__all__ = ["SyntheticData", "multivariate", "pathologies", "pseudo_experiments"]
