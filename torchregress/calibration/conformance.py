"""The test that any calibrator must pass."""

import copy
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from torchregress._utils.batches import chunks
from torchregress.calibration.base import Calibrator
from torchregress.calibration.online import OnlineConformal
from torchregress.distributions import GaussianMixture
from torchregress.distributions.conformance import (
    STANDARD_ERRORS,
    agree,
    explained,
    require,
    require_shape,
    seeded,
)
from torchregress.predictions import Point, Quantiles
from torchregress.regions import Region

KINDS = ("tensor", "point", "quantiles", "distribution", "context")
ROWS, FEW_ROWS, FEATURES = 2000, 8, 3
ALPHA = 0.2

_LEVELS = (0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975)
_UPDATES = 8
_TIES = 0.002
"""The proportion of rows that rounding may put on the wrong side of a boundary."""


def check_calibrator(calibrator: Calibrator, *, n_targets: Sequence[int] = (1, 2)) -> None:
    """Test that a calibrator keeps its guarantee, on simulated predictions of each kind that it `accepts`.

    It checks that scores do not depend on the batch, that regions hold exactly the targets that score at most
    the threshold, that an infinite threshold gives everything, that bounds enclose the regions, that coverage
    is nominal overall and in groups, and that saved state gives the same regions. It works on copies, at
    alpha = 0.2 and with a fixed seed. The caller's random state is left alone.

    Args:
        calibrator: An instance, calibrated or not. It gets three features as `x`. One that accepts "context"
            needs the attributes `context_dim` and `n_targets`, and gets its context as `x`.
        n_targets: The numbers of targets to try, for the other kinds.

    Raises:
        AssertionError: At the first failure, with what was expected and how to mend it.

    Examples:
        >>> from torchregress.calibration import SplitConformal
        >>> check_calibrator(SplitConformal())
    """
    name = type(calibrator).__name__
    require(
        isinstance(calibrator, Calibrator), f"Pass an instance of a subclass of Calibrator, not a {name}."
    )
    accepts = calibrator.accepts
    require(
        bool(accepts) and set(accepts) <= set(KINDS),
        f"{name}: accepts must be a set of some of {', '.join(KINDS)}, not {accepts!r}.",
    )
    for method in ("score", "region"):
        require(
            getattr(type(calibrator), method) is not getattr(Calibrator, method), f"{name}: define {method}."
        )
    for kind in sorted(accepts, key=KINDS.index):
        remedy = f"Mend it, or leave {kind!r} out of its class attribute `accepts`."
        with seeded(), explained(f"{name} on the kind {kind!r}", remedy):
            context: Any = calibrator
            width = context.context_dim if kind == "context" else FEATURES
            for d in [context.n_targets] if kind == "context" else n_targets:
                _check(calibrator, _Rows.simulated(kind, d, width), _Rows.simulated(kind, d, width))


@dataclass
class _Rows:
    """Predictions, targets and features."""

    prediction: Any
    y: Tensor
    x: Tensor

    @classmethod
    def simulated(cls, kind: str, d: int, width: int) -> Self:
        """Targets with two modes, whose place and scale vary from row to row."""
        x = torch.randn(ROWS, width)
        scale = (0.3 * torch.randn(ROWS, 1, d)).exp()
        centres = x[:, :1, None] + scale * torch.tensor([[-1.0], [1.5]])
        law = GaussianMixture(torch.randn(ROWS, 2), centres, (1 / scale).diag_embed().expand(-1, 2, -1, -1))
        predictions = {
            "tensor": lambda: law.mean,
            "point": lambda: Point(law.mean, law.stddev),
            "quantiles": lambda: Quantiles(_LEVELS, law.quantile(_LEVELS)),
            "distribution": lambda: law,
            "context": lambda: x,
        }
        return cls(predictions[kind](), law.sample(), x)

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(self.prediction[rows], self.y[rows], self.x[rows])

    def scores(self, calibrator: Calibrator, **ends: Tensor) -> Tensor:
        return calibrator.row_scores(self.prediction, self.y, x=self.x, **ends)[0]

    def region(self, calibrator: Calibrator, **groups: Any) -> Region:
        return calibrator.predict_region(self.prediction, x=self.x, **groups)


def _check(original: Calibrator, old: _Rows, new: _Rows) -> None:
    scores = old.scores(_fresh(original))
    require_shape("score, with one number for each row,", scores, (ROWS,))
    require(~scores.isnan(), "score must not be NaN for finite targets. Guard its divisions and logarithms.")
    calibrator = _fresh(original).calibrate(old.prediction, old.y, x=old.x)
    scores = new.scores(calibrator)
    require(
        agree(new[:FEW_ROWS].scores(calibrator), scores[:FEW_ROWS]),
        "a row's score must depend neither on its batch nor on chance. Take no mean or scale over rows.",
    )
    _check_regions(calibrator, new, scores)
    _check_bounds(calibrator, new[:FEW_ROWS])
    _check_coverage(calibrator.scores, _covered(calibrator, new), "all rows")
    _check_state(calibrator, _fresh(original), new[:FEW_ROWS])
    _check_groups(_fresh(original), old, new)
    if calibrator.boxes:
        with explained(
            "with boxes = True, scoring censored rows", "Define censored_score, or set boxes = False."
        ):
            worst = new.scores(calibrator, lower=new.y - 1, upper=new.y + 1)
        require(
            worst >= scores, "censored_score must be the worst score from lower to upper. Take the greatest."
        )


