"""A linear model's coefficients in the user's units, and how precisely the data determine them."""

import copy
import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchregress._utils.batches import Batch
from torchregress._utils.errors import InputError, check_coverage
from torchregress.backbones import linear_outputs
from torchregress.distributions import Law
from torchregress.losses import Likelihood, Objective
from torchregress.losses.objective import masked
from torchregress.losses.point import robust_scale
from torchregress.model.model import Model
from torchregress.tables import Encoder

MOST_PARAMETERS = 2000
"""Beyond this many, standard errors would take longer than the fit."""

_STEP = 1e-4
"""Of a difference of gradients, relative to an output's scale."""

_BANDWIDTH = 2.0
_SINGULAR, _COLLINEAR = 1e-10, 1e-4
"""Below the first, an eigenvalue of a correlation matrix is zero, and below the second so is a cosine."""

Derivatives = tuple[Tensor, Iterable[Tensor], Tensor]
"""The rows' gradients, (n, outputs); their derivatives along each output; and each output's dispersion."""


def coefficients(model: Model, encoder: Encoder) -> pd.DataFrame:
    """The intercept and the slopes, with a row for each term and a column for each target or level."""
    with torch.no_grad():
        slopes, intercepts = _effects(model, *_parameters(model))
    terms = encoder.coefficients(slopes.numpy(force=True), intercepts.numpy(force=True))
    return pd.DataFrame.from_dict(terms, orient="index", columns=_names(model))


def coefficient_table(model: Model, encoder: Encoder, level: float = 0.95) -> pd.DataFrame:
    """Each coefficient with its `std_error`, Wald interval (`lower`, `upper`) and two-sided `p_value`.

    The index is (target, term). Under a log link there are also `relativity`, which is exp(coefficient), and
    its `relativity_lower` and `relativity_upper`.
    """
    from scipy.special import stdtr, stdtrit

    check_coverage(level)
    estimates = coefficients(model, encoder)
    recorded = model.metadata.get("standard_errors", {"refusal": "It was not recorded. Train it again."})
    if "refusal" in recorded:
        raise InputError(f"This model has no standard errors. {recorded['refusal']}")
    values, errors = estimates.to_numpy().T.ravel(), np.ravel(recorded["values"])
    margin = stdtrit(recorded["freedom"], (1 + level) / 2) * errors
    table = {"coefficient": values, "std_error": errors, "lower": values - margin, "upper": values + margin}
    with np.errstate(all="ignore"):
        table["p_value"] = 2 * stdtr(recorded["freedom"], -np.abs(values / errors))
        if model.loss.log_link:
            table["relativity"] = np.exp(values)
            table |= {f"relativity_{end}": np.exp(table[end]) for end in ("lower", "upper")}
    index = pd.MultiIndex.from_product([estimates.columns, estimates.index], names=["target", "term"])
    return pd.DataFrame(table, index)


@torch.inference_mode(False)
@torch.enable_grad()
def standard_errors(model: Model, encoder: Encoder, rows: Batch) -> dict[str, Any]:
    """What `coefficient_table` needs of the training rows, which are in the user's units, as built-in values.

    With H the Hessian of the summed loss, the parameters' covariance is φ H⁻¹ for a generalised linear model,
    with the expected H and Pearson's φ; H⁻¹ for another likelihood; and H⁻¹ (Σ s sᵀ) H⁻¹ for any other loss.
    Each s is one row's gradient. If rows come in groups it is a group's, whatever the loss.
    """
    slopes, intercepts = _parameters(model)
    if refusal := _refusal(model, slopes.numel() + len(intercepts)):
        return {"refusal": refusal}
    batch = {name: value.double() for name, value in model.scale(rows).items()}
    if "group" in rows and not model.method.by_group:
        batch["group"] = torch.from_numpy(pd.factorize(rows["group"])[0])
    fit = _Fit(model, model.objective.screen(batch), slopes, intercepts)
    covariance, freedom = fit.covariance()

    # The rows are the terms, and the columns the intercept and slopes of the encoded features.
    identity = np.eye(len(slopes) + 1)
    to_terms = torch.tensor(np.stack(list(encoder.coefficients(identity[1:], identity[0]).values())))
    by_intercept = torch.autograd.functional.jacobian(lambda b: _effects(model, slopes, b)[1], intercepts)
    by_slope = _effects(model, torch.eye(slopes.shape[1]).to(slopes), intercepts)[0].T
    variances = []
    for first, others in zip(by_intercept, by_slope, strict=True):
        jacobian = to_terms @ torch.block_diag(first, torch.kron(others[None], torch.eye(len(slopes))))
        variances.append((jacobian @ covariance * jacobian).sum(1))
    errors = torch.stack(variances).sqrt()
    errors = errors.masked_fill(fit.undetermined(to_terms) | (errors == 0), math.nan)
    return {"values": errors.tolist(), "freedom": freedom}


