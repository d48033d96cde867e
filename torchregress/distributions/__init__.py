"""Predictive distributions."""

from torchregress.distributions.adapter import as_law
from torchregress.distributions.ensemble import Ensemble
from torchregress.distributions.law import Law
from torchregress.distributions.mixture import GaussianMixture
from torchregress.distributions.transformed import Scalar, Transformed

__all__ = ["Ensemble", "GaussianMixture", "Law", "Scalar", "Transformed", "as_law"]
