"""Simulation-based inference: posteriors and likelihood scans from a user's own simulations."""

from torchregress.inference.estimator import PosteriorEstimator
from torchregress.inference.posterior import Posterior
from torchregress.inference.scans import Scan, posterior_log_weights
from torchregress.inference.sequential import Rounds
from torchregress.inference.sets import SetEncoder

__all__ = ["Posterior", "PosteriorEstimator", "Rounds", "Scan", "SetEncoder", "posterior_log_weights"]
