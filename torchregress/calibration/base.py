"""What every calibrator shares: groups, shift weights, thresholds and saved state."""

import json
import math
import warnings
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from torchregress._utils.conformal import conformal_rank, exact, rows_needed
from torchregress._utils.errors import InputError
from torchregress._utils.layers import Float64Buffers, Resizable
from torchregress._utils.precision import full_precision, on_any_device, origin, portable
from torchregress.calibration import inputs
from torchregress.calibration.shift import DensityRatio, effective_sample_size
from torchregress.regions.base import Region
from torchregress.regions.cross import Scorer
from torchregress.regions.wrappers import on_device


@on_any_device
def conformal_quantile(
    scores: Tensor, alpha: float, weights: Tensor | None = None, new_weights: Tensor | None = None
) -> Tensor:
    """The score of rank ⌈(n + 1)(1 - alpha)⌉, or +∞ if there is none.

    With weights it is the 1 - alpha quantile of Σ wᵢ δ(sᵢ) + w δ(+∞), normalised, for a new row's weight w.

    Args:
        scores: Shape (n,), in any order.
        weights: Covariate-shift weights of those rows, (n,).
        new_weights: The weights of the rows to predict, (m,).

    Returns:
        A scalar, or (m,) with weights.

    Examples:
        >>> conformal_quantile(torch.arange(1.0, 20.0), 0.1), conformal_quantile(torch.ones(8), 0.1)
        (tensor(18.), tensor(inf))
    """
    if scores.ndim != 1:
        raise InputError(f"Scores must have shape (n,), not {tuple(scores.shape)}.")
    if (weights is None) != (new_weights is None):
        raise InputError("Shift weights are needed both for the calibration rows and for the new rows.")
    rank = conformal_rank(len(scores), alpha)
    padded = torch.cat([scores, scores.new_full((1,), math.inf)])
    if weights is None or new_weights is None:
        return padded.kthvalue(rank).values
    padded, order = padded.sort(stable=True)
    mass = weights.double()[order[:-1]].cumsum(0)
    # The slack absorbs the rounding of the sum, so that equal weights give the exact rank.
    wanted = (mass[-1:].sum() + new_weights.double()) * (float(1 - exact(alpha)) * (1 - 1e-12))
    return padded[torch.searchsorted(mass, wanted)]


class UnboundedWarning(UserWarning):
    """Some regions are the whole space, because the calibration rows cannot vouch for less."""


