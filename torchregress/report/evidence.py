"""Held-out rows and what a model said of them: all that the checklist and the plots look at."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchregress import metrics
from torchregress._utils.errors import InputError
from torchregress._utils.sampling import fixed_seed
from torchregress.calibration.shift import effective_sample_size
from torchregress.distributions import Law
from torchregress.metrics.inputs import as_point, columns, reduce
from torchregress.predictions import Point, Prediction, Quantiles
from torchregress.regions.base import Region
from torchregress.report.sections import Section

DRAWS, SIMULATED = 128, 16_000


@dataclass
class Evidence:
    """Held-out predictions: a model's, for `n` rows that it never saw, in the user's units and on the CPU.

    Attributes:
        x: Numeric features, (n, p).
        y: Targets, (n, d). For censored rows, their lower ends.
        prediction: A distribution, quantiles or a point.
        region: Each row's region, if the model has any.
        coverage: The proportion of targets that the regions should hold.
        n_calibration: The rows that calibrated them, or None if they are not calibrated.
        features, targets: The names of the columns of `x` and `y`.
        upper: The upper ends of censored rows, (n, d), equal to `y` where the target was seen.
        groups: A label for each row.
        by_group: Whether each group was calibrated on its own.
        n_folds: How many folds those rows were in, under CV+, or else 0.
        shifted: Whether calibration was weighted for covariate shift. `n_calibration` is then what the
            rows are worth, their effective number.
        examples: Gives the regions of the first so many rows alone, to draw.
        distant: Gives, for some factors, the log-volumes of the first rows' regions when their features lie
            that much farther from the mean.
        all_rows: The `coverage_bounds` of every test row, if these `n` are only a sample.
        method: The method's name, for the title, and so that it is not suggested as its own remedy.
        usable: The only methods to suggest, where others would refuse the rows, backbone or constraint.
        expectiles: Whether the prediction's `Quantiles` are expectiles, which hold no stated proportion.
        robust: Whether the fit resists outliers, so that heavy tails are no fault of it.
        mass_at_zero: Whether the method is made for targets that are often exactly 0.
        own_backbone: Whether the backbone is the user's own, which a remedy must then keep.
        learned: Whether `x` holds the features that this backbone has learned, for want of a table's columns.
        covers: "weight" or "exposure", if the coverage is a proportion of that and not of the rows.
        weights: Then, that of each row in `all_rows`, or else of each of the `n`.
        entry: What each target had to exceed to be in the data, (n,). The prediction is conditional on it.
        sections: What else the page shows of the model.
        updatable: Whether the model forecasts, and so promises its coverage only if it gets updates.
    """

    x: Tensor
    y: Tensor
    prediction: Prediction
    region: Region | None
    coverage: float
    n_calibration: int | None
    features: Sequence[str]
    targets: Sequence[str]
    upper: Tensor | None = None
    groups: Sequence[str] | None = None
    by_group: bool = False
    n_folds: int = 0
    shifted: bool = False
    examples: Callable[[int], Region] | None = None
    distant: Callable[[], dict[float, Tensor]] | None = None
    all_rows: Tensor | None = None
    method: str = ""
    usable: Sequence[str] | None = None
    expectiles: bool = False
    robust: bool = False
    mass_at_zero: bool = False
    own_backbone: bool = False
    learned: bool = False
    covers: str | None = None
    weights: Tensor | None = None
    entry: Tensor | None = None
    sections: Sequence[Section] = ()
    updatable: bool = False

    def __post_init__(self) -> None:
        self.x, self.y = columns(self.x), columns(self.y)
        if self.x.shape != (len(self.y), len(self.features)) or self.y.shape[1] != len(self.targets):
            raise InputError("x and y need the same number of rows, and a name for each of their columns.")
        self.upper = None if self.upper is None or columns(self.upper).equal(self.y) else columns(self.upper)

    @property
    def law(self) -> Law | None:
        return self.prediction if isinstance(self.prediction, Law) else None

    @property
    def quantiles(self) -> Quantiles | None:
        """Predicted quantiles that the targets can test: not expectiles, nor under censoring."""
        plain = not self.censored and not self.expectiles
        return self.prediction if plain and isinstance(self.prediction, Quantiles) else None

    @property
    def drawn_only(self) -> bool:
        """Whether the distribution has no formulas, so that one set of `draws` serves every figure."""
        return self.law is not None and not self.law.exact_cdf

    @property
    def has_point_masses(self) -> bool:
        """Whether the distribution has fitted point masses, such as a cap or each value of a rating."""
        return self.law is not None and self.law.has_point_masses

    @property
    def censored(self) -> bool:
        return self.upper is not None

    @cached_property
    def own_rows(self) -> Tensor:
        assert self.region is not None
        return coverage_bounds(self.region, self.y, self.y if self.upper is None else self.upper)

    @property
    def covered(self) -> Tensor:
        """Censored rows get the benefit of the doubt, so that any shortfall is real."""
        return self.own_rows[:, 1]

    @property
    def tally(self) -> tuple[int, int, int]:
        """How many test rows are surely covered, how many may be, and how many there are.

        Under `weights` these are what the rows are worth, their effective numbers.
        """
        bounds = self.own_rows if self.all_rows is None else self.all_rows
        if self.weights is not None:
            n = round(effective_sample_size(self.weights))
            surely, possibly = (n * reduce(bounds, "mean", self.weights)).round().long().tolist()
            return surely, possibly, n
        return int(bounds[:, 0].sum()), int(bounds[:, 1].sum()), len(bounds)

    @cached_property
    def log_volume(self) -> Tensor:
        assert self.region is not None
        return self.region.log_volume()

    @cached_property
    def single_valued(self) -> Tensor:
        """Whether each region is not empty, but allows some target only one value."""
        assert self.region is not None
        flat = self.log_volume.isneginf()
        # A point mass counts in a volume, so a region that holds nothing else is not flat.
        if not flat.any() and not self.has_point_masses:
            return flat
        lower, upper = self.region.bounds()
        occupied = torch.where(flat, self.region.contains(lower), self.has_point_masses)
        return occupied & (lower == upper).any(-1)

    @cached_property
    def growth(self) -> dict[float, float]:
        """For each factor of `distant`, the median of a region's width over that at the row itself."""
        if self.distant is None:
            return {}
        near = self.log_volume.nan_to_num(math.nan, math.nan, math.nan)
        ratios = {
            factor: ((far - near[: len(far)]).nanmedian() / self.y.shape[1]).exp().item()
            for factor, far in self.distant().items()
        }
        return {factor: ratio for factor, ratio in ratios.items() if not math.isnan(ratio)}

    @cached_property
    def draws(self) -> Tensor:
        assert self.law is not None
        return self.law.points(DRAWS).double()

    @cached_property
    def simulated(self) -> Tensor:
        """Random draws, (m, n, d). Unlike `draws`, they differ by row, so they pool smoothly."""
        assert self.law is not None
        with fixed_seed(0, accelerators=False):
            return self.law.sample((math.ceil(SIMULATED / len(self.y)),)).double()

    @cached_property
    def quartiles(self) -> Tensor:
        """(3, n, d). Unlike moments, they exist for every distribution."""
        return self.draws.sort(0).values[[DRAWS // 4, DRAWS // 2, 3 * DRAWS // 4]]

    @cached_property
    def point(self) -> Tensor:
        """The mean, or the median where there is no mean: (n, d)."""
        if self.drawn_only:
            return self.draws.mean(0)
        point = as_point(self.prediction).double()
        return point if self.law is None else point.where(point.isfinite(), self.quartiles[1])

    @cached_property
    def spread(self) -> Tensor:
        """The model's own idea of each row's noise, up to a factor: (n, d)."""
        if isinstance(self.prediction, Point):
            return torch.ones_like(self.y)
        values = (
            self.prediction.values.transpose(0, 1)
            if isinstance(self.prediction, Quantiles)
            else self.quartiles
        )
        spread = (values[-1] - values[0]).double()
        return spread.where(spread > 0, spread.mean(0)).where(spread.mean(0) > 0, 1)

    @cached_property
    def residuals(self) -> Tensor:
        """(y - point) / spread."""
        return (self.y - self.point) / self.spread

    @cached_property
    def pit(self) -> Tensor:
        assert self.law is not None
        law = self.draws if self.drawn_only else self.law
        return metrics.pit(law, self.y, self.upper, generator=torch.Generator().manual_seed(0))

    @cached_property
    def normal_scores(self) -> Tensor:
        """Φ⁻¹ of the PIT values, which is standard normal under any distribution that is right."""
        return torch.special.ndtri(self.pit.clamp(1e-5, 1 - 1e-5))

    @cached_property
    def whole(self) -> bool:
        """Whether the targets look like counts."""
        return bool(((self.y >= 0) & (self.y == self.y.round())).all())

    @cached_property
    def has_atoms(self) -> bool:
        """Whether the distribution gives weight to single values, so that it has no plain density."""
        if self.law is None:
            return False
        at_the_end = self.draws == self.law.ends(self.draws)[0]
        return self.law.discrete or self.has_point_masses or bool(at_the_end.double().mean() > 1e-3)


def coverage_bounds(region: Region, lower: Tensor, upper: Tensor) -> Tensor:
    """Whether each row is surely covered, and whether it may be: (n, 2). They differ only under censoring."""
    if lower.equal(upper):
        return metrics.joint_coverage(region, lower, reduction="none")[:, None].expand(-1, 2)
    return metrics.censored_coverage(region, lower, upper, reduction="none")
