"""Calibration of a super-level-set frontier."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchregress._utils.errors import InputError
from torchregress._utils.precision import on_any_device, portable_module
from torchregress._utils.registry import register
from torchregress.calibration.base import Calibrator
from torchregress.regions.cross import Scorer
from torchregress.regions.union import Union

if TYPE_CHECKING:
    from torchregress.losses.sls import SLSLoss


@register
class SLSConformal(Calibrator):
    """The region {y : G(y | x) ≤ q̂ t_mid(x)}, where q̂ is the conformal quantile of G / t_mid.

    Its `y_pred` is the context, (n, context_dim).

    Args:
        sls_loss: The trained loss. Its weights are not part of this calibrator's `state_dict`, but
            `ConformalCalibration` stores and restores them.
        grid_size: The number of points of `predict_interval_from_grid`.

    Examples:
        >>> from torchregress.losses import SLSLoss
        >>> conformal = SLSConformal(SLSLoss(d=2, context_dim=4), alpha=0.1)
        >>> _ = conformal.calibrate(torch.randn(2000, 4), 3 * torch.randn(2000, 2))
        >>> region = conformal.predict_region(torch.randn(2000, 4))
        >>> round(region.contains(3 * torch.randn(2000, 2)).float().mean().item(), 1)
        0.9
    """

    accepts = frozenset({"context"})
    cross = True

    sls_loss: "SLSLoss"

    def __init__(self, sls_loss: "SLSLoss", alpha: float = 0.1, grid_size: int = 500) -> None:
        super().__init__(alpha)
        # Not a submodule: whoever trains the loss saves it.
        vars(self)["sls_loss"] = sls_loss
        self.grid_size = grid_size

    @property
    def context_dim(self) -> int:
        """The width of the context."""
        return self.sls_loss.context_dim

    @property
    def n_targets(self) -> int:
        return self.sls_loss.d

    def score(self, y_pred: Tensor, target: Tensor, x: Tensor | None) -> Tensor:
        loss = portable_module(self.sls_loss)
        context = y_pred.to(loss.quantile_net.log_start)
        return loss.evaluate_frontier(target, context)[0] / loss.quantile_net(context)[..., 1]

    def score_function(self, y_pred: Tensor) -> Scorer:
        return lambda y, rows: self.score(y_pred[rows], y, None)

    def region(self, y_pred: Tensor, threshold: Tensor, x: Tensor | None) -> Union:
        loss = portable_module(self.sls_loss)
        return loss.region(y_pred.to(loss.quantile_net.log_start), threshold)

    @on_any_device
    def predict_interval_from_grid(self, x: Tensor, y_min: float, y_max: float) -> tuple[Tensor, Tensor]:
        """For one target, the first and last grid point in the region of each context `x`: two (n, 1).

        Where the region misses the grid, both are the point of lowest score.
        """
        if self.sls_loss.d != 1:
            raise InputError("A grid serves one target only. Use predict_region or predict_interval.")
        context = x.to(portable_module(self.sls_loss).quantile_net.log_start)
        grid = torch.linspace(y_min, y_max, self.grid_size).to(context)[:, None, None].expand(-1, len(x), 1)
        with torch.no_grad():
            scores = self.score(context, grid, None)
        outside = (scores > self.thresholds(len(x)).maximum(scores.amin(0))).unsqueeze(-1)
        return grid.masked_fill(outside, torch.inf).amin(0), grid.masked_fill(outside, -torch.inf).amax(0)
