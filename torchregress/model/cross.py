"""A model that trained on all its rows, and takes its regions from others that each left out a fold."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchregress._utils.batches import Batch, size, split
from torchregress._utils.conformal import conformal_rank
from torchregress.calibration import Calibrator
from torchregress.distributions.mixed import Dequantised
from torchregress.model.predictor import ROWS_AT_ONCE
from torchregress.model.table import TableModel, as_batch
from torchregress.regions import Box, Region
from torchregress.regions.cross import CrossConformalSet, Fold, cv_plus
from torchregress.regions.wrappers import Collapsed
from torchregress.tables import Rows

MAX_FOLDS = 10

_ENCODED = ("x", "x_error")
"""The entries of a batch that each fold's model encodes in its own way."""


class CrossModel(TableModel):
    """CV+ intervals and cross-conformal regions, whose coverage is about 1 - α, and at least 1 - 2α.

    Each fold's model was fitted from start to end without that fold, its encoder and all its settings
    included, and then scored it. Points, quantiles and distributions are the model's own. Calibrating it on
    new rows drops the folds, and leaves an ordinary split-conformal model.

    Attributes:
        folds: The models, each calibrated on its own fold.
    """

    folds: nn.ModuleList

    @classmethod
    def around(cls, model: TableModel, folds: Sequence[TableModel]) -> Self:
        """A model that shares all of another's parts."""
        cross = cls.of(model, model.encoder, model.fingerprints)
        vars(cross)["_modules"] = dict(vars(model)["_modules"])
        cross.folds = nn.ModuleList(folds)
        return cross

    @property
    def n_folds(self) -> int:
        return len(self.folds)

    def pool(self) -> None:
        """Give the model's own calibrators all the folds' scores, by which they count and check."""
        for calibrator in filter(None, (self.joint_box, self.region_calibrator)):
            calibrator.calibrate_scores(torch.cat([own.scores for _, own in self._matching(calibrator)]))

    def description(self) -> dict[str, Any]:
        return super().description() | {"folds": [fold.description() for fold in self._models]}

    def batch(self, rows: Rows | Batch) -> Batch:
        batch = super().batch(rows)
        for k, fold in enumerate(self._models if isinstance(rows, Rows) else ()):
            own = as_batch(rows, fold.encoder)  # type: ignore[arg-type]
            own = own if fold.embedding is None else fold.embed(own)
            batch |= {f"{name} of fold {k}": own[name] for name in _ENCODED if name in own}
        return batch

    def calibrate(self, rows: Any, coverage: float | None = None, **shift: Any) -> None:
        super().calibrate(rows, coverage, **shift)
        self.folds = nn.ModuleList()

    @property
    def _models(self) -> list[TableModel]:
        return list(self.folds)  # type: ignore[arg-type]

    def _matching(self, calibrator: Calibrator) -> list[tuple[TableModel, Calibrator]]:
        return [
            (fold, fold.box_calibrator if calibrator.boxes else fold.region_calibrator)
            for fold in self._models
        ]

    @torch.no_grad()
    def _conformal_set(self, calibrator: Calibrator, batch: Batch, shift_weights: Any) -> Region:
        if not self.folds:
            return super()._conformal_set(calibrator, batch, shift_weights)
        # It refuses shift weights, which the calibration did not have.
        calibrator.thresholds(size(batch), weights=shift_weights)
        votes = calibrator.n_calibration + 1 - conformal_rank(calibrator.n_calibration, calibrator.alpha)
        if calibrator.boxes:
            corners = [self._cv_plus(calibrator, piece, votes) for piece in split(batch, ROWS_AT_ONCE)]
            lower, upper = (torch.cat(ends) for ends in zip(*corners, strict=True))
            if self.masses is not None:
                lower, upper = self.masses.in_cells(lower, 0), self.masses.in_cells(upper, 1)
            region: Region = Box(lower, upper, self.loss.support.is_discrete)
        else:
            view = Dequantised if self.masses is not None else lambda same: same
            law: Any = self._prediction(self.inputs(batch), view)
            folds = [self._voter(k, *pair, batch) for k, pair in enumerate(self._matching(calibrator))]
            region = CrossConformalSet(law, folds, votes)
        return region if self.masses is None else Collapsed(region, self.masses, size(batch))

    def _cv_plus(self, calibrator: Calibrator, batch: Batch, votes: int) -> tuple[Tensor, Tensor]:
        corners = []
        for k, (fold, own) in enumerate(self._matching(calibrator)):
            inputs = fold.inputs(_of_fold(batch, k))
            largest = own.scores.topk(min(votes, own.n_calibration)).values
            box = own.predict_region(
                fold._scored(own, inputs), x=inputs["x"], threshold=largest[:, None].expand(-1, size(batch))
            )
            box = box if fold.masses is None else Collapsed(box, fold.masses, size(batch))
            corners.append(fold.scaler.range.close(*box.bounds()))
        lower, upper = (torch.cat(ends) for ends in zip(*corners, strict=True))
        return cv_plus(lower, upper, votes)

    def _voter(self, k: int, fold: TableModel, calibrator: Calibrator, batch: Batch) -> Fold:
        inputs = fold.inputs(_of_fold(batch, k))
        scorer = calibrator.score_function(fold._scored(calibrator, inputs))

        def score(points: Tensor, rows: slice) -> Tensor:
            y = points.to(fold.scaler.centre)
            y = y if self.masses is None else self.masses.cells.close(y)
            return scorer(fold._scored_target(calibrator, fold.scaler.range.stand_in(y), inputs), rows)

        return Fold(score, calibrator.scores)


def _of_fold(batch: Batch, k: int) -> Batch:
    shared = {name: value for name, value in batch.items() if name != "learned"}
    return shared | {name: batch[f"{name} of fold {k}"] for name in _ENCODED if name in batch}
