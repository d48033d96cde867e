"""Quantiles of a distribution that has only a CDF."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torchregress.distributions.law import Law

State = dict[str, Tensor]
"""A search for each entry, (..., n, d). `y` is the present answer, which stops changing once `done`."""


def invert_cdf(law: "Law", level: Tensor) -> Tensor:
    """The least y whose marginal CDF reaches each level, (..., n, d)."""
    start, scale = law.guess(level)
    dtype, like = start.dtype, level.to(start.device, torch.float64)
    low, high = (end.expand_as(like) for end in law.ends(like))
    start = start.double().nan_to_num(0, 0, 0).clamp(low, high)
    scale = scale.double().nan_to_num(1, 1).clamp(min=1e-30).expand_as(like)
    done = ~((like > 0) & (like < 1))
    if law.discrete:
        state = {"y": start.round(), "below": low - 1, "above": high, "step": (scale / 4).ceil()}
    else:
        state = _start_secant(start, scale, low, high) | {"target": torch.special.ndtri(like)}
        if low.isfinite().any():
            done |= low.isfinite() & (law.cdf(law.ends(like)[0].nan_to_num(neginf=0)) >= like)
    state |= {"level": like, "done": done}
    y = _search(law, state, _gallop if law.discrete else _secant, 200)
    return y.where(~done, high.where(like >= 1, low)).masked_fill(like.isnan(), math.nan).to(dtype)


def _search(law: "Law", state: State, advance: Callable[["Law", State], State], budget: int) -> Tensor:
    """Advance until done, dropping the finished rows so that a few hard ones do not hold up the rest."""
    for left in reversed(range(budget)):
        state |= advance(law, state)
        busy = ~state["done"][None].flatten(0, -3).all((0, 2))
        rows = busy.nonzero()[:, 0]
        if not len(rows):
            break
        if law.sliceable and len(busy) > 64 and len(rows) < len(busy) / 2:
            rest = {name: value[..., rows, :] for name, value in state.items()}
            return state["y"].index_copy(-2, rows, _search(law[rows], rest, advance, left))
    return state["y"]


def _gallop(law: "Law", s: State) -> State:
    """Whole numbers: double the step until the answer is bracketed, then halve the bracket."""
    share = law.cdf(s["y"])
    short = share < s["level"].to(share)
    below, above = s["y"].where(short, s["below"]), s["above"].where(short, s["y"])
    middle = ((below + above) / 2).floor()
    y = torch.where(short, middle.minimum(below + s["step"]), middle.maximum(above - s["step"]))
    done = (middle <= below) & below.isfinite() | (middle >= above) & above.isfinite() | share.isnan()
    y = s["y"].where(s["done"], above.where(done, y).masked_fill(share.isnan(), math.nan))
    return {"y": y, "below": below, "above": above, "step": 2 * s["step"], "done": s["done"] | done}


def _start_secant(start: Tensor, scale: Tensor, low: Tensor, high: Tensor) -> State:
    """The search moves v, with y = low + exp(v) above a finite end and y = start + scale sinh(v) otherwise.

    Either way, a few steps cross many orders of magnitude.
    """
    bounded, infinity = low.isfinite(), torch.full_like(start, math.inf)
    gap = (start - low).maximum(scale / 100)
    return {
        "y": (low + gap).where(bounded, start).minimum(high),
        "v": gap.log().where(bounded, 0),
        "origin": low.where(bounded, start),
        "scale": scale.masked_fill(bounded, 0),
        "high": high,
        "below": -infinity,
        "above": infinity,
        "error": infinity,
        "move": infinity,
        "slope": (gap / scale).where(bounded, 1),
        "reach": torch.ones_like(start),
    }


def _secant(law: "Law", s: State) -> State:
    """A secant step on Φ⁻¹(CDF), which is nearly straight, or a bisection where that stalls."""
    share, v, level = law.cdf(s["y"]), s["v"], s["level"]
    eps, share = torch.finfo(share.dtype).eps, share.double()
    error = torch.special.ndtri(share.clamp(1e-300, 1 - 1e-16)) - s["target"]
    short = share < level
    below, above = v.where(short, s["below"]), s["above"].where(short, v)
    slope = s["slope"].where(s["move"].isinf(), (error - s["error"]) / s["move"])
    move = (-error / slope.clamp(min=1e-300)).clamp(-s["reach"], s["reach"])
    stalled = error.abs() > 0.7 * s["error"].abs()
    trusted = (v + move > below) & (v + move < above) & ~stalled
    move = move.where(trusted, ((below + above) / 2 - v).clamp(-s["reach"], s["reach"]))
    v = (v + move).clamp(-700, 700)
    y = (s["origin"] + torch.where(s["scale"] > 0, s["scale"] * v.sinh(), v.exp())).minimum(s["high"])
    close = (share - level).abs() <= 0.1 * math.sqrt(eps) * level.minimum(1 - level) + eps * level
    stuck = ~trusted & (above - below).isfinite() & ((y - s["y"]).abs() <= eps * y.abs())
    done = s["done"] | close | stuck | share.isnan() | (v == s["v"])
    y = s["y"].where(done, y).masked_fill(share.isnan(), math.nan)
    reach = s["reach"].maximum(2 * move.abs())
    return dict(y=y, v=v, below=below, above=above, error=error, move=move, reach=reach, done=done)  # noqa: C408