class Calibrator(Resizable, Float64Buffers):
    """Split conformal prediction: {y : score(y) ≤ q̂} holds a new target with probability ≥ 1 - alpha.

    A subclass defines `score` and `region`.

    Args:
        alpha: The share of targets that may be missed. Setting it later ranks the stored scores anew.

    Attributes:
        accepts: The kinds of prediction that it takes, declared by its class: "tensor" (point predictions,
            (n, d)), "point" (a `Point`, with its scale), "quantiles", "distribution", or "context" (what an
            SLS frontier reads).
        boxes: Whether its regions are boxes, so that it gives the intervals and can score censored rows.
        unbounded: Whether its regions ignore the support, and so must be drawn before a map into a range.
        cross: Whether CV+ can use it. For boxes, `region` must then take thresholds of shape (k, n). Any
            other calibrator must define `score_function`.
        labels: The groups seen in calibration, as text, in the order of `q_hat`.
        scores: The calibration rows' scores, group after group.

    Examples:
        >>> calibrator = Calibrator(alpha=0.1).calibrate_scores(torch.arange(1.0, 20.0))
        >>> calibrator.thresholds(2).tolist()
        [18.0, 18.0]
    """

    accepts: ClassVar[frozenset[str]] = frozenset({"tensor", "quantiles", "distribution"})
    boxes: ClassVar[bool] = False
    unbounded: ClassVar[bool] = False
    cross: ClassVar[bool] = False

    _saved: ClassVar[tuple[str, ...]] = ("alpha", "_aim", "labels", "_sizes")
    _optional: ClassVar[tuple[str, ...]] = ()
    """Those of `_saved` that a state of release 0.1.0 lacks."""
    scores: Tensor
    weights: Tensor

    def __init__(self, alpha: float = 0.1) -> None:
        super().__init__()
        self.alpha = alpha
        for name in ("scores", "weights"):
            self.register_buffer(name, torch.empty(0, dtype=torch.float64))
        self.reset()

    def score(self, y_pred: Any, target: Tensor, x: Tensor | None) -> Tensor:
        """How badly each row's target, (n, d), fits its prediction: (n,)."""
        raise NotImplementedError

    def region(self, y_pred: Any, threshold: Tensor, x: Tensor | None) -> Region:
        """The targets that score at most each row's threshold, (n,), which may be infinite."""
        raise NotImplementedError

    def score_function(self, y_pred: Any) -> Scorer:
        """`score` as a function of many targets for each row, which does the rest of its work only once."""
        raise NotImplementedError

    def censored_score(self, y_pred: Any, lower: Tensor, upper: Tensor, x: Tensor | None) -> Tensor:
        """The worst score of any target between `lower` and `upper`."""
        raise InputError(
            f"{type(self).__name__} cannot calibrate on censored rows. Use JointBox, CQR or SplitConformal."
        )

    @property
    def alpha(self) -> float:
        return self._alpha

    @alpha.setter
    def alpha(self, value: float) -> None:
        self._alpha = float(exact(value))

    @property
    def aim(self) -> float:
        """The alpha that shapes scores and regions. Calibration fixes it, so that the two always agree."""
        return self._aim or self.alpha

    @property
    def calibrated(self) -> bool:
        return bool(self._sizes)

    @property
    def n_calibration(self) -> int:
        return len(self.scores)

    @property
    def effective_sample_size(self) -> float:
        """How many rows the calibration is worth, after any shift weights."""
        return effective_sample_size(self.weights) if len(self.weights) else self.n_calibration

    @property
    def q_hat(self) -> Tensor:
        """The threshold, or one for each of `labels`. Under a shift, that of a row of the mean weight."""
        self._require_calibration()
        each = [self._quantile(group, None).reshape(()) for group in range(len(self._sizes))]
        return torch.stack(each) if self.labels else each[0]

    def reset(self) -> None:
        """Forget the calibration."""
        self.scores, self.weights = self.scores.new_empty(0), self.weights.new_empty(0)
        self.ratio = DensityRatio().to(self.scores.device)
        self.labels: list[str] = []
        self._sizes: list[int] = []
        self._aim: float | None = None

    @torch.no_grad()
    def calibrate(
        self,
        y_pred: Any,
        target: Any,
        *,
        mask: Any = None,
        groups: Any = None,
        weights: Any = None,
        x: Any = None,
        lower: Any = None,
        upper: Any = None,
        unlabelled: Any = None,
    ) -> Self:
        """Calibrate on rows that training never saw. If this fails, an earlier calibration stands.

        Args:
            y_pred: The prediction for n rows, of a kind that the subclass names.
            target: Shape (n,) or (n, d).
            mask: Shape (n,) or (n, d). A row counts if all its entries are true.
            groups: A label for each row. Each group then gets its own threshold and guarantee.
            weights: p_new(x) / p_calibration(x), up to a factor, (n,). These are not loss weights.
            x: The features, for scores that use them.
            lower, upper: The ends of censored targets, shaped like `target`, and equal where it was seen.
            unlabelled: Features of rows like those to be predicted, to estimate the weights from, with `x`.
        """
        before = self.state_dict()
        try:
            self.reset()
            scores, keep = self.row_scores(y_pred, target, mask=mask, x=x, lower=lower, upper=upper)
            if unlabelled is not None:
                if x is None or weights is not None:
                    raise InputError("To estimate shift weights, pass x and unlabelled, and no weights.")
                weights = self.ratio.fit(inputs.tensor(portable(x), keep.device)[keep], unlabelled)(
                    portable(x)
                )
            return self.calibrate_scores(scores, mask=keep, groups=groups, weights=weights)
        except Exception:
            self.load_state_dict(before)
            raise

    @torch.no_grad()
    def row_scores(
        self,
        y_pred: Any,
        target: Any,
        *,
        mask: Any = None,
        x: Any = None,
        lower: Any = None,
        upper: Any = None,
    ) -> tuple[Tensor, Tensor]:
        """Each row's score, and whether the row counts. After `reset`, call it batch by batch."""
        y_pred, x = self._read(y_pred, x)
        target = inputs.columns(target)
        inputs.require_shape("target", target, (inputs.length(y_pred), target.shape[1]))
        keep, lower, upper = inputs.observations(target, mask, lower, upper)
        with full_precision():
            if lower is upper or lower.equal(upper):
                return self.score(y_pred, lower, x), keep
            return self.censored_score(y_pred, lower, upper, x), keep

    def calibrate_scores(
        self, scores: Tensor, *, mask: Tensor | None = None, groups: Any = None, weights: Any = None
    ) -> Self:
        """Calibrate on scores, (n,), that were computed beforehand."""
        scores, mask, n = portable(scores), portable(mask), len(scores)
        inputs.require_shape("scores", scores, (n,))
        labels, index = ([], None) if groups is None else inputs.labelled(groups, n)
        rows = slice(None) if mask is None or mask.all() else mask.nonzero()[:, 0]
        sizes = [len(scores[rows])]
        if index is not None:
            index = index.to(scores.device)[rows]
            sizes = index.bincount(minlength=len(labels)).tolist()
            rows = torch.arange(n, device=scores.device)[rows][index.argsort(stable=True)]
        kept = scores.detach()[rows].to(torch.float64, copy=True)
        if not len(kept):
            raise InputError(f"There are no calibration rows. At least {rows_needed(self.alpha)} are needed.")
        if broken := int(kept.isnan().sum()):
            raise InputError(f"{broken} calibration rows score NaN. Check that their predictions are finite.")
        shift = kept.new_empty(0) if weights is None else inputs.shift_weights(weights, n, kept.device)[rows]
        if len(shift) and not shift.any():
            raise InputError("Every shift weight is zero. Some calibration rows must resemble the new ones.")
        self.scores, self.weights = kept, shift.clone()
        self.labels, self._sizes = labels, sizes
        self._aim = self.aim
        self._warn_if_few(dict(zip(labels, sizes, strict=True)) if labels else {None: len(kept)})
        return self

    def thresholds(self, n: int, *, groups: Any = None, weights: Any = None, x: Any = None) -> Tensor:
        """The threshold of each of `n` new rows. Groups that were unseen or too small get +∞."""
        self._require_calibration()
        weights = self._new_weights(n, weights, x)
        if (groups is None) == bool(self.labels):
            raise InputError("Pass groups both to calibrate and to predict, or to neither.")
        if groups is None:
            self._warn_if_few({None: self.n_calibration})
            return self._quantile(0, weights).expand(n)
        labels, index = inputs.labelled(groups, n)
        known = {label: group for group, label in enumerate(self.labels)}
        self._warn_if_few({label: self._sizes[known[label]] if label in known else 0 for label in labels})
        result = self.scores.new_full((n,), math.inf)
        index = index.to(self.scores.device)
        for label, rows in zip(labels, index.argsort().split(index.bincount().tolist()), strict=False):
            if label in known:
                result[rows] = self._quantile(known[label], None if weights is None else weights[rows])
        return result

    def unbounded_share(self, n: int, *, groups: Any = None, weights: Any = None, x: Any = None) -> float:
        """The share of `n` new rows whose threshold is infinite."""
        return self.thresholds(n, groups=groups, weights=weights, x=x).isposinf().double().mean().item()

    @torch.no_grad()
    def predict_region(
        self, y_pred: Any, *, groups: Any = None, weights: Any = None, x: Any = None, threshold: Any = None
    ) -> Region:
        """Each row's region. Give groups and weights if calibration had them, or `x` to estimate weights.

        Args:
            threshold: Each row's own, (n,), in place of the calibrated one.
        """
        device = origin(y_pred)
        y_pred, x = self._read(y_pred, x)
        if threshold is None:
            threshold = self.thresholds(inputs.length(y_pred), groups=groups, weights=weights, x=x)
        if len(self.weights) and (unbounded := int(threshold.isposinf().sum())):
            message = (
                f"{unbounded} of {len(threshold)} rows are too unlike the calibration rows to be bounded. "
                f"The effective sample size is {self.effective_sample_size:.0f}; add rows that resemble them."
            )
            warnings.warn(message, UnboundedWarning, stacklevel=3)
        with full_precision():
            return on_device(self.region(y_pred, threshold, x), device)

    def predict_interval(
        self, y_pred: Any, *, groups: Any = None, weights: Any = None, x: Any = None
    ) -> tuple[Tensor, Tensor]:
        """The lower and upper bounds of each region: (n, d), or (n,) for a prediction of shape (n,)."""
        region = self.predict_region(y_pred, groups=groups, weights=weights, x=x)
        with full_precision():
            lower, upper = region.bounds()
        return (lower[:, 0], upper[:, 0]) if inputs.is_flat(y_pred) else (lower, upper)

    def get_extra_state(self) -> Tensor:
        # As a tensor, since much code takes every entry of a state dict for one.
        text = json.dumps({name: getattr(self, name) for name in self._saved})
        return torch.tensor(list(text.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        saved = dict.fromkeys(self._optional) | json.loads(bytes(state.tolist()))
        for name in self._saved:
            setattr(self, name, saved[name])

    def extra_repr(self) -> str:
        return f"alpha={self.alpha:g}, n_calibration={self.n_calibration}"

    def _read(self, y_pred: Any, x: Any) -> tuple[Any, Tensor | None]:
        """The prediction and the features as `score` and `region` get them, fit for work in float64."""
        return inputs.prediction(portable(y_pred)), None if x is None else portable(inputs.tensor(x))

    def _quantile(self, group: int, new_weights: Tensor | None) -> Tensor:
        start = sum(self._sizes[:group])
        rows = slice(start, start + self._sizes[group])
        if not len(self.weights):
            return conformal_quantile(self.scores[rows], self.alpha)
        weights = self.weights[rows]
        new_weights = weights.mean().nan_to_num(1)[None] if new_weights is None else new_weights
        # A group without weight vouches for no row, even for one of weight zero.
        new_weights = new_weights.double().clamp(min=1e-300)
        return conformal_quantile(self.scores[rows], self.alpha, weights, new_weights)

    def _new_weights(self, n: int, weights: Any, x: Any) -> Tensor | None:
        if self.ratio.fitted:
            if x is None or weights is not None:
                raise InputError("The shift weights were estimated from features, so pass x and no weights.")
            weights = self.ratio(portable(x))
        if (weights is None) == bool(len(self.weights)):
            raise InputError("Pass shift weights both to calibrate and to predict, or to neither.")
        return None if weights is None else inputs.shift_weights(weights, n, self.scores.device)

    def _require_calibration(self) -> None:
        if not self.calibrated:
            raise RuntimeError(
                f"{type(self).__name__} is not calibrated. Call calibrate on held-out rows first."
            )

    def _warn_if_few(self, sizes: dict[Any, int]) -> None:
        needed = rows_needed(self.alpha)
        few = [(label, size) for label, size in sizes.items() if size < needed]
        if few:
            named = [
                ("it" if label is None else f"group {label!r}") + f" has {size}" for label, size in few[:10]
            ]
            more = f", and {len(few) - 10} more groups are short" if len(few) > 10 else ""
            message = (
                f"Coverage {1 - self.alpha:g} needs {needed} rows, but {', '.join(named)}{more}. "
                "Those regions are unbounded."
            )
            warnings.warn(message, UnboundedWarning, stacklevel=3)
