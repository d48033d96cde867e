"""Predictive distributions."""

from torchregress.distributions.adapter import Scalar, as_law
from torchregress.distributions.conformance import check_distribution
from torchregress.distributions.ensemble import Ensemble
from torchregress.distributions.law import Law
from torchregress.distributions.mixture import GaussianMixture
from torchregress.distributions.truncated import Truncated
from torchregress.distributions.wrappers import Transformed

__all__ = [
    "Ensemble",
    "GaussianMixture",
    "Law",
    "Scalar",
    "Transformed",
    "Truncated",
    "as_law",
    "check_distribution",
]
