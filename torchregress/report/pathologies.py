"""Signs that the data need another kind of method. Each check maps `Evidence` to a `Finding`."""

import math

import torch
from scipy import special
from torch import Tensor

from torchregress.metrics.calibration import cdf_up_to
from torchregress.report.evidence import Evidence
from torchregress.report.findings import (
    LEVEL,
    Finding,
    Verdict,
    above_zero,
    failed,
    largest,
    passed,
    skipped,
    too_few,
    too_many,
)

FOR_COUNTS = ("negative_binomial", "zero_inflated_poisson")
MOST_TARGETS = 10
FOR_POINT_MASSES = ("mdn", "flow")


def modes(evidence: Evidence) -> Finding:
    """Whether the residuals have, in some direction, a valley that the model's own draws lack."""
    if evidence.censored or evidence.has_atoms or min(len(column.unique()) for column in evidence.y.T) < 20:
        return skipped("It needs targets that are continuous and fully seen.")
    seen, drawn = _projections(evidence)
    heaps, valleys = _windows(seen)
    chance = too_few(valleys, valleys + heaps, 0.5)
    # Neighbouring windows overlap so much that only every fourth counts as a test of its own.
    tests = chance.numel() / 4
    found = (chance * tests < LEVEL) & (valleys < 0.6 * heaps) & (heaps > 0.04 * len(seen))
    if drawn is not None:
        drawn_heaps, drawn_valleys = _windows(drawn)
        expected = (drawn_valleys + 1) / (drawn_valleys + drawn_heaps + 2)
        found &= (expected > 0.4) & (too_few(valleys, valleys + heaps, expected) * tests < LEVEL)
    if not found.any():
        return passed("The residuals show no second mode that the model misses.")
    text = "The residuals fall in two heaps, and the model puts its weight in the gap between them."
    return failed(f"{text} Regions in several pieces would be smaller.", "mdn", "sls", "flow")


def tails(evidence: Evidence) -> Finding:
    """Whether residuals are heavier-tailed or more skewed than the model expects, whatever their scale."""
    if evidence.law is None and (evidence.censored or evidence.robust):
        return skipped("This method assumes nothing of the tails.")
    if evidence.law is not None and evidence.law.discrete:
        return skipped("For counts, see the dispersion.")
    values = evidence.residuals if evidence.law is None else evidence.normal_scores
    n, d = values.shape
    low, first, middle, third, high = values.quantile(values.new_tensor([0.05, 0.25, 0.5, 0.75, 0.95]), 0)
    # In a Gaussian sample this skewness has a standard error near 1.1 / √n.
    skew = ((high + low - 2 * middle) / (high - low)).nan_to_num()
    target = int(skew.abs().argmax())
    if skew[target].abs() > max(0.2, 1.15 * special.ndtri(1 - LEVEL / (4 * d)) / math.sqrt(n)):
        amounts = skew[target] > 0 and (evidence.y > 0).all()
        remedies = ("gamma", "mdn", "quantile") if amounts else ("mdn", "quantile")
        side = "right" if skew[target] > 0 else "left"
        return failed(
            f"The residuals of {evidence.targets[target]} lean to the {side} more than predicted.", *remedies
        )
    # A Gaussian puts 0.05% this far out. The rate tested is higher, since the quartiles are estimates.
    far, column = ((values - middle).abs() > 3.5 / 1.349 * (third - first)).sum(0).max(0)
    if far > 0.01 * n and too_many(far, n, 0.002 + 0.6 / n) * 2 * d < LEVEL:
        text = f"{far / n:.1%} of the residuals of {evidence.targets[column]} lie over 3.5 typical errors out"
        return failed(
            f"{text}, where the model expects 0.05%: heavy tails or outliers.", "student_t", "huber", "tukey"
        )
    return passed("The residuals are no more skewed or heavy-tailed than the model expects.")


def counts(evidence: Evidence) -> Finding:
    """Overdispersion and excess zeros under a distribution for counts, or such targets under another."""
    y, law = evidence.y, evidence.law
    if law is not None and law.discrete and not evidence.censored:
        return _dispersion(evidence)
    zeros = (y == 0).double().mean(0).min()
    if evidence.has_point_masses:
        return skipped("The model gives each common value a probability of its own, which the PIT checks.")
    if evidence.censored or evidence.has_atoms or evidence.mass_at_zero:
        return skipped("It needs a distribution for counts.")
    if evidence.whole and y.median() <= 10:
        text = "The targets look like small counts, yet this method treats them as continuous."
        return Finding(Verdict.NOTE, text, ("poisson", "negative_binomial"))
    if y.min() == 0 and zeros > 0.05:
        text = f"{zeros:.0%} of the targets are zero and the rest positive, which this method ignores."
        return Finding(Verdict.NOTE, text, ("tweedie",))
    return skipped("The targets are not small counts.")


