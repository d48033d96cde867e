"""Losses, the objectives that train them as methods, and the check that a new one must pass."""

from torchregress.distributions.flow import create_flow_model
from torchregress.frontiers import MahalanobisFrontier, QuantileNetwork, UnionFrontier, VolumePreservingFlow
from torchregress.losses.attenuation import SIMEX, RegressionCalibration, SIMEXLoss
from torchregress.losses.base import Likelihood, Loss
from torchregress.losses.censored import (
    AFTLoss,
    CensoredGaussianNLLLoss,
    CensoredMixtureLoss,
    CensoredQuantileLoss,
    WeibullAFTLoss,
)
from torchregress.losses.conformance import check_loss
from torchregress.losses.counts import (
    BurrLoss,
    GammaLoss,
    InverseGaussianLoss,
    NegativeBinomialNLLLoss,
    PoissonDevianceLoss,
    TweedieLoss,
    ZeroInflatedPoissonNLLLoss,
)
from torchregress.losses.flow import NormalizingFlowLoss
from torchregress.losses.gaussian import BetaNLLLoss, GaussianNLLLoss, MultivariateGaussianLoss
from torchregress.losses.imbalanced import DensityWeightedLoss, FocalRLoss, LDSLoss, PropensityWeightedLoss
from torchregress.losses.measurement_error import (
    FunctionalEIVLoss,
    RegressionCalibrationLoss,
    StructuralEIVLoss,
)
from torchregress.losses.mixture import AnchoredMixtureLoss, MDNLoss, MixtureDensityLoss
from torchregress.losses.objective import Objective
from torchregress.losses.orthogonal_distance import OrthogonalDistanceRegressionLoss
from torchregress.losses.point import MAELoss, MSELoss, as_loss
from torchregress.losses.quantile import (
    ExpectileCrossoverLoss,
    ExpectileLoss,
    MultiExpectileLoss,
    MultiQuantileLoss,
    QuantileCrossoverLoss,
    QuantileLoss,
)
from torchregress.losses.ratio import (
    ContrastiveFlowLoss,
    NeuralRatioLoss,
    build_ratio_classifier,
    neural_ratio_logits,
)
from torchregress.losses.robust import (
    AdaptiveRobustLoss,
    BarronLoss,
    CauchyLoss,
    StudentTLoss,
    TukeyBiweightLoss,
    WeightedHuberLoss,
)
from torchregress.losses.sls import SLSLoss

__all__ = [
    "SIMEX",
    "AFTLoss",
    "AdaptiveRobustLoss",
    "AnchoredMixtureLoss",
    "BarronLoss",
    "BetaNLLLoss",
    "BurrLoss",
    "CauchyLoss",
    "CensoredGaussianNLLLoss",
    "CensoredMixtureLoss",
    "CensoredQuantileLoss",
    "ContrastiveFlowLoss",
    "DensityWeightedLoss",
    "ExpectileCrossoverLoss",
    "ExpectileLoss",
    "FocalRLoss",
    "FunctionalEIVLoss",
    "GammaLoss",
    "GaussianNLLLoss",
    "InverseGaussianLoss",
    "LDSLoss",
    "Likelihood",
    "Loss",
    "MAELoss",
    "MDNLoss",
    "MSELoss",
    "MahalanobisFrontier",
    "MixtureDensityLoss",
    "MultiExpectileLoss",
    "MultiQuantileLoss",
    "MultivariateGaussianLoss",
    "NegativeBinomialNLLLoss",
    "NeuralRatioLoss",
    "NormalizingFlowLoss",
    "Objective",
    "OrthogonalDistanceRegressionLoss",
    "PoissonDevianceLoss",
    "PropensityWeightedLoss",
    "QuantileCrossoverLoss",
    "QuantileLoss",
    "QuantileNetwork",
    "RegressionCalibration",
    "RegressionCalibrationLoss",
    "SIMEXLoss",
    "SLSLoss",
    "StructuralEIVLoss",
    "StudentTLoss",
    "TukeyBiweightLoss",
    "TweedieLoss",
    "UnionFrontier",
    "VolumePreservingFlow",
    "WeibullAFTLoss",
    "WeightedHuberLoss",
    "ZeroInflatedPoissonNLLLoss",
    "as_loss",
    "build_ratio_classifier",
    "check_loss",
    "create_flow_model",
    "neural_ratio_logits",
]
