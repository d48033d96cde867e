"""What every loss shares: masks, weights, reductions, and the facts that it declares."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from torchregress._utils.errors import InputError, unknown
from torchregress._utils.layers import Resizable
from torchregress._utils.precision import Conversion, full_precision, promoted, unrounded
from torchregress.distributions.ensemble import Ensemble
from torchregress.losses.objective import Objective
from torchregress.predictions import Point, Prediction, as_columns


@dataclass
class Call:
    """The arguments of `loss(y_pred, target, **extras)`, each with the rows on its first axis."""

    y_pred: Tensor
    target: Tensor
    extras: dict[str, Tensor] = field(default_factory=dict)


class Loss(Resizable):
    """A loss for anyone's loop, called as `loss(y_pred, target, mask=None, weights=None)`.

    The mean is Σ w ℓ / Σ w over the entries whose mask is true. A subclass defines `pointwise`, and
    declares the attributes below where their defaults, which suit a point prediction, are not true of it.

    A call computes in at least float32: it promotes half-precision arguments and suspends autocast. Casting
    a module to half precision leaves its losses' parameters and buffers as they are.

    Args:
        reduction: "mean", "sum", or "none", which leaves 0 at masked entries.

    Attributes:
        predicts: What `predict` returns: a "point", "quantiles", "expectiles" or a "distribution". For
            "region" it is the context that the loss's `region` takes.
        support: The targets that it accepts. Real ones are centred and scaled before training, positive
            ones only scaled, and whole numbers left alone.
        roles: The optional entries of a `Batch` that it reads, besides `weight`.
        log_link: Whether its locations are logarithms.
        robust: Whether its fit resists outliers in the targets.
        monotone: Whether a monotone backbone makes its predictions monotone.
        mass_at_zero: Whether its distribution gives a target of exactly 0 a probability.
        exact_gradient: Whether its gradient is that of its value. It is not if a term is detached by design.
        variance_power: p, if its locations are fitted as by a generalised linear model whose variance is a
            free multiple of the mean to the power p. It decides a linear model's standard errors.
        contrastive: Whether it fits a distribution by comparing rows, and so is not that one's likelihood.
        members: The size of the ensemble, if the loss holds weights for each member.
        objective_type: The `Objective` that trains it as a method.

    Examples:
        >>> from torchregress.losses import MSELoss
        >>> loss, target = MSELoss(), torch.tensor([1.0, 3.0, torch.nan])
        >>> loss(torch.zeros(3), target, mask=target.isfinite(), weights=torch.tensor([3.0, 1.0, 1.0]))
        tensor(3.)
    """

    predicts: str = "point"
    support: constraints.Constraint = constraints.real
    roles: frozenset[str] = frozenset()
    log_link: bool = False
    robust: bool = False
    monotone: bool = True
    mass_at_zero: bool = False
    exact_gradient: bool = True
    variance_power: float | None = None
    contrastive: bool = False
    members: int | None = None
    objective_type: type[Objective] = Objective

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        if reduction not in (known := ("mean", "sum", "none")):
            raise unknown("reduction", reduction, known)
        self.reduction = reduction

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with full_precision():
            return super().__call__(*_promoted(args), **{name: _promoted(v) for name, v in kwargs.items()})

    def _apply(self, fn: Conversion, recurse: bool = True) -> Self:
        return super()._apply(unrounded(fn), recurse)

    def forward(
        self, y_pred: Any, target: Tensor, mask: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor:
        return self.reduce(self.pointwise(y_pred, self.admit(target, mask)), mask, weights)

    def prediction(self, y_pred: Any) -> Any:
        """What a network's output says of the targets, in the form that calibrators and metrics take.

        Args:
            y_pred: The first argument of a call, for n rows.

        Returns:
            A distribution for a likelihood, `Quantiles` for several levels, and otherwise a tensor: the
            predicted values, (n, d), or for `SLSLoss` the context that `SLSConformal` reads.

        Examples:
            >>> from torchregress.losses import GaussianNLLLoss
            >>> GaussianNLLLoss().prediction(torch.tensor([[3.0, 0.0]])).mean
            tensor([[3.]])
        """
        with full_precision():
            return self.interpret(_promoted(y_pred))

    def interpret(self, y_pred: Any) -> Any:
        """What `prediction` returns: the loss's `distribution` if it has one, or `predict` of one member."""
        if hasattr(self, "distribution"):
            return self.distribution(y_pred)  # type: ignore[operator]
        predicted = self.predict(y_pred[None])
        return predicted.value if isinstance(predicted, Point) else predicted

    def admit(self, target: Tensor, mask: Tensor | None = None) -> Tensor:
        """Refuse targets below the support, and fill the masked ones, where NaN would spoil gradients."""
        if mask is not None:
            if mask.dtype != torch.bool or mask.shape not in (target.shape, target.shape[:-1]):
                raise InputError(f"The mask must be boolean, with the target's shape {tuple(target.shape)}.")
            target = target.where(leading(mask, target), 1)
        if (low := getattr(self.support, "lower_bound", None)) is not None and target.numel():
            strict = isinstance(self.support, constraints.greater_than)
            if (least := target.min().item()) < low or (strict and least == low):
                raise InputError(
                    f"{type(self).__name__} needs targets {'above' if strict else 'of at least'} {low:g}, "
                    f"but one is {least:g}. Mask such entries or choose another loss."
                )
        return target

    def pointwise(self, y_pred: Any, target: Tensor) -> Tensor:
        """The loss of each entry, (..., n, d), or of each row, (..., n), for a joint density."""
        raise NotImplementedError

    def reduce(
        self, values: Tensor, mask: Tensor | None = None, weights: Tensor | None = None, how: str = ""
    ) -> Tensor:
        """Mask, weight and reduce the losses of entries or rows, by `how` or else by `reduction`."""
        if mask is not None:
            mask = mask if mask.shape == values.shape else whole_rows(mask, values)
            values = values.where(mask, 0)
        if weights is not None:
            weights = spread(weights, values, "Weights")
            weights = weights if mask is None else weights.where(mask, 0)
            if weights.numel() and not weights.min() >= 0:
                raise InputError("Weights must not be negative or NaN. Give 0 to rows that should not count.")
            values = values * weights
        if (how := how or self.reduction) != "mean":
            return values.sum() if how == "sum" else values
        if weights is None:
            return values.mean() if mask is None else values.sum() / mask.count_nonzero().clamp(min=1)
        total = weights.sum()
        return values.sum() / total.where(total > 0, 1)

    def n_outputs(self, d: int) -> int:
        """How many raw outputs a network must give for each row with `d` targets."""
        return d

    def n_locations(self, d: int) -> int:
        """How many leading outputs are locations or quantiles.

        Constraint heads act on these alone, and a linear model holds the others constant.
        """
        return d

    def predict(self, outputs: Tensor) -> Prediction:
        """Pool the members' outputs, (members, n, outputs), into one prediction in training units."""
        return Point(outputs.mean(0))

    def predict_members(self, outputs: Tensor) -> list[Prediction]:
        """Each member's own prediction. Override this if the loss holds weights for each member."""
        return [self.predict(member) for member in outputs.split(1)]

    def example_call(self, target: Tensor) -> Call | None:
        """Random arguments that suit targets (n, d), for `check_loss`. Override this if you change `forward`.

        It is None for an instance that serves only as a method, and cannot be called.
        """
        return Call(torch.randn(len(target), self.n_outputs(target.shape[1])), target)


