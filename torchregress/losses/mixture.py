"""Mixture density networks."""

import math
import warnings

import torch
from torch import Tensor, nn

from torchregress._utils.batches import Batch, target_ends
from torchregress._utils.errors import InputError, unknown
from torchregress._utils.linalg import PrecisionFactor, invert, log_det, marginal_factors, transform
from torchregress._utils.registry import register
from torchregress.distributions.flow import covariance_root
from torchregress.distributions.mixture import GaussianMixture, mixture_log_prob
from torchregress.losses.base import Loss, same_shape
from torchregress.losses.objective import Objective, least_squares, masked

Parameters = tuple[Tensor, Tensor, Tensor]


class MixtureObjective(Objective):
    """Starts the components at the targets' quantiles, since ones that started alike would stay alike."""

    loss: "MixtureDensityLoss"

    def start(self, batch: Batch) -> tuple[Tensor, Tensor]:
        y, K = batch["y"], self.loss.K
        centres = y.quantile((torch.arange(K).to(y) + 0.5) / K, 0)
        return batch["x"][:0].T, nn.functional.pad(centres.flatten(), (K, self.loss.sizes[2]))


@register
class MixtureDensityLoss(Loss):
    """-log Σₖ softmax(logits)ₖ N(y; μₖ, Σₖ) (Bishop, 1994), one value for each row.

    `y_pred` holds K logits, K·D means, and then K·D raw scales, with σ = softplus(raw) + min_std. With a
    "full" covariance the scales give way to K row-major lower triangles T, whose diagonals are made
    positive in the same way, and TTᵀ is the precision.

    Examples:
        >>> loss = MixtureDensityLoss(n_components=2, n_features=1)
        >>> y_pred = torch.tensor([[0.0, 0.0, -2.0, 2.0, 0.54, 0.54]])
        >>> round(loss(y_pred, torch.tensor([[2.0]])).item(), 2)
        1.61
    """

    predicts = "distribution"
    monotone = False
    objective_type = MixtureObjective

    def __init__(
        self,
        n_components: int,
        n_features: int,
        covariance_type: str = "diagonal",
        min_std: float = 1e-3,
        reduction: str = "mean",
    ) -> None:
        super().__init__(reduction)
        sizes = {"diagonal": n_features, "full": n_features * (n_features + 1) // 2}
        if covariance_type not in sizes:
            raise unknown("covariance_type", covariance_type, sizes)
        self.K = n_components
        self.d = n_features
        self.full = covariance_type == "full"
        self.min_std = min_std
        self.sizes = [self.K, self.K * self.d, self.K * sizes[covariance_type]]

    def n_outputs(self, d: int) -> int:
        return sum(self.sizes)

    def n_locations(self, d: int) -> int:
        return 0

    def _split(self, y_pred: Tensor) -> Parameters:
        if y_pred.shape[-1] != sum(self.sizes):
            raise InputError(f"This mixture needs {sum(self.sizes)} outputs a row, not {y_pred.shape[-1]}.")
        logits, centres, raw = y_pred.split(self.sizes, -1)
        return logits.log_softmax(-1), centres.unflatten(-1, (self.K, -1)), raw.unflatten(-1, (self.K, -1))

    def components(self, y_pred: Tensor) -> Parameters:
        """Log weights (..., K), means (..., K, D), and lower triangles L (..., K, D, D) with LᵀL = Σ⁻¹."""
        log_weights, centres, factors = self._upper_components(y_pred)
        if self.full:
            # A QL decomposition gives the lower triangle with the same LᵀL.
            factors = torch.linalg.qr(factors.flip(-1)).R.flip(-2, -1)
            factors = factors * factors.diagonal(dim1=-2, dim2=-1).sign().unsqueeze(-1)
        return log_weights, centres, factors

    def _upper_components(self, y_pred: Tensor) -> Parameters:
        """Like `components`, with the upper triangles Tᵀ that the outputs list."""
        log_weights, centres, raw = self._split(y_pred)
        positive = nn.functional.softplus(raw) + self.min_std
        if not self.full:
            return log_weights, centres, (1 / positive).diag_embed()
        rows, columns = torch.tril_indices(self.d, self.d, device=raw.device)
        factors = raw.new_zeros(*raw.shape[:-1], self.d, self.d)
        factors[..., columns, rows] = positive.where(rows == columns, raw)
        return log_weights, centres, factors

    def log_prob(self, y_pred: Tensor, target: Tensor) -> Tensor:
        """log p(target), (B,)."""
        same_shape(torch.Size([*y_pred.shape[:-1], self.d]), target)
        log_weights, centres, factors = self._upper_components(y_pred)
        # With the targets in reverse order the triangles are lower ones, at no cost in decompositions.
        return mixture_log_prob(target.flip(-1), log_weights, centres.flip(-1), factors.flip(-2, -1))

    def pointwise(self, y_pred: Tensor, target: Tensor) -> Tensor:
        return -self.log_prob(y_pred, target)

    def distribution(self, y_pred: Tensor) -> GaussianMixture:
        """The distribution of each row of `y_pred`, (B, outputs)."""
        return self.predict(y_pred[None])

    def predict(self, outputs: Tensor) -> GaussianMixture:
        return _pool(*self.components(outputs))

    def predict_mean_std(self, y_pred: Tensor) -> tuple[Tensor, Tensor]:
        """The mixture's mean and standard deviation, each (B, D)."""
        distribution = self.distribution(y_pred)
        return distribution.mean, distribution.stddev

    def predict_interval(self, y_pred: Tensor, confidence: float = 0.95) -> tuple[Tensor, Tensor]:
        """Each target's equal-tailed interval under the mixture, uncalibrated: two (B, D)."""
        distribution, tail = self.distribution(y_pred), y_pred.new_tensor((1 - confidence) / 2)
        return distribution.icdf(tail), distribution.icdf(1 - tail)

    def sample(self, y_pred: Tensor, n_samples: int = 100) -> Tensor:
        """Draws, (n_samples, B, D)."""
        return self.distribution(y_pred).sample((n_samples,))


MDNLoss = MixtureDensityLoss


class AnchoredMixtureObjective(Objective):
    """Starts from a mixture of a linear fit's residuals, and scores censored rows by their intervals."""

    loss: "AnchoredMixtureLoss"
    is_mixture = masks = True

    def start(self, batch: Batch) -> tuple[Tensor, Tensor]:
        slopes, intercepts, whitener, residuals = whitened_residuals(batch)
        self.loss.whitener.copy_(whitener)
        log_weights, centres, factors = fit_mixture(residuals, self.loss.K)
        precisions = self.loss.precision.inverse(factors)
        own = torch.cat([centres.flatten(), precisions.flatten()]) / self.loss.gain
        return slopes, torch.cat([intercepts, torch.zeros_like(intercepts), log_weights, own])

    def training_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        if not batch.keys() & {"lower", "observed"}:
            return super().training_loss(outputs, batch)
        members = self.loss.predict(outputs.flatten(0, 1)[None])
        if "observed" in batch:
            seen = batch["observed"].repeat(len(outputs), 1)[:, None] > 0
            factors = marginal_factors(members.factors, seen)
            members = GaussianMixture(members.log_weights, members.centres.where(seen, 0), factors)
        lower, upper = (masked(end, batch).repeat(len(outputs), 1) for end in target_ends(batch))
        return -members.log_prob_between(lower, upper).view(outputs.shape[:2])

    def widest(self, outputs: Tensor, batch: Batch) -> Tensor:
        """The largest whitened error of the members' median."""
        y = batch["y"].to(outputs)
        errors = y - self.location(outputs, torch.stack(y.aminmax(dim=0))).median(0).values
        return (masked(errors, batch) @ self.loss.whitener.T).abs().amax(0)

    def narrowed(self, outputs: Tensor, widest: Tensor) -> Tensor:
        """A faint component that is absurdly wide would rule the mean of a skewed target."""
        loss = self.loss
        _, log_scale, _, _, raw = loss.split(outputs)
        excess = (raw[..., : loss.d, :] + log_scale.unsqueeze(-3) - widest.to(outputs).log()[:, None]).relu()
        changes = nn.functional.pad(excess, (0, 0, 0, loss.precision.size - loss.d)).flatten(-3, -2).mT
        return outputs - nn.functional.pad(changes / loss.gain, (sum(loss.sizes[:-1]), 0))

    def location(self, outputs: Tensor, ends: Tensor) -> Tensor:
        """The mixture's mean, once its centres are within the ends."""
        weights, centres = self._components(outputs, ends)
        return (weights * centres).sum(-3).mT

    def relocated(
        self, outputs: Tensor, location: Tensor, ends: Tensor, reweighting: Tensor | float = 0.0
    ) -> Tensor:
        """Shifting sharp modes would cost much likelihood, where weighing them anew costs little.

        The least change with a given mean is an exponential tilt, which favours the components on one side,
        and moves the wide ones most. This takes one step of it, and shifts the components for the rest.
        """
        loss = self.loss
        _, log_scale, _, _, raw = loss.split(outputs)
        weights, centres = self._components(outputs, ends)
        mean, unit = (weights * centres).sum(-3, True), log_scale.neg().exp().unsqueeze(-3)
        offsets, shift = (
            loss.whitener @ (each - mean) * unit for each in (centres, location.mT.unsqueeze(-3))
        )
        widths = raw[..., : loss.d, :].clamp(-15, 15).exp()
        variance = (weights * (offsets**2 + widths**2)).sum(-3, True)
        tilt = 2 * reweighting * ((shift / variance * offsets).sum(-2, True) / 2).tanh()
        weights = nn.functional.normalize(weights * tilt.exp(), 1, -3)
        pace = widths ** (2 * reweighting)
        moves = (shift - (weights * offsets).sum(-3, True)) * pace / (weights * pace).sum(-3, True)
        changes = torch.cat([tilt.squeeze(-2), moves.flatten(-3, -2) / loss.gain], -2).mT
        return outputs + nn.functional.pad(changes, (2 * loss.d, loss.sizes[-1]))

    def _components(self, outputs: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
        """The weights, (members, K, 1, n), and the centres in training units, (members, K, d, n)."""
        location, log_scale, log_weights, centres, _ = self.loss.split(outputs)
        centres = location.unsqueeze(-3) + invert(self.loss.whitener) @ (
            log_scale.exp().unsqueeze(-3) * centres
        )
        return log_weights.exp().unsqueeze(-2), centres.clamp(*ends[..., None])


@register
class AnchoredMixtureLoss(Loss):
    """The negative log-likelihood of y = m(x) + A diag(exp s(x)) u, where u is a Gaussian mixture given x.

    The components share the location m and the log scales s, so each of those is learned from all rows,
    and A whitens the residuals of a linear fit. The outputs are m, s, K logits, K centres and K precisions.
    This is the loss of the methods `mdn`, `multivariate_gaussian` and `sls`.

    Args:
        d: The number of targets.
        K: The number of components.
        mode, rank: The form of each precision, as in `PrecisionFactor`.

    Examples:
        >>> loss = AnchoredMixtureLoss(d=2, K=3)
        >>> round(loss(torch.zeros(5, loss.n_outputs(2)), torch.zeros(5, 2)).item(), 3)
        1.838
    """

    predicts = "distribution"
    objective_type = AnchoredMixtureObjective
    whitener: Tensor

    def __init__(
        self, d: int, K: int = 1, mode: str = "full", rank: int | None = None, reduction: str = "mean"
    ) -> None:
        super().__init__(reduction)
        if not isinstance(K, int) or K < 1:
            raise InputError(f"K must be a whole number of at least 1, not {K!r}.")
        self.d, self.K, self.precision = d, K, PrecisionFactor(d, mode, rank)
        self.sizes = [d, d, K, K * d, K * self.precision.size]
        self.gain = 1 / d
        self.variance_power = 0 if K == 1 else None
        self.register_buffer("whitener", torch.eye(d))

    def n_outputs(self, d: int) -> int:
        return sum(self.sizes)

    def split(self, outputs: Tensor) -> tuple[Tensor, ...]:
        """The outputs' parts with the rows on the last axis, along which a CPU can vectorise."""
        location, log_scale, logits, *own = outputs.mT.contiguous().split(self.sizes, -2)
        centres, raw = (self.gain * part.unflatten(-2, (self.K, -1)) for part in own)
        return location, log_scale.clamp(-15, 15), logits.log_softmax(-2), centres, raw

    def pointwise(self, y_pred: Tensor, target: Tensor) -> Tensor:
        location, log_scale, log_weights, centres, raw = self.split(y_pred)
        same_shape(location.mT.shape, target)
        standard = self.whitener @ (target.mT - location) * log_scale.neg().exp()
        distances, log_dets = self.precision.measure(raw, standard.unsqueeze(-3) - centres)
        constant = self.d / 2 * math.log(2 * math.pi) - log_det(self.whitener)
        return constant + log_scale.sum(-2) - (log_weights + log_dets).sub(distances, alpha=0.5).logsumexp(-2)

    def predict(self, outputs: Tensor) -> GaussianMixture:
        location, log_scale, log_weights, centres, raw = (part.movedim(-1, 1) for part in self.split(outputs))
        factors = self.precision(raw)
        scale = log_scale.exp().unsqueeze(-2)
        centres = location.unsqueeze(-2) + transform(invert(self.whitener), scale * centres)
        return _pool(log_weights, centres, (factors / scale.unsqueeze(-2)) @ self.whitener)


def _pool(*parameters: Tensor) -> GaussianMixture:
    return GaussianMixture(*(part.transpose(0, 1).flatten(1, 2) for part in parameters))


def whitened_residuals(batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A ridge fit's slopes and intercepts, the factor that whitens its residuals, and these whitened."""
    slopes, intercepts, residuals = least_squares(batch, batch["y"])
    residuals = residuals.double()
    whitener = invert(covariance_root(residuals))
    return slopes, intercepts, whitener.to(slopes), (residuals @ whitener.T).to(slopes)


def fit_mixture(points: Tensor, K: int, starts: int = 5) -> Parameters:
    """Fit K Gaussians to whitened points (n, d) by EM: log weights, centres and precision factors."""
    from sklearn import exceptions, mixture

    if len(points) < max(K, 2):
        raise InputError(f"{len(points)} training rows cannot fit {K} components. Lower method.K.")
    em = mixture.GaussianMixture(K, reg_covar=max(1e-3, K / len(points)), n_init=starts, random_state=0)
    with warnings.catch_warnings(action="ignore", category=exceptions.ConvergenceWarning):
        em.fit(points.double().numpy(force=True))
    factors = torch.as_tensor(em.precisions_cholesky_).mT
    return points.new_tensor(em.weights_).log(), points.new_tensor(em.means_), factors.to(points)
