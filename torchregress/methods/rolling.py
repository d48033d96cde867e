"""The recipe for rows in time order: a fit at each rolling origin, and a last one on all the rows.

No row is kept from the last model. Its errors are judged by those that the same method made when it was
fitted earlier and predicted the rows that came next.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from torchregress._utils.errors import InputError
from torchregress.calibration import CTI
from torchregress.data.series import SeriesDataModule
from torchregress.data.splits import Splits
from torchregress.methods.training import Stages
from torchregress.model import Method, Part, checks
from torchregress.model.forecast import ForecastModel
from torchregress.model.table import as_batch
from torchregress.model.timeline import Timeline
from torchregress.tables import Rows, rolling_origins

if TYPE_CHECKING:
    from torchregress.methods.fitting import Fit

ORIGINS = 3
"""The test rows, if there are any, follow the last of them."""

_ROWS_AT_AN_ORIGIN = 5000

History = list[tuple[ForecastModel, Rows]]


def rolls(method: Method, rows: Rows) -> bool:
    """Whether rows get rolling origins. Lifetimes and weighted coverage need one calibration set."""
    return rows.time is not None and not rows.extras.keys() & {"lower", "entry"} and method.covers is None


def fit_rolling(
    method: Method, data: SeriesDataModule, stages: Stages, fit: Callable[[Method, Splits, Stages], "Fit"]
) -> "Fit":
    """Fit a `ForecastModel` to all the rows, but for those that a split column holds out.

    Args:
        fit: What fits one model to one split.
    """
    _check(method, data)
    rows, split = data.rows, data.split
    pairs = rolling_origins(rows, split, ORIGINS - bool(len(split.test))) if method.calibrate else []
    pairs = [(earlier, later) for earlier, later in pairs if rows.complete[later].any()]
    known = np.union1d(split.train, split.calibration) if pairs else split.train
    # Test rows that the user has named never train.
    refits = len(split.test) > 0 and rows.split is None
    inner = replace(method, calibrate=False, by_group=False)

    def fitted(method: Method, training: np.ndarray) -> "Fit":
        result = fit(method, data.only(training), stages)
        # Encoded as new rows are, since cross-fitted inputs would tell equal rows apart.
        timeline = Timeline.of(as_batch(rows[training], result.model.encoder))
        if data.rest is not None:
            # A sample does not show where each series ends.
            timeline = replace(timeline, floor=max(timeline.last.values()))
        result.model = ForecastModel.following(result.model, timeline)
        result.model.fit_trend(result.data.seen)
        return result

    last = fitted(inner, np.union1d(known, split.test) if refits else known)
    alike = _scoring_alike(inner, last.model)
    history: History = []
    for earlier, later in reversed(pairs):
        try:
            history.insert(0, (fitted(alike, earlier).model, _spread(rows[later])))
        except InputError:
            # The first rows may be unfit to train on by themselves, as when a product had not yet sold.
            if not history:
                raise
            break
    if method.calibrate and not pairs:
        history = [(last.model, data.calibration)]
    tested = fitted(alike, known).model if refits else None
    if tested is not None:
        final = [*history, (copy.deepcopy(tested), _spread(data.test))]
        _finish(tested, method, copy.deepcopy(history))
        history = final if data.test.complete.any() else history
    _finish(last.model, method, history)

    data.n_training = last.data.n_training
    notes = [*data.notes, *(note for note in last.notes if note not in data.notes)]
    notes += _notes(last.model, len(history) if pairs else 0, refits)
    facts = last.facts | {"n_calibration": last.model.box_calibrator.n_calibration}
    return replace(last, data=data, facts=facts, notes=notes, tested=tested)


def _check(method: Method, data: SeriesDataModule) -> None:
    """What the fits would refuse if they calibrated."""
    loss = method.build_loss(data.seen["x"].shape[-1], len(data.targets))
    checks.check_calibrator(method, loss, censored=False)
    if method.calibrate and (rows := data.held_out("calibration", dict)) is not None:
        checks.check_rows_to_recalibrate(method, rows)
        if method.by_group:
            checks.require_groups(rows)


def _scoring_alike(method: Method, last: ForecastModel) -> Method:
    """The method whose scores mean what the last model's do, whichever point masses earlier rows show."""
    if last.masses is None:
        return replace(method, point_masses=False)
    return replace(method, calibrator=Part(CTI, {"per_row": True})) if method.trains_frontier else method


def _spread(rows: Rows) -> Rows:
    """As many of the rows as calibration needs, from all over their period."""
    rows = rows[rows.complete]
    assert rows.time is not None
    order = np.argsort(rows.time, kind="stable")
    chosen = np.random.default_rng(0).permutation(len(rows))[:_ROWS_AT_AN_ORIGIN]
    return rows[order[np.sort(chosen)]]


def _finish(model: ForecastModel, method: Method, history: History) -> None:
    """Keep the trend unless it misled at the origins, and calibrate."""
    model.method = replace(model.method, calibrate=method.calibrate, by_group=method.by_group)
    if _trend_misled(history):
        for each in (model, *(origin for origin, _ in history)):
            each.trend = None
    model.open_limits()
    if not method.calibrate:
        return
    if model.recalibration is not None:
        history = [(origin, origin.correct_distribution(rows)) for origin, rows in history]
        model.recalibration.load_state_dict(history[-1][0].recalibration.state_dict())  # type: ignore[union-attr]
    model.start(history)


def _trend_misled(history: History) -> bool:
    """Whether the origins' absolute errors would have been smaller without their trends."""
    gain = 0.0
    for origin, rows in history:
        if origin.trend is not None:
            batch, level = origin.outcomes(rows), copy.copy(origin)
            level.trend = None
            errors = [(each.point(batch) - batch["y"]).abs().sum(0) for each in (level, origin)]
            gain += ((errors[0] - errors[1]) / (errors[0] + errors[1])).nan_to_num().sum().item()
    return gain < 0


def _notes(model: ForecastModel, origins: int, refitted: bool) -> list[str]:
    notes = []
    if origins:
        notes.append(
            f"Calibrated on the errors at {origins} rolling {'origin' if origins == 1 else 'origins'}, "
            "then trained up to the latest row. Update the model with each new outcome to keep its coverage."
        )
    if refitted:
        notes.append(
            "The test figures are of a fit before the test rows. The saved model has trained on them too."
        )
    if model.trend is not None:
        names = [repr(name) for name, moves in zip(model.targets, model.trend.moves, strict=True) if moves]
        notes.append(f"The trend in {', '.join(names)} has been steady, so it carries on in a straight line.")
    return notes
