"""How well predicted lifetimes rank and fit times that may be right-censored.

`time` is when each row died or was last seen, and `event` is 1 where it died. `entry` is the time from which
a row was watched, if it could only join by living until then. Each has shape (n,).
"""

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchregress._utils.errors import InputError
from torchregress._utils.precision import on_any_device
from torchregress.distributions.truncated import Truncated
from torchregress.metrics.inputs import Forecast, as_distribution, as_point, columns, matched, shaped_for

BRIER_TIMES, BRIER_QUANTILE = 100, 0.9
"""By default the score is integrated at so many times, up to that quantile of the follow-up."""


@on_any_device
def concordance(prediction: Forecast, time: Tensor, event: Tensor, entry: Tensor | None = None) -> Tensor:
    """Harrell's index: how often a row that died was predicted to live less long than one that outlived it.

    A death is compared with each row that was being watched then, and died later or was censored no earlier.
    Tied predictions count a half. Chance gives 0.5, and with no pair to compare it is NaN.

    Args:
        prediction: Predicted lifetimes, (n,), or a distribution, whose medians are taken. Negate a risk. It
            should not be conditional on `entry`.

    Examples:
        >>> round(concordance([1.0, 3.0, 2.0], time=[1.0, 2.0, 3.0], event=[1, 1, 0]).item(), 3)
        0.667
    """
    point = (
        as_distribution(prediction).point("median")
        if isinstance(prediction, Distribution)
        else as_point(prediction)
    )
    time, died, entry = _lifetimes(time, event, entry)
    point = matched(time, point)[1][:, 0]
    if point.isnan().any():
        raise InputError("Some predictions are NaN. Leave those rows out.")
    if entry is not None:
        watched = entry < time
        point, time, died, entry = (each[watched] for each in (point, time, died, entry))
    ranks = point.unique(return_inverse=True)[1]
    # Of rows with one time, the censored come last, since they outlived those that died.
    order = 2 * time.unique(return_inverse=True)[1] + ~died
    counts = _outranking(order, ranks, order[died] + 1, ranks[died])
    if entry is not None:
        counts = counts - _outranking(entry, ranks, time[died], ranks[died])
    pairs, at_least, above = counts.double()
    return (at_least + above) / (2 * pairs)


@on_any_device
def kaplan_meier(time: Tensor, event: Tensor, times: Tensor, entry: Tensor | None = None) -> Tensor:
    """The product-limit estimate of P(Y > t) at some `times`, shaped like them.

    Examples:
        >>> kaplan_meier(torch.tensor([1.0, 2.0, 3.0, 4.0]), torch.tensor([0, 1, 1, 0]), torch.tensor([3.0]))
        tensor([0.3333], dtype=torch.float64)
    """
    time, died, entry = _lifetimes(time, event, entry)
    deaths, counts = time[died if entry is None else died & (entry < time)].unique(return_counts=True)
    at_risk = _at_least(time, deaths) - (0 if entry is None else _at_least(entry, deaths))
    return _step(deaths, 1 - counts.double() / at_risk, torch.as_tensor(times).to(time), inclusive=True)


@on_any_device
def brier_score(
    prediction: Distribution | Tensor, time: Tensor, event: Tensor, times: Tensor, entry: Tensor | None = None
) -> Tensor:
    """The mean of (1{Y > t} - S(t))² at each of the `times` (Graf et al., 1999): shape (times,).

    A row whose state at t is known is weighted by one over its chance of not having been censored. That comes
    from these rows' Kaplan-Meier estimate, so censoring must not depend on the features.

    Args:
        prediction: A distribution, or its survival probabilities, (n, times).
        entry: With it, `times` count from each row's entry, and a distribution is conditioned on that.

    Examples:
        >>> brier_score([[0.5], [1.0]], time=[1.0, 3.0], event=[1, 1], times=[2.0])
        tensor([0.1250], dtype=torch.float64)
    """
    time, died, entry = _lifetimes(time, event, entry)
    times = columns(times).to(time).flatten()
    survival = survival_curves(prediction, time, times, entry)
    time = time if entry is None else time - entry
    if not (times < time.max()).all():
        raise InputError(f"The times must lie before the longest follow-up, which is {time.max():g}.")
    # A death on the day of a censoring came first, so it was no longer at risk of that.
    ends, counts = time[~died].unique(return_counts=True)
    factors = 1 - counts.double() / (
        len(time) - torch.searchsorted(time.sort().values, ends, right=True) + counts
    )
    dead = (died / _step(ends, factors, time, inclusive=False))[:, None] * (time[:, None] <= times)
    alive = (time[:, None] > times) / _step(ends, factors, times, inclusive=True)
    return (dead * survival.square() + alive * (1 - survival).square()).mean(0)


