"""Training on Lightning."""

from torchregress.methods.fitting import Fit, fit
from torchregress.methods.module import RegressionModule
from torchregress.methods.stopping import BestWeights

__all__ = ["BestWeights", "Fit", "RegressionModule", "fit"]
