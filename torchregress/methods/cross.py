"""Cross-conformal calibration: when it takes over from a split, and the fits that it needs."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from torchregress._utils.conformal import rows_needed
from torchregress._utils.errors import InputError
from torchregress.data import RegressionDataModule
from torchregress.data.splits import Splits
from torchregress.data.streaming import Remainder
from torchregress.methods import devices
from torchregress.methods.effort import Effort
from torchregress.methods.training import Stages
from torchregress.model import Method, checks
from torchregress.model.cross import MAX_FOLDS, CrossModel
from torchregress.model.table import TableModel
from torchregress.tables import Rows, split_rows
from torchregress.tables.splits import names_held_out_rows

if TYPE_CHECKING:
    from torchregress.methods.fitting import Fit

FOLD_EFFORT = 0.6
"""How long the folds' networks train, relative to the model's own."""


class CrossDataModule(RegressionDataModule):
    """A table none of whose rows is kept back to calibrate. Its arguments are `RegressionDataModule`'s."""

    def __init__(self, rows: Rows, rest: Remainder | None = None, **settings: Any) -> None:
        self.settings: dict[str, Any] = settings | {"calibrate": False}
        super().__init__(rows, rest, **self.settings)
        self.known = rows[self.split.train]

    def folds(self, parts: int, count: int) -> list[np.ndarray]:
        """Masks of `known` for `count` of so many equal parts. Groups and copies of rows stay whole."""
        settings: dict[str, Any] = {"test_fraction": 0, "validation_fraction": 1 / parts, "folds": count}
        # Another seed, or else a fold would be the very rows that the model's first member validates on.
        split = split_rows(
            replace(self.known, split=None), coverage=0.5, calibrate=False, seed=self.seed + 1, **settings
        )
        return [split.fold == k for k in range(split.n_folds)]

    def without(self, fold: np.ndarray) -> RegressionDataModule:
        """The data of a fit to the other rows, which may lack a base level that the user has named."""
        settings: dict[str, Any] = self.settings | {"test_fraction": 0, "base": None}
        return RegressionDataModule(self.known[~fold], **settings)


def crosses(method: Method, data: Any, streamed: bool, effort: Effort, split: dict[str, Any]) -> bool:
    """Whether to calibrate by folds. If they are asked for where they cannot serve, that is an error.

    Args:
        data: Rows, or a data module of the user's own.
        split: The arguments of `split_rows`.
    """
    if method.strategy == "split" or not method.calibrate:
        return False
    if obstacle := _obstacle(method, data, streamed):
        if method.strategy == "cross":
            raise InputError(
                f"calibration.strategy=cross cannot serve {obstacle}. Use calibration.strategy=split."
            )
        return False
    # This also refuses a table that is too small for any calibration.
    few = data.complete[split_rows(data, **split).calibration].sum() < _scores_wanted(method, effort)
    # Training a user's own network several times over is for the user to ask for.
    return method.strategy == "cross" or (few and not method.own_backbone)


def _obstacle(method: Method, data: Any, streamed: bool) -> str | None:
    if not isinstance(data, Rows) or streamed:
        return "a data module of your own, or a table that is read in batches"
    obstacles = {
        "rows in time order, which get rolling origins": data.time is not None,
        "a split column that names rows to calibrate or validate": names_held_out_rows(data),
        "calibration.mondrian or calibration.by": method.by_group or method.covers is not None,
        "a recalibration of the distribution": method.recalibration is not None,
        f"{method.calibrator.name}, which does not declare that it can": not method.calibrator.kind.cross,
    }
    return next((reason for reason, found in obstacles.items() if found), None)


def _scores_wanted(method: Method, effort: Effort) -> int:
    return max(effort.scores, 4 * rows_needed(1 - method.coverage))


def fold_counts(n: int, method: Method, effort: Effort) -> tuple[int, int]:
    """Into how many parts to cut `n` rows, and how many of those are scored.

    Each scored part costs a fit, so they are only as many as make the calibration steady. The other rows
    train every model, which does the guarantee no harm.
    """
    parts = MAX_FOLDS if n < effort.scores * 3 / 4 else 5 if n < effort.scores * 5 / 2 else 8
    if method.strategy == "cross":
        return parts, parts
    return parts, min(max(math.ceil(_scores_wanted(method, effort) * parts / n), 2), parts)


def fit_cross(
    method: Method, data: CrossDataModule, stages: Stages, fit: Callable[[Method, Splits, Stages], "Fit"]
) -> "Fit":
    """Fit a model to all the rows, and one more without each fold, which it then scores.

    Args:
        fit: What fits one model to one split.
    """
    loss = method.build_loss(data.seen["x"].shape[-1], len(data.targets))
    checks.check_roles(method, loss, data.seen)
    checks.check_calibrator(method, loss, censored="lower" in data.seen)
    inner, effort = replace(method, calibrate=False), stages.settings.effort
    whole = fit(inner, data, stages)
    masks, models, refusals = data.folds(*fold_counts(int(data.known.complete.sum()), method, effort)), [], []
    masks = [fold for fold in masks if data.known.complete[fold].any()]
    for k, fold in enumerate(masks):
        with stages.within(
            f"fold {k + 1} of {len(masks)}", replace(effort, length=FOLD_EFFORT * effort.length)
        ):
            try:
                model: TableModel = fit(inner, data.without(fold), stages).model
            except InputError as error:
                # The other rows alone may be unfit to train on, as when only this fold has a claim.
                refusals.append(error)
                continue
        model.score_fold(data.known[fold])
        model.fingerprints, model.metadata = None, {}
        models.append(model)
    scored, needed = (
        sum(model.box_calibrator.n_calibration for model in models),
        rows_needed(1 - method.coverage),
    )
    if scored < needed:
        why = f" {refusals[0]}" if refusals else " Add rows or groups, or lower the coverage."
        raise InputError(
            f"The folds score {scored} rows, where coverage {method.coverage} needs {needed}.{why}"
        )

    cross = CrossModel.around(whole.model, models)
    cross.method = replace(cross.method, calibrate=True)
    cross.pool()
    if devices.shared(stages.settings):
        cross.load_state_dict(devices.from_first(cross.state_dict()))
    facts = whole.facts | {"n_calibration": scored, "n_folds": len(models)}
    return replace(whole, model=cross, facts=facts, notes=[*whole.notes, *_notes(cross, data)])


def _notes(model: CrossModel, data: CrossDataModule) -> list[str]:
    scored, least = model.box_calibrator.n_calibration, max(2 * model.coverage - 1, 0)
    notes = [
        f"All {data.n_training:,} rows trained the model. CV+ calibrated it on {scored:,} of them, in "
        f"{model.n_folds} folds: that proves a coverage of {100 * least:g}%, and gives about "
        f"{100 * model.coverage:g}%."
    ]
    if data.known.group is not None:
        notes.append(
            "Whole groups are held out, and rows of one group are not independent, so the coverage guarantee "
            "is approximate."
        )
    return notes + [checks.ENTRY_NOTE] * ("entry" in model.schema.roles)