@on_any_device
def integrated_brier_score(
    prediction: Distribution | Tensor,
    time: Tensor,
    event: Tensor,
    times: Tensor | None = None,
    entry: Tensor | None = None,
) -> Tensor:
    """The mean of `brier_score` over ascending `times`, by the trapezoidal rule. Lower is better.

    Args:
        times: By default 100, from the shortest follow-up to the one that 90% of the rows do not exceed.

    Examples:
        >>> lifetime = torch.distributions.Uniform(torch.zeros(4000), 1.0)
        >>> round(integrated_brier_score(lifetime, lifetime.sample(), torch.ones(4000)).item(), 2)
        0.18
    """
    time, _, entry = _lifetimes(time, event, entry)
    if times is None and not isinstance(prediction, Distribution):
        raise InputError("Survival probabilities need the `times` at which they were predicted.")
    times = follow_up_times(time, entry) if times is None else columns(times).to(time).flatten()
    if len(times) < 2 or not (times.diff() > 0).all():
        raise InputError(
            "The integral needs two or more times in ascending order, and rows whose times differ."
        )
    return torch.trapezoid(brier_score(prediction, time, event, times, entry), times) / (times[-1] - times[0])


def follow_up_times(time: Tensor, entry: Tensor | None) -> Tensor:
    """The default times of `integrated_brier_score`, which stop short of the longest follow-up."""
    follow_up = (time if entry is None else time - entry).sort().values
    last = follow_up[int(BRIER_QUANTILE * (len(time) - 1))]
    last = last.minimum(follow_up[-1].nextafter(follow_up[0]))
    return torch.linspace(follow_up[0], last, BRIER_TIMES, dtype=time.dtype, device=time.device)


def survival_curves(
    prediction: Distribution | Tensor, time: Tensor, times: Tensor, entry: Tensor | None
) -> Tensor:
    """Each row's chance of living `times` beyond its entry, or beyond 0: (n, times)."""
    if not isinstance(prediction, Distribution):
        survival = matched(time[:, None].expand(-1, len(times)), prediction)[1]
        if not ((survival >= 0) & (survival <= 1)).all():
            raise InputError("Survival probabilities must lie between 0 and 1.")
        return survival
    law = as_distribution(prediction)
    shaped_for(law, time)
    if entry is None:
        return law.log_survival(times[:, None, None])[..., 0].exp().T
    return Truncated(law, entry).log_survival((times[:, None] + entry)[..., None])[..., 0].exp().T


def _lifetimes(time: Tensor, event: Tensor, entry: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    given = matched(time, event, *([] if entry is None else [entry]))
    if given[0].shape[1] != 1 or not len(given[0]):
        raise InputError(
            f"These metrics take some rows of one target, not the shape {tuple(given[0].shape)}."
        )
    time, event, *others = (each[:, 0].contiguous() for each in given)
    if not (time.isfinite() & ((event == 0) | (event == 1))).all():
        raise InputError("Each time must be finite, and each event 1 (seen) or 0 (censored).")
    if others and not (others[0].isfinite() & (others[0] <= time)).all():
        raise InputError("Each entry must be finite, and at most its row's time.")
    return time, event == 1, others[0] if others else None


def _at_least(values: Tensor, limits: Tensor) -> Tensor:
    """How many values reach each limit."""
    return len(values) - torch.searchsorted(values.sort().values, limits)


def _step(knots: Tensor, factors: Tensor, at: Tensor, inclusive: bool) -> Tensor:
    """The product of the factors whose knots lie before each point."""
    products = torch.nn.functional.pad(factors.cumprod(0), (1, 0), value=1.0)
    return products[torch.searchsorted(knots, at.contiguous(), right=inclusive)]


def _outranking(keys: Tensor, ranks: Tensor, limits: Tensor, own: Tensor) -> Tensor:
    """Over all queries, how many rows have a key of at least the query's limit: (3,).

    The second count is of those whose rank is at least the query's `own`, and the third of those above it.
    Such rows come first once sorted. That run splits into blocks of 2ᵏ rows, each of which is searched.
    """
    n, lengths = len(keys), _at_least(keys, limits)
    ranks, positions = ranks[keys.argsort(descending=True)], torch.arange(n, device=keys.device)
    counts = torch.zeros(2, dtype=torch.long, device=keys.device)
    for level in range(n.bit_length()):
        has_block = (lengths >> level) % 2 == 1
        blocks = (lengths[has_block] >> level) - 1
        ordered = ((positions >> level) * n + ranks).sort().values
        wanted = blocks * n + own[has_block]
        counts += (
            ((blocks + 1) << level) - torch.searchsorted(ordered, torch.stack([wanted, wanted + 1]))
        ).sum(1)
    return torch.cat([lengths.sum()[None], counts])
