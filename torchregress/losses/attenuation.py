"""Corrections for the flattening of slopes by noisy inputs: regression calibration and SIMEX."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor

from torchregress._utils.batches import Batch
from torchregress._utils.errors import InputError
from torchregress._utils.precision import constant
from torchregress._utils.registry import register
from torchregress.losses.base import Call
from torchregress.losses.noise import (
    Sigma,
    dense,
    noise,
    require_errors,
    shrunk,
    symmetric_root,
)
from torchregress.losses.objective import Network, masked
from torchregress.losses.point import MSELoss, PointObjective
from torchregress.predictions import Prediction, as_columns


def extrapolation(lambdas: Sequence[float], order: int) -> tuple[list[float], list[float]]:
    """The noise levels from 0 up, and the weights that read a polynomial through them at -1."""
    levels = sorted({0.0, *map(float, lambdas)})
    if levels[0] < 0 or not 1 <= order < len(levels):
        raise InputError("SIMEX needs at least extrapolation_order positive lambdas, and no negative one.")
    powers = torch.linalg.vander(torch.tensor([-1, *levels]).double(), N=order + 1)
    return levels, (powers[0] @ powers[1:].pinverse()).tolist()


class RegressionCalibration:
    """Replace noisy inputs W = X + U by E[X | W] = w̄ + Λ (W - w̄), with Λ = Σx (Σx + Σu)⁻¹.

    Σx is estimated as Cov(W) - Σu. A linear fit to the result has the slopes of the true inputs.

    Args:
        sigma_u: Standard deviations as a number, (p,) or (n, p), or covariances (p, p) or (n, p, p).

    Examples:
        >>> W = torch.randn(10_000, 1) + torch.randn(10_000, 1)
        >>> round((RegressionCalibration(sigma_u=1.0).fit_transform(W).std() / W.std()).item(), 1)
        0.5
    """

    def __init__(self, sigma_u: Sigma) -> None:
        self.sigma_u = sigma_u

    def fit(self, W: Tensor) -> Self:
        """Estimate the true inputs' mean and covariance from W, (n, p)."""
        W = as_columns(torch.as_tensor(W) * 1.0).double()
        errors, p = noise(self.sigma_u, W), W.shape[1]
        total = W.T.cov().reshape(p, p)
        # The floor is set in standard units, so that it suits columns of any size.
        spread = total.diagonal().sqrt()
        scaler = torch.outer(*[spread.where(spread > 0, 1)] * 2)
        spectrum, basis = torch.linalg.eigh(
            (total - dense(errors.reshape(-1, *errors.shape[-2:]).mean(0))) / scaler
        )
        self.mean_ = W.mean(0)
        self.covariance_ = (basis * spectrum.clamp(min=1e-6)) @ basis.T * scaler
        return self

    def posterior(self, W: Tensor, sigma_u: Sigma | None = None) -> tuple[Tensor, Tensor]:
        """The mean (n, p) and covariance, (p, p) or (n, p, p), of X given W, which may bring its noise."""
        if not hasattr(self, "mean_"):
            raise RuntimeError("Call fit before transform or posterior.")
        W = as_columns(torch.as_tensor(W) * 1.0)
        if W.shape[1] != len(self.mean_):
            raise InputError(f"The inputs must have shape (n, {len(self.mean_)}), not {tuple(W.shape)}.")
        errors = noise(
            self.sigma_u if sigma_u is None else sigma_u,
            W.double(),
            square=sigma_u is None or len(W) != W.shape[1],
        )
        return shrunk(W, errors, self.mean_, self.covariance_)

    def transform(self, W: Tensor) -> Tensor:
        """E[X | W], (n, p)."""
        return self.posterior(W)[0]

    def fit_transform(self, W: Tensor) -> Tensor:
        return self.fit(W).transform(W)