class Likelihood(Loss):
    """The loss -log p(target), for a subclass that defines `distribution` and `n_outputs`."""

    predicts = "distribution"

    def distribution(self, outputs: Tensor) -> Distribution:
        """Each target's own distribution, with a `cdf`: batch shape (..., n, d) from (..., n, outputs)."""
        raise NotImplementedError

    def pointwise(self, y_pred: Any, target: Tensor) -> Tensor:
        distribution = self.distribution(y_pred)
        same_shape(distribution.batch_shape, target)
        return -distribution.log_prob(target)

    def predict(self, outputs: Tensor) -> Prediction:
        return Ensemble(self.distribution, outputs)

    def interpret(self, y_pred: Any) -> Any:
        if not isinstance(y_pred, Tensor):
            y_pred = torch.cat([as_columns(part) for part in torch.broadcast_tensors(*y_pred)], -1)
        return self.predict(as_columns(y_pred)[None])


def _promoted(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return promoted(argument)
    return type(argument)(map(_promoted, argument)) if type(argument) in (tuple, list) else argument


def common_dtype(y_pred: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Both in the wider of their types, so that neither is rounded."""
    dtype = torch.promote_types(y_pred.dtype, target.dtype)
    return y_pred.to(dtype), target.to(dtype)


def same_shape(predicted: torch.Size, target: Tensor) -> None:
    """Refuse shapes that would broadcast, since (n,) against (n, 1) silently compares all pairs of rows."""
    if predicted != target.shape:
        raise InputError(
            f"The prediction has shape {tuple(predicted)} but the target {tuple(target.shape)}. "
            "Reshape one of them so that they agree."
        )


def parts(y_pred: Tensor | Sequence[Tensor], count: int = 2) -> Sequence[Tensor]:
    """A distribution's parameters, each (..., d), from a tuple or from one tensor (..., count · d)."""
    if isinstance(y_pred, Tensor):
        if y_pred.ndim > 1 and y_pred.shape[-1] % count == 0:
            return y_pred.chunk(count, -1)
    elif len(y_pred) == count and all(part.shape in (y_pred[0].shape, ()) for part in y_pred):
        return y_pred
    raise InputError(f"The prediction must be {count} tensors of one shape, or one of shape (n, {count}·d).")


def leading(rows: Tensor, like: Tensor) -> Tensor:
    """Append axes to `rows`, so that it lines up with the leading axes of `like`."""
    return rows if rows.ndim == like.ndim else rows.reshape(rows.shape + (1,) * (like.ndim - rows.ndim))


def spread(given: Tensor, like: Tensor, name: str) -> Tensor:
    """Expand what is given for each row, (n,) or (n, 1), or for each entry, to the shape of `like`."""
    if given.shape not in (like.shape, like.shape[:1], like.shape[:1] + (1,) * (like.ndim - 1)):
        raise InputError(
            f"{name} of shape {tuple(given.shape)} do not fit {tuple(like.shape)}. Give one for each row."
        )
    return leading(given, like).expand_as(like)


def whole_rows(mask: Tensor, values: Tensor) -> Tensor:
    """The mask of a joint loss's rows, from a mask of their entries."""
    if mask.shape[:-1] != values.shape:
        raise InputError(f"The mask has shape {tuple(mask.shape)} but the losses {tuple(values.shape)}.")
    if not torch.equal(rows := mask.all(-1), mask.any(-1)):
        raise InputError("A joint loss cannot use part of a row. Mask all of a row's targets or none.")
    return rows


def positive(name: str, value: float) -> float:
    """A setting that must be above 0."""
    if not value > 0:
        raise InputError(f"{name} must be positive, not {value}.")
    return value