class _Fit:
    """A loss's derivatives at a linear model. The parameters are the intercepts, then the slopes."""

    def __init__(self, model: Model, batch: Batch, slopes: Tensor, intercepts: Tensor) -> None:
        self.loss, self.head = copy.deepcopy(model.loss).double(), model.head
        self.batch, self.slopes, self.intercepts = batch, slopes, intercepts
        self.x, self.y, self.locations = batch["x"], batch["y"], slopes.shape[1]
        self.weights = batch.get("weight", torch.ones_like(self.x[:, 0]))[:, None]
        self.design = pad(self.x, (1, 0), value=1.0)
        self.null = _pseudo_inverse(self.design.T @ self.design)[1]
        self.residual_freedom = len(self.x) - self.design.shape[1] + self.null.shape[1]
        self.missing = (1 - batch.get("observed", torch.ones_like(self.y))).sum(0)
        self.fitted = self.outputs(torch.zeros_like(intercepts))[0, :, : self.locations].detach()

    def covariance(self) -> tuple[Tensor, float]:
        """The parameters' covariance, and the degrees of freedom of their t statistics."""
        loss, n, grouped = self.loss, len(self.x), "group" in self.batch
        # A constraint, censoring or a point mass makes it another model than the plain one.
        is_glm = loss.variance_power is not None and self.head is None and "lower" not in self.batch
        if "observed" in self.batch and loss.predicts == "distribution" and not loss.log_link:
            # Correlated targets inform each other's coefficients where one of them is missing.
            is_glm = False
        gradients, curvatures, dispersion = self.expected() if is_glm else self.observed()
        inverse = _pseudo_inverse(self.information(curvatures))[0]
        freedom = (
            float(self.residual_freedom - self.missing.max()) if is_glm and not loss.log_link else math.inf
        )
        if self.residual_freedom < 1:
            return inverse * math.nan, math.inf
        if not grouped and (is_glm or loss.predicts == "distribution"):
            scales = self.by_parameter(dispersion.sqrt()[None], torch.ones_like(self.x[:1]))
            return scales.T * inverse * scales, freedom
        scores, correction = self.by_parameter(self.weights * gradients, self.x), n / self.residual_freedom
        if grouped:
            groups, index = self.batch["group"].unique(return_inverse=True)
            scores = scores.new_zeros(len(groups), scores.shape[1]).index_add(0, index, scores)
            freedom = len(groups) - 1.0
            correction *= (n - 1) / n * len(groups) / freedom if freedom else math.nan
        return correction * inverse @ (scores.T @ scores) @ inverse, freedom

    def by_parameter(self, by_output: Tensor, x: Tensor) -> Tensor:
        """Derivatives with respect to the parameters, from those with respect to each row's outputs."""
        return torch.cat([by_output, (by_output[:, : self.locations, None] * x[:, None]).flatten(1)], 1)

    def information(self, curvatures: Iterable[Tensor]) -> Tensor:
        """The Hessian of the summed loss, from the derivatives of the rows' gradients along each output."""
        first, others = [], []
        for j, curvature in enumerate(curvatures):
            inputs = self.design if j < self.locations else self.design[:, :1]
            weighted = self.weights * curvature
            blocks = [(inputs * each[:, None]).T @ self.x for each in weighted.T[: self.locations]]
            rows = torch.cat([inputs.T @ weighted, *blocks], 1)
            first.append(rows[:1])
            others.append(rows[1:])
        matrix = torch.cat([*first, *others])
        return (matrix + matrix.T) / 2

    def expected(self) -> Derivatives:
        """Those of a generalised linear model's deviance, with the curvatures that it expects."""
        assert self.loss.variance_power is not None
        if self.loss.log_link:
            curvature = (self.fitted * (2 - self.loss.variance_power)).exp()
            gradients = (1 - self.y / self.fitted.exp()) * curvature
        else:
            # Centred, since the one component of a mixture adds a constant to its location.
            residuals, curvature = self.fitted - self.y, torch.ones_like(self.y)
            weights = masked(self.weights, self.batch)
            gradients = residuals - (weights * residuals).sum(0) / weights.sum(0)
        gradients = masked(gradients, self.batch)
        pearson = (self.weights * gradients.square() / curvature).sum(0) / (
            self.residual_freedom - self.missing
        )
        curvature = masked(curvature, self.batch)
        others = 0, len(self.intercepts) - self.locations
        curvatures = (pad(curvature, others) * unit for unit in torch.eye(len(self.intercepts)))
        return pad(gradients, others), curvatures, pad(pearson, others)

    def observed(self) -> Derivatives:
        """Those of any loss, with differences of its gradients as the curvatures."""
        steps = torch.full_like(self.intercepts, _STEP)
        if not self.loss.log_link:
            residuals = self.y.repeat(1, self.locations // self.y.shape[1]) - self.fitted
            # Where a loss may have a kink, the difference must span many rows, as in Powell's estimator.
            smooth = self.loss.predicts == "distribution" and not self.loss.robust
            width = _STEP if smooth else _BANDWIDTH * len(self.y) ** (-1 / 3)
            steps[: self.locations] = width * robust_scale(residuals - residuals.median(0).values)
        curvatures = (
            (self.gradients(each) - self.gradients(-each)) / (2 * each.sum()) for each in steps.diag()
        )
        return self.gradients(torch.zeros_like(steps)), curvatures, torch.ones_like(steps)

    def outputs(self, shift: Tensor) -> Tensor:
        network = partial(linear_outputs, slopes=self.slopes[None], intercepts=self.intercepts + shift)
        return Objective.of(self.loss).outputs(network, self.batch, self.head)

    def gradients(self, shift: Tensor) -> Tensor:
        """Those of each row's loss with respect to its outputs, (n, outputs), once they are shifted."""
        shift = shift.expand(len(self.x), -1).clone().requires_grad_()
        losses = Objective.of(self.loss).validation_loss(self.outputs(shift), self.batch)
        return torch.autograd.grad(losses.sum(), shift)[0]

    def undetermined(self, to_terms: Tensor) -> Tensor:
        """Whether each term changes along a direction in which the features are collinear."""
        return (to_terms @ self.null).norm(dim=1) > _COLLINEAR * to_terms.norm(dim=1)


def _pseudo_inverse(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """A generalised inverse, and a basis of the directions that it leaves out, whatever the rows' units."""
    diagonal = matrix.diagonal()
    scale = diagonal.where(diagonal > 0, 1).rsqrt()[:, None]
    spectrum, basis = torch.linalg.eigh((scale * matrix * scale.T).nan_to_num(0, 0, 0))
    basis, kept = scale * basis, spectrum > _SINGULAR
    return (basis[:, kept] / spectrum[kept]) @ basis[:, kept].T, torch.nn.functional.normalize(
        basis[:, ~kept], dim=0
    )


def _refusal(model: Model, n_parameters: int) -> str | None:
    loss = model.loss
    if model.method.backbone.arguments.get("penalty"):
        return "A penalty biases the coefficients, so intervals around them would not cover. Leave it out."
    if loss.members or "x_error" in loss.roles or model.backbone.slopes.shape[-1] != len(_names(model)):
        return f"{model.method} is not a plain fit of a line. Use method=gaussian, or bootstrap the rows."
    if n_parameters > MOST_PARAMETERS:
        return (
            f"It has {n_parameters:,} parameters, and the limit is {MOST_PARAMETERS:,}. Drop some features."
        )
    return None


def _names(model: Model) -> list[str]:
    levels = getattr(model.loss, "levels", ())
    return [f"{name} at {level:g}" for level in levels for name in model.targets] or model.targets


def _parameters(model: Model) -> tuple[Tensor, Tensor]:
    """The members' mean slopes, (p, locations), and intercepts, (outputs,)."""
    return model.backbone.slopes.double().mean(0), model.backbone.intercepts.double().mean((0, 1))


def _effects(model: Model, slopes: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """The slopes and intercepts of the prediction, in the targets' units."""
    loss, names = model.loss, _names(model)
    slopes, intercepts = model.objective.effects(slopes, outputs[: slopes.shape[1]])
    if not isinstance(loss, Likelihood):
        at_zero = loss.predict(outputs.float().expand_as(model.backbone.intercepts))
        # A mixture or a flow is not centred on its location.
        intercepts = at_zero.mean[0].double() if isinstance(at_zero, Law) else intercepts
    if slopes.shape[1] != len(names):
        raise InputError("This method's prediction is not linear in the features. Use method=gaussian.")
    line = (model.scaler.centre, model.scaler.spread) if model.masses is None else model.masses.line
    centre, spread = (part.repeat(len(names) // len(model.targets)) for part in line)
    if loss.log_link:
        return slopes, intercepts + spread.log()
    return spread * slopes, centre + spread * intercepts