class SIMEX:
    """Simulation and extrapolation (Cook and Stefanski, 1994).

    Models are trained on X + N(0, λ Σu) for λ = 0 and each of `lambdas`. A polynomial in λ through their
    predictions is read at λ = -1, where there would be no noise. The quadratic removes most of the bias,
    not all of it. The added noise follows torch's generator.

    Args:
        model_factory: Returns a fresh model, which maps inputs (n, p) to predictions.
        train_func: `train_func(model, X, y)` returns the trained model.
        sigma_u: The noise, as for `RegressionCalibration`.
        n_simulations: How many models are averaged at each positive λ.

    Examples:
        >>> def train(_, X, y):
        ...     slopes = torch.linalg.lstsq(X, y).solution
        ...     return lambda X: X @ slopes
        >>> x = torch.randn(50_000, 1)
        >>> simex = SIMEX(lambda: None, train, sigma_u=0.3).fit(x + 0.3 * torch.randn_like(x), 2 * x)
        >>> round(simex.predict(torch.ones(1, 1)).item(), 1)
        2.0
    """

    def __init__(
        self,
        model_factory: Callable[[], Any],
        train_func: Callable[[Any, Tensor, Tensor], Any],
        sigma_u: Sigma,
        lambdas: Sequence[float] = (0.5, 1.0, 1.5, 2.0),
        n_simulations: int = 1,
        extrapolation_order: int = 2,
    ) -> None:
        self.model_factory, self.train_func, self.sigma_u = model_factory, train_func, sigma_u
        if n_simulations < 1:
            raise InputError(f"n_simulations must be at least 1, not {n_simulations}.")
        self.n_simulations = n_simulations
        self.lambdas, self.weights = extrapolation(lambdas, extrapolation_order)

    def fit(self, X: Tensor, y: Tensor) -> Self:
        """Train the models on inputs (n, p)."""
        X = as_columns(torch.as_tensor(X) * 1.0)
        root = symmetric_root(dense(noise(self.sigma_u, X)))

        def train(level: float) -> Any:
            noisy = X + level**0.5 * (torch.randn_like(X)[:, None] @ root)[:, 0]
            model = self.train_func(self.model_factory(), noisy, y)
            return model.eval() if isinstance(model, torch.nn.Module) else model

        self.models_ = [[train(at) for _ in range(self.n_simulations if at else 1)] for at in self.lambdas]
        return self

    @torch.no_grad()
    def predict(self, X: Tensor) -> Tensor:
        """The extrapolated prediction at error-free inputs X."""
        if not hasattr(self, "models_"):
            raise RuntimeError("Call fit before predict.")
        X = as_columns(torch.as_tensor(X) * 1.0)
        means = [torch.stack([model(X) for model in models]).mean(0) for models in self.models_]
        return torch.stack(means, -1) @ means[0].new_tensor(self.weights)


class SIMEXObjective(PointObjective):
    """Trains the output for each λ on inputs with that much noise added.

    Its outputs are blocks of d means: the extrapolated ones, those for λ = 0, and for each other λ those at
    two opposite draws of the noise. Rows without targets need only the first block, which fills the others.
    """

    loss: "SIMEXLoss"
    masks = True

    def start(self, batch: Batch) -> tuple[Tensor, Tensor]:
        require_errors(batch)
        return super().start(batch)

    def outputs(self, network: Network, batch: Batch, head: Network | None = None) -> Tensor:
        x, count = batch["x"], len(self.loss.lambdas)
        clean = network(x)
        means = self._extrapolate(clean)
        means = means if head is None else head(means)
        if "y" not in batch:
            return means.tile(2 * count)
        noise = _fixed_noise(x.shape, x.dtype, x.device) * batch["x_error"]
        blocks = [means, clean.chunk(count, -1)[0]]
        for index, level in enumerate(self.loss.lambdas[1:], 1):
            # Opposite draws cancel most of the simulation's own error.
            both = network(torch.cat([x + level**0.5 * noise, x - level**0.5 * noise]))
            blocks += both.chunk(count, -1)[index].chunk(2, -2)
        return torch.cat(blocks, -1)

    def training_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        y = batch["y"].unsqueeze(-2)
        squares = (outputs.unflatten(-1, (-1, y.shape[-1]))[..., 1:, :] - y).square()
        errors = masked(squares.transpose(-2, -3), batch).sum(-1).mT
        return (errors[..., 0] + errors[..., 1:].sum(-1) / 2) / len(self.loss.lambdas)

    def finish(self, outputs: Tensor, batch: Batch) -> None:
        super().finish(outputs[..., : batch["y"].shape[-1]], batch)

    def effects(self, slopes: Tensor, intercepts: Tensor) -> tuple[Tensor, Tensor]:
        return self._extrapolate(slopes), self._extrapolate(intercepts)

    def _extrapolate(self, outputs: Tensor) -> Tensor:
        weights = constant(tuple(self.loss.weights), outputs)
        return weights @ outputs.unflatten(-1, (len(weights), -1))


@register
class SIMEXLoss(MSELoss):
    """Squared error, which as a method makes one network play all the models of `SIMEX`.

    The network has an output for each λ, trained on inputs with λ times their own error variance added.
    The prediction is the outputs' extrapolation to λ = -1: the mean at inputs that are taken as exact.

    Args:
        lambdas, extrapolation_order: As for `SIMEX`.

    Examples:
        >>> [round(weight) for weight in SIMEXLoss(lambdas=[1, 2]).weights]
        [3, -3, 1]
    """

    roles = frozenset({"x_error"})
    # The extrapolation has negative weights.
    monotone = False
    objective_type = SIMEXObjective

    def __init__(
        self, lambdas: Sequence[float] = (1.0, 2.0), extrapolation_order: int = 2, reduction: str = "mean"
    ) -> None:
        super().__init__(reduction)
        self.lambdas, self.weights = extrapolation(lambdas, extrapolation_order)

    def n_outputs(self, d: int) -> int:
        return len(self.lambdas) * d

    def n_locations(self, d: int) -> int:
        return self.n_outputs(d)

    def predict(self, outputs: Tensor) -> Prediction:
        return super().predict(outputs.chunk(2 * len(self.lambdas), -1)[0])

    def example_call(self, target: Tensor) -> Call:
        return Call(torch.randn_like(target), target)

    def interpret(self, y_pred: Tensor) -> Tensor:
        return y_pred


@lru_cache(maxsize=4)
def _fixed_noise(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A line search needs the same noise at every call, and shuffling still gives a row new noise."""
    with torch.inference_mode(False):
        return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)