def dependence(evidence: Evidence) -> Finding:
    """Whether two targets' errors are correlated otherwise than in the model's own draws."""
    d = min(evidence.y.shape[1], MOST_TARGETS)
    # The families for counts and amounts take each target alone, and none could do otherwise.
    if d == 1 or evidence.law is None or (evidence.has_atoms and not evidence.has_point_masses):
        return skipped("It needs a density for several targets.")
    first, second = torch.triu_indices(d, d, 1)

    def products(values: Tensor) -> Tensor:
        # Squashed, so that no outlier decides the matter.
        errors = ((values - evidence.quartiles[1]) / evidence.spread)[..., :d].tanh()
        errors = errors / errors.square().mean((0, 1)).sqrt().clamp(min=1e-300)
        return (errors[..., first] * errors[..., second]).mean(0)

    seen, expected = products(evidence.y[None]), products(evidence.simulated)
    differences = (seen - expected) * (seen - expected).mean(0).sign()
    gap, pair = largest(differences.mean(0))
    if gap > 0.2 and above_zero(differences[:, pair]) * 2 * len(first) < LEVEL:
        names = f"{evidence.targets[int(first[pair])]} and {evidence.targets[int(second[pair])]}"
        text = f"The errors of {names} have a correlation of {seen[:, pair].mean():.2f}"
        return failed(f"{text}, where the model expects {expected[:, pair].mean():.2f}.", "mdn", "sls")
    return passed("The targets' errors are correlated as the model expects.")


def deepest_valley(evidence: Evidence) -> tuple[Tensor, Tensor | None]:
    """The standardised residuals, and the model's own, in the direction with the clearest valley."""
    seen, drawn = _projections(evidence)
    heaps, valleys = _windows(seen)
    direction = too_few(valleys, valleys + heaps, 0.5).amin(1).argmin()
    return seen[:, direction], None if drawn is None else drawn[:, direction]


def _projections(evidence: Evidence) -> tuple[Tensor, Tensor | None]:
    """Standardised residuals along each target and along directions of odd kurtosis, and the draws' likewise.

    The shapes are (n, directions) and (draws, directions). A mixture shows best where kurtosis is extreme.
    """
    errors = evidence.residuals[:, :MOST_TARGETS]
    d, low, high = errors.shape[1], *errors.quantile(errors.new_tensor([0.01, 0.99]), 0)
    directions, tame = torch.eye(d).double(), errors.clamp(low, high)
    if d > 1:
        spectrum, basis = torch.linalg.eigh(tame.T.cov())
        whitening = basis / spectrum.clamp(min=1e-9 * spectrum[-1] + 1e-300).sqrt()
        white = (tame - tame.mean(0)) @ whitening
        odd = torch.linalg.eigh((white * white.square().sum(1, keepdim=True)).T @ white).eigenvectors
        directions = torch.cat([directions, basis[:, -1:], whitening @ odd[:, [0, -1]]], 1)
    centre, scale = (tame @ directions).mean(0), (tame @ directions).std(0).clamp(min=1e-300)
    seen = (errors @ directions - centre) / scale
    if evidence.law is None:
        return seen, None
    drawn = ((evidence.simulated - evidence.point) / evidence.spread)[..., :MOST_TARGETS].flatten(0, 1)
    return seen, (drawn @ directions - centre) / scale


def _windows(values: Tensor) -> tuple[Tensor, Tensor]:
    """For sliding windows, the lesser of the highest counts on either side, and the window's own count."""
    cumulative = torch.stack([column.histc(64, -4, 4) for column in values.T]).cumsum(1)
    heaps, valleys = [], []
    for width in (3, 6):
        held = cumulative[:, width:] - cumulative[:, :-width]
        left, right = held.cummax(1).values, held.flip(1).cummax(1).values.flip(1)
        heaps.append(torch.minimum(left[:, : -2 * width], right[:, 2 * width :]))
        valleys.append(held[:, width:-width])
    return torch.cat(heaps, 1), torch.cat(valleys, 1)


def _dispersion(evidence: Evidence) -> Finding:
    y = evidence.y
    law = evidence.law
    n, d = evidence.y.shape
    assert law is not None
    squares, mean = (y - law.mean).square(), law.mean.double()
    chi2, target = largest(evidence.normal_scores.square().sum(0))
    ratio = (squares / law.variance.clamp(min=1e-12))[:, target].mean()
    spread = f"{evidence.targets[target]} vary {ratio:.2f} times as much as predicted"
    zeros = _excess_zeros(evidence, cdf_up_to(law, torch.zeros_like(y)))
    if chi2 > 1.15 * n and special.chdtrc(n, chi2) * 2 * d < LEVEL:
        # Overdispersion brings zeros of its own. Only those beyond a negative binomial's point to inflation.
        alpha = ((squares - mean).sum(0) / mean.square().sum(0)).clamp(min=1e-6)
        inflated = zeros and _excess_zeros(evidence, (1 + alpha * mean) ** (-1 / alpha))
        text = f"The counts are overdispersed: those of {spread}. {zeros}".strip()
        return failed(text, *(FOR_COUNTS[::-1] if inflated else FOR_COUNTS))
    if zeros:
        return failed(zeros, *FOR_COUNTS[::-1])
    return passed(f"The counts of {spread}, with no excess of zeros.")


def _excess_zeros(evidence: Evidence, chances: Tensor) -> str:
    """A sentence on the target with too many zeros for these chances of one, (n, d), if there is any."""
    n, d = chances.shape
    zeros = (evidence.y == 0).sum(0)
    expected = chances.mean(0)
    excess, target = largest(zeros / n - expected)
    # Rows' unequal chances only narrow the count of zeros, so the binomial tail is on the safe side.
    if excess < 0.03 or too_many(zeros, n, expected)[target] * 2 * d >= LEVEL:
        return ""
    name = evidence.targets[target]
    return f"{zeros[target] / n:.0%} of {name} is zero, where the model expects {expected[target]:.0%}."