def _check_regions(calibrator: Calibrator, rows: _Rows, scores: Tensor) -> None:
    # Each row gets a threshold of its own, as groups and shift weights would give it.
    ranks = torch.randint(ROWS // 2, ROWS, (ROWS,))
    threshold = calibrator.scores.sort().values[ranks]
    region = calibrator.region(rows.prediction, threshold, rows.x)
    require(isinstance(region, Region), f"region must return a Region, such as a Box, not {type(region)}.")
    inside = region.contains(rows.y)
    require_shape("the region's contains(y)", inside, (ROWS,))
    wrong = (inside != (scores <= threshold)).double().mean()
    require(
        wrong <= _TIES,
        f"region must hold exactly the targets whose score is at most their row's threshold, but {wrong:.1%} "
        "of the rows disagree. Solve score(y) ≤ threshold for y, with the threshold of each row.",
    )
    rows = rows[:FEW_ROWS]
    whole = calibrator.region(rows.prediction, threshold.new_full((FEW_ROWS,), math.inf), rows.x)
    far = rows.y + 20 * torch.randn(16, *rows.y.shape)
    lower, upper = whole.bounds()
    require(
        whole.contains(far).all() & lower.isneginf().all() & upper.isposinf().all(),
        "an infinite threshold must give the whole space, since too few calibration rows give one. "
        "Check for inf - inf and 0 * inf, and for any cap on the threshold.",
    )


def _check_bounds(calibrator: Calibrator, rows: _Rows) -> None:
    region = rows.region(calibrator)
    lower, upper = region.bounds()
    for corner in (lower, upper):
        require_shape("each corner of the region's bounds()", corner, tuple(rows.y.shape))
    log_volume = region.log_volume()
    require_shape("the region's log_volume()", log_volume, (FEW_ROWS,))
    y = rows.y + 3 * torch.randn(512, *rows.y.shape)
    inside, enclosed = region.contains(y), ((lower <= y) & (y <= upper)).all(-1)
    require_shape(f"the region's contains of {tuple(y.shape)}", inside, tuple(y.shape[:-1]))
    require(enclosed | ~inside, "the region's bounds must enclose all that it contains. Widen them.")
    require(
        log_volume <= (upper - lower).log().sum(-1) + 0.05,
        "the region's log_volume must be the log of a volume that fits in its bounds. Count overlaps once.",
    )
    if calibrator.boxes:
        require(inside == enclosed, "with boxes = True, a region must fill its bounds. Set boxes = False.")


def _covered(calibrator: Calibrator, rows: _Rows, **groups: Any) -> Tensor:
    """Whether each region holds its target. An online calibrator promises that only if it gets outcomes."""
    if not isinstance(calibrator, OnlineConformal):
        return rows.region(calibrator, **groups).contains(rows.y)
    calibrator, covered = copy.deepcopy(calibrator), []
    for piece in chunks(ROWS, ROWS // _UPDATES):
        some, labels = rows[piece], {name: each[piece] for name, each in groups.items()}
        covered.append(some.region(calibrator, **labels).contains(some.y))
        calibrator.update(some.prediction, some.y, x=some.x, **labels)
    return torch.cat(covered)


def _check_coverage(scores: Tensor, covered: Tensor, rows: str) -> None:
    coverage = covered.double().mean()
    chance = STANDARD_ERRORS * math.sqrt(ALPHA * (1 - ALPHA) * (1 / len(scores) + 1 / len(covered)))
    # Scores that tie at the threshold are all covered.
    most = (scores <= scores.quantile(1 - ALPHA, interpolation="higher")).double().mean()
    require(
        1 - ALPHA - chance <= coverage <= most + chance,
        f"the coverage of {rows} must be near {1 - ALPHA:.0%}, not {coverage:.0%}. Score calibration rows "
        "and new rows alike, and leave the threshold to the base class.",
    )


def _check_groups(calibrator: Calibrator, old: _Rows, new: _Rows) -> None:
    groups = torch.arange(ROWS) % 2
    old_y, new_y = (rows.y + 3 * groups[:, None] * torch.randn_like(rows.y) for rows in (old, new))
    calibrator.calibrate(old.prediction, old_y, x=old.x, groups=groups)
    covered = _covered(calibrator, replace(new, y=new_y), groups=groups)
    for group, scores in enumerate(calibrator.scores.chunk(2)):
        _check_coverage(scores, covered[groups == group], "each group")


def _check_state(calibrator: Calibrator, fresh: Calibrator, rows: _Rows) -> None:
    remedy = "Keep all that calibration learns in buffers, made in __init__."
    with explained("saving and loading its state_dict", remedy):
        file = io.BytesIO()
        torch.save(calibrator.state_dict(), file)
        fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        before, after = (torch.stack(rows.region(each).bounds()) for each in (calibrator, fresh))
    require(
        agree(before, after), f"a fresh instance must give the same regions from its state_dict. {remedy}"
    )


def _fresh(calibrator: Calibrator) -> Calibrator:
    fresh = copy.deepcopy(calibrator).cpu()
    fresh.reset()
    fresh.alpha = ALPHA
    return fresh
