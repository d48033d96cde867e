"""The metrics as torchmetrics classes. Most take `update(prediction, target)`, as their functions do."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import MeanSquaredError, Metric
from torchmetrics.utilities.data import dim_zero_cat

from torchregress._utils.errors import InputError
from torchregress._utils.precision import (
    CPU,
    Conversion,
    delivered,
    destination,
    has_float64,
    keeping_float64,
    portable,
)
from torchregress.metrics import calibration, conditional, coverage, scores, tariff
from torchregress.metrics.inputs import as_point, check_level, columns, matched


class Float64Metric(Metric):
    """A metric whose state stays in float64. For a device that has none, it stays on the CPU.

    Results then reach that device in float32.
    """

    _stands_in_for: torch.device | None = None

    def _apply(self, fn: Conversion, exclude_state: Sequence[str] = "") -> nn.Module:  # type: ignore[override]
        device = destination(fn, self._stands_in_for or CPU)
        self._stands_in_for = None if has_float64(device) else device
        return super()._apply(keeping_float64(fn), exclude_state)

    @property
    def device(self) -> torch.device:
        """The device that the metric was moved to, wherever its state is."""
        return self._stands_in_for or super().device

    def result(self, value: Any) -> Any:
        """What `compute` returns, on the device that the metric was moved to."""
        return delivered(value, self._stands_in_for)


class RMSE(Float64Metric, MeanSquaredError):
    """torchmetrics' own, reading any kind of prediction as `rmse` does."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(squared=False, **kwargs)
        self.set_dtype(torch.float64)

    def update(self, prediction: Any, target: Tensor) -> None:
        super().update(*(each.contiguous() for each in matched(as_point(portable(prediction)), target)))

    def compute(self) -> Tensor:
        return self.result(super().compute())


