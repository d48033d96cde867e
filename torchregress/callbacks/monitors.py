"""Callbacks that watch a module's uncertainty while it trains."""

import copy
import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging

from torchregress._utils.errors import InputError
from torchregress._utils.precision import portable
from torchregress.calibration import Calibrator, inputs
from torchregress.calibration.boxes import quantiles
from torchregress.callbacks.conformal import ConformalCalibration
from torchregress.callbacks.held_out import HeldOut, Predict, Predicted, evaluating, fit, gathered
from torchregress.distributions import Law
from torchregress.predictions import Quantiles


class Monitor(HeldOut):
    """Logs what `measure` returns after each validation, or after each epoch if there is no validation."""

    # Weight averaging takes its weights out of the module when validation ends.
    order = -1

    def measure(self, trainer: Trainer, module: LightningModule) -> dict[str, float]:
        raise NotImplementedError

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        for other in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(other, ConformalCalibration) and _source(other.dataloader) is _source(
                self.dataloader
            ):
                raise InputError(
                    f"{type(self).__name__} and ConformalCalibration share their rows. Rows that steer "
                    "training cannot also calibrate, so give the monitor validation rows."
                )

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._log(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.enable_validation:
            with _averaged(trainer, pl_module):
                self._log(trainer, pl_module)

    def _log(self, trainer: Trainer, module: LightningModule) -> None:
        with evaluating(module):
            values = self.measure(trainer, module)
        # The processes already agree, so this reduction only stops Lightning from asking for one.
        module.log_dict(values, sync_dist=trainer.world_size > 1, add_dataloader_idx=False)


class CoverageMonitor(Monitor):
    """Logs how large the regions are once they cover, which is the quantity to stop early on.

    Alternate rows calibrate a copy of the calibrator. It logs `val_coverage` on the other rows. Over all
    rows it logs the mean log-volume, `val_log_volume`, and the mean volume^(1/d), `val_size`.

    Args:
        dataloader: Validation rows, and never the calibration rows.
        predict: As for `ConformalCalibration`.
        prefix: The start of the logged names.

    Examples:
        >>> from torchregress.calibration import SplitConformal
        >>> batches = [(torch.zeros(40), torch.ones(40))]
        >>> monitor = CoverageMonitor(SplitConformal(0.1), batches, lambda module, batch: batch)
        >>> found = monitor.measure(None, LightningModule())
        >>> float(found["val_coverage"]), round(float(found["val_size"]), 3)
        (1.0, 2.0)
    """

    def __init__(
        self,
        calibrator: Calibrator,
        dataloader: Iterable,
        predict: Predict | None = None,
        prefix: str = "val",
    ) -> None:
        super().__init__(dataloader, predict)
        self.calibrator, self.prefix = calibrator, prefix

    def measure(self, trainer: Trainer, module: LightningModule) -> dict[str, float]:
        # Shallow, so that a calibrator built on a loss goes on seeing that loss's present weights.
        calibrator = copy.copy(self.calibrator)
        calibrator._buffers, calibrator._modules = dict(calibrator._buffers), dict(calibrator._modules)
        calibrator.reset()
        batches = list(self.predictions(module))
        columns = gathered(module, [batch.scored(calibrator) for batch in batches])
        counted, odd = columns["mask"], columns["mask"].cumsum() % 2 == 1
        fit(calibrator, columns | {"mask": counted & odd})
        found = gathered(module, [_outcome(batch, calibrator) for batch in batches])
        return {
            f"{self.prefix}_coverage": found["covered"][counted & ~odd].mean(),
            f"{self.prefix}_log_volume": found["log_volume"][counted].mean(),
            f"{self.prefix}_size": found["size"][counted].mean(),
        }


class VarianceCollapse(Monitor):
    """Warns, or stops training, when the predicted spread stays far below the held-out errors.

    It logs `val_spread_ratio`: one over the factor by which the central 90% intervals would have to grow to
    hold 90% of the targets, for the worst target. It is near 1 for an honest model, and near 0 as soon as
    the variance of over a tenth of the rows has collapsed.

    Args:
        dataloader: Validation rows.
        predict: Maps (module, batch) to a distribution or `Quantiles`, and the target.
        threshold: The ratio below which the spread is suspect.
        patience: How many checks in a row must find it so, and not recovering.
        stop: Whether to end training then.

    Attributes:
        collapsed: Whether that has happened.

    Examples:
        >>> batches = [(torch.distributions.Normal(torch.zeros(2000), 0.1), torch.randn(2000))]
        >>> monitor = VarianceCollapse(batches, lambda module, batch: batch)
        >>> round(float(monitor.measure(None, LightningModule())["val_spread_ratio"]), 1)
        0.1
    """

    def __init__(
        self,
        dataloader: Iterable,
        predict: Predict | None = None,
        threshold: float = 0.25,
        patience: int = 3,
        stop: bool = False,
    ) -> None:
        super().__init__(dataloader, predict)
        self.threshold, self.patience, self.stop = threshold, patience, stop
        self.last, self.strikes, self.collapsed = math.inf, 0, False

    def measure(self, trainer: Trainer, module: LightningModule) -> dict[str, float]:
        excess = gathered(module, [_excess(batch) for batch in self.predictions(module)])["excess"]
        ratio = 1 / max(float(np.quantile(excess, 0.9, axis=0, method="higher").max()), 1e-12)
        self.strikes = self.strikes + 1 if ratio < self.threshold and ratio <= 1.05 * self.last else 0
        self.last = ratio
        if self.strikes >= self.patience and not self.collapsed:
            self.collapsed, trainer.should_stop = True, trainer.should_stop or self.stop
            message = (
                f"The predicted spread has collapsed to {ratio:.2g} of the held-out errors. Stop earlier, "
                "regularise, or put a floor under the variance."
            )
            warnings.warn(message, stacklevel=1)
        return {"val_spread_ratio": ratio}

    def state_dict(self) -> dict[str, Any]:
        return {"last": self.last, "strikes": self.strikes, "collapsed": self.collapsed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last, self.strikes, self.collapsed = (
            state_dict[name] for name in ("last", "strikes", "collapsed")
        )


@contextmanager
def _averaged(trainer: Trainer, module: LightningModule) -> Iterator[None]:
    """Lend the module the averaged weights, which checkpoints hold, as a validation epoch would."""
    with ExitStack() as stack:
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, WeightAveraging):
                # An average over epochs must take in this one first. It does so only once.
                callback.on_train_epoch_end(trainer, module)
                callback.on_validation_epoch_start(trainer, module)
                stack.callback(callback.on_validation_epoch_end, trainer, module)
        yield


def _source(dataloader: Iterable) -> object:
    return getattr(dataloader, "dataset", dataloader)


def _outcome(batch: Predicted, calibrator: Calibrator) -> dict[str, np.ndarray]:
    region = calibrator.predict_region(batch.y_pred, **batch.pick("groups", "weights", "x"))
    target = inputs.columns(batch.target)
    log_volume = region.log_volume().cpu().double().numpy()
    size = np.exp(log_volume / target.shape[1])
    return {"covered": region.contains(target).cpu().numpy(), "log_volume": log_volume, "size": size}


def _excess(batch: Predicted) -> dict[str, np.ndarray]:
    """Each target's distance from the median, in units of the predicted 90% interval's reach on that side."""
    y_pred, target = inputs.prediction(portable(batch.y_pred)), inputs.columns(batch.target)
    if not isinstance(y_pred, Law | Quantiles):
        raise InputError("VarianceCollapse needs a distribution, such as Normal(mean, sd), from predict.")
    low, middle, high = quantiles(y_pred, 0.05, 0.5, 0.95).double()
    inputs.require_shape("target", target, middle.shape)
    keep = inputs.observations(target, batch.extras.get("mask"), None, None)[0]
    excess = (target - middle).abs() / torch.where(target > middle, high - middle, middle - low)
    return {"excess": excess.where(target != middle, 0).nan_to_num(math.inf, math.inf)[keep].cpu().numpy()}