class Ratio(Float64Metric):
    """A sum over a count, both added across batches and ranks.

    Args:
        shape: That of the sum and of the count.
        settings: Whatever tells this metric from others of its class.
        kwargs: Passed to `torchmetrics.Metric`.
    """

    full_state_update = False
    is_differentiable = False
    higher_is_better: bool | None = False
    total: Tensor
    count: Tensor

    def __init__(self, shape: tuple[int, ...] = (), settings: object = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("total", torch.zeros(shape, dtype=torch.float64), "sum")
        self.add_state("count", torch.zeros(shape, dtype=torch.long), "sum")
        _keep_apart(self, settings)

    def add(self, total: Tensor, count: Tensor | int) -> None:
        if total.shape != self.total.shape:
            raise InputError(
                f"{type(self).__name__} was built for another number of targets. Pass `targets`."
            )
        self.total, self.count = self.total + portable(total).detach(), self.count + portable(count)

    def add_rows(self, rows: Tensor) -> None:
        self.add(portable(rows).double().sum(0), len(rows))

    def compute(self) -> Any:
        return self.result(self.total / self.count)


class RowMean(Ratio):
    """The mean of `function(prediction, target, **options)` over rows."""

    function: Callable[..., Tensor]

    def __init__(self, options: dict[str, Any], shape: tuple[int, ...] = (), **kwargs: Any) -> None:
        super().__init__(shape, options, **kwargs)
        self.options = options

    def update(self, prediction: Any, target: Tensor) -> None:
        self.add_rows(type(self).function(prediction, target, **self.options, reduction="none"))


class NLL(RowMean):
    """The mean of `nll`."""

    function = scores.nll

    def __init__(self, **kwargs: Any) -> None:
        super().__init__({}, **kwargs)


class CRPS(RowMean):
    """The mean of `crps`.

    Examples:
        >>> metric = CRPS()
        >>> metric.update(torch.distributions.Normal(torch.zeros(4), 1.0), torch.zeros(4))
        >>> round(metric.compute().item(), 4)
        0.2337
    """

    function = scores.crps

    def __init__(self, **kwargs: Any) -> None:
        super().__init__({}, **kwargs)


class CDELoss(RowMean):
    """The mean of `cde_loss`."""

    function = scores.cde_loss

    def __init__(self, **kwargs: Any) -> None:
        super().__init__({}, **kwargs)


class EnergyScore(RowMean):
    """The mean of `energy_score`."""

    function = scores.energy_score

    def __init__(self, partners: int = 32, **kwargs: Any) -> None:
        super().__init__({"partners": partners}, **kwargs)


class PinballScore(RowMean):
    """The mean of `pinball_score`."""

    function = scores.pinball_score

    def __init__(self, levels: Sequence[float] | None = None, **kwargs: Any) -> None:
        super().__init__({"levels": levels}, **kwargs)


class IntervalScore(RowMean):
    """The mean of `interval_score`."""

    function = scores.interval_score

    def __init__(self, level: float, **kwargs: Any) -> None:
        super().__init__({"level": check_level(level)}, **kwargs)


class JointCoverage(RowMean):
    """`joint_coverage`. Two of them at different levels stay apart in a collection."""

    function = coverage.joint_coverage
    higher_is_better = None

    def __init__(self, level: float | None = None, **kwargs: Any) -> None:
        super().__init__({"level": level}, **kwargs)

    def interval(self, confidence: float = 0.95) -> tuple[float, float]:
        """The `binomial_interval` of the rows so far. Under DDP every rank must call it."""
        with self.sync_context():
            return coverage.binomial_interval(int(self.total), int(self.count), confidence)


class MarginalCoverage(RowMean):
    """`marginal_coverage` of each of the `targets`."""

    function = coverage.marginal_coverage
    higher_is_better = None

    def __init__(self, level: float | None = None, targets: int = 1, **kwargs: Any) -> None:
        super().__init__({"level": level}, (targets,), **kwargs)


class IntervalWidth(Ratio):
    """`interval_width` of each of the `targets`. `update` takes the target only to fit in a collection."""

    def __init__(self, level: float | None = None, targets: int = 1, **kwargs: Any) -> None:
        super().__init__((targets,), level, **kwargs)
        self.level = level

    def update(self, prediction: Any, target: Tensor | None = None) -> None:
        self.add_rows(coverage.interval_width(prediction, self.level, reduction="none"))


class LogVolume(Ratio):
    """`log_volume`. `update` takes the target only to fit in a collection."""

    def __init__(self, level: float | None = None, **kwargs: Any) -> None:
        super().__init__((), level, **kwargs)
        self.level = level

    def update(self, prediction: Any, target: Tensor | None = None) -> None:
        self.add_rows(coverage.log_volume(prediction, self.level, reduction="none"))


class CensoredNLL(Ratio):
    """The mean of `censored_nll`."""

    def update(self, prediction: Any, lower: Tensor, upper: Tensor) -> None:
        self.add_rows(scores.censored_nll(prediction, lower, upper, reduction="none"))


class CensoredCoverage(Ratio):
    """The two bounds of `censored_coverage`."""

    higher_is_better = None

    def __init__(self, level: float | None = None, **kwargs: Any) -> None:
        super().__init__((2,), level, **kwargs)
        self.level = level

    def update(self, prediction: Any, lower: Tensor, upper: Tensor) -> None:
        self.add_rows(coverage.censored_coverage(prediction, lower, upper, self.level, reduction="none"))


class PITHistogram(Ratio):
    """The proportion of `pit` values in each of `bins` equal bins, for each target: (bins, targets)."""

    higher_is_better: bool | None = None

    def __init__(self, bins: int = 10, targets: int = 1, **kwargs: Any) -> None:
        super().__init__((bins, targets), **kwargs)

    def update(self, prediction: Any, target: Tensor) -> None:
        values, bins = columns(calibration.pit(prediction, target)), len(self.total)
        curve = calibration.calibration_curve(values, torch.arange(1, bins + 1).double() / bins)
        self.add(len(values) * curve.diff(dim=0, prepend=torch.zeros_like(curve[:1])), len(values))


class CalibrationError(PITHistogram):
    """`calibration_error`, over all the `targets`."""

    higher_is_better = False

    def __init__(self, targets: int = 1, **kwargs: Any) -> None:
        super().__init__(len(calibration.LEVELS) + 1, targets, **kwargs)

    def compute(self) -> Tensor:
        return self.result(calibration.curve_error((self.total / self.count).cumsum(0)[:-1]))


class ErrorByFrequency(Ratio):
    """`error_by_frequency`, with frequencies from the `reference` targets."""

    reference: Tensor

    def __init__(self, reference: Tensor, **kwargs: Any) -> None:
        reference = columns(reference)
        super().__init__((3, reference.shape[1]), hash(tuple(reference.flatten().tolist())), **kwargs)
        self.register_buffer("reference", reference, persistent=False)

    def update(self, prediction: Any, target: Tensor) -> None:
        self.add(*conditional.errors_in_frequency_classes(prediction, target, self.reference))

    def compute(self) -> dict[str, Tensor]:
        return dict(zip(conditional.FREQUENCIES, super().compute(), strict=True))


class CoverageByGroup(Ratio):
    """`coverage_by_group` for groups numbered 0 to `groups` - 1. An empty group gets NaN."""

    higher_is_better = None

    def __init__(self, groups: int, level: float | None = None, **kwargs: Any) -> None:
        super().__init__((groups,), level, **kwargs)
        self.level = level

    def update(self, prediction: Any, target: Tensor, groups: Tensor) -> None:
        covered = coverage.joint_coverage(prediction, target, self.level, reduction="none")
        labels, hits, rows = portable(conditional.coverage_by_group(covered, groups))
        member = torch.arange(len(self.total), device=labels.device)[:, None] == labels
        if not member.any(0).all():
            raise InputError(f"Groups must be numbered from 0 to {len(self.total) - 1}.")
        self.add((member * hits).sum(1), (member * rows).sum(1))


class StoredRows(Float64Metric):
    """For a metric that depends on all the rows at once, so that no sum can stand for them."""

    full_state_update = False
    is_differentiable = False
    values: list[Tensor]
    count: Tensor

    def __init__(self, settings: object = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("values", [], "cat")
        self.add_state("count", torch.tensor(0), "sum")
        _keep_apart(self, settings)
        # A rank with no rows sends a flat placeholder of this dtype, which the others' rows must match.
        self.set_dtype(torch.float64)

    def add_rows(self, *parts: Any) -> None:
        """Keep some rows' values, each part (n,) or (n, k)."""
        self.values.append(torch.cat([columns(part).detach() for part in parts], 1).flatten())
        self.count = self.count + len(parts[0])

    def rows(self) -> Tensor:
        """All rows, in an order that ignores batches and ranks."""
        rows = dim_zero_cat(self.values).view(int(self.count), -1)
        for column in range(rows.shape[1]):
            rows = rows[rows[:, column].argsort(stable=True)]
        return rows


class OfAllRows(StoredRows):
    """`function(prediction, target, exposure, **options)` of all rows, for one target."""

    higher_is_better: bool | None = True
    function: Callable[..., Tensor]

    def __init__(self, options: dict[str, Any], **kwargs: Any) -> None:
        super().__init__(options, **kwargs)
        self.options = options

    def update(self, prediction: Any, target: Tensor, exposure: Tensor | None = None) -> None:
        given = [as_point(portable(prediction)), target, *([] if exposure is None else [exposure])]
        parts = matched(*given)
        if parts[0].shape[1] != 1:
            raise InputError(f"{type(self).__name__} takes one target. Pass one column at a time.")
        self.add_rows(*parts)

    def compute(self) -> Tensor:
        return self.result(type(self).function(*self.rows().T, **self.options))


class Gini(OfAllRows):
    """`gini`, from `update(prediction, target, exposure=None)`."""

    function = tariff.gini

    def __init__(self, normalized: bool = False, **kwargs: Any) -> None:
        super().__init__({"normalized": normalized}, **kwargs)


class Lift(OfAllRows):
    """`lift`, from `update(prediction, target, exposure=None)`."""

    function = tariff.lift

    def __init__(self, bands: int = 10, **kwargs: Any) -> None:
        super().__init__({"bands": bands}, **kwargs)


class CoverageOfRows(StoredRows):
    """For slices of coverage that depend on all the rows."""

    def __init__(self, level: float | None, **kwargs: Any) -> None:
        super().__init__(level, **kwargs)
        self.level = level

    def store(self, prediction: Any, target: Tensor, beside: Tensor) -> None:
        self.add_rows(coverage.joint_coverage(prediction, target, self.level, reduction="none"), beside)

    def stored(self) -> tuple[Tensor, Tensor]:
        """Whether each row is covered, and its values."""
        rows = self.rows()
        return rows[:, 0].bool(), rows[:, 1:]


class CoverageBySize(CoverageOfRows):
    """The coverages of `coverage_by_size`, from the smallest regions to the largest."""

    def __init__(self, bins: int = 5, level: float | None = None, **kwargs: Any) -> None:
        super().__init__(level, **kwargs)
        self.bins = bins

    def update(self, prediction: Any, target: Tensor) -> None:
        self.store(prediction, target, coverage.log_volume(prediction, self.level, reduction="none"))

    def compute(self) -> Tensor:
        return self.result(conditional.coverage_by_size(*self.stored(), self.bins).coverage)


class WorstSlabCoverage(CoverageOfRows):
    """The coverage of `worst_slab_coverage`."""

    higher_is_better = True

    def __init__(self, share: float = 0.2, level: float | None = None, **kwargs: Any) -> None:
        super().__init__(level, **kwargs)
        self.share = check_level(share)

    def update(self, prediction: Any, target: Tensor, x: Tensor) -> None:
        self.store(prediction, target, x)

    def compute(self) -> Tensor:
        slab = conditional.worst_slab_coverage(*self.stored(), share=self.share)
        return self.result(torch.tensor(slab.coverage, device=self.count.device))


def _keep_apart(metric: Metric, settings: object) -> None:
    """A MetricCollection merges, for good, metrics whose states share names and agree on one batch."""
    metric.add_state(f"is {type(metric).__name__} of {settings}", torch.tensor(0), "sum")
