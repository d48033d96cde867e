"""From simulations to amortised posteriors."""

import os
import warnings
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchregress._utils.errors import InputError
from torchregress.distributions.priors import Prior
from torchregress.inference import files
from torchregress.inference.approaches import find_approach
from torchregress.inference.files import Fitted, Priors
from torchregress.inference.likelihoods import Success, with_failures
from torchregress.inference.posterior import DirectPosterior, Posterior
from torchregress.inference.summaries import Resemblance, Summaries, as_numbers
from torchregress.model import Model

MOST_FAR = 0.05
"""Among many observations of one parameter, this proportion may lie beyond the simulations by chance."""


class PosteriorEstimator:
    """Learns p(θ | x) for every x at once, from pairs that a simulator made.

    Args:
        prior: A continuous torch distribution over a number or a vector, or a list of independent ones.
            It may lie on any device, where draws and densities are then returned.
        method: What to learn: the posterior ("npe"), the likelihood ("nle"), or their ratio to the prior, by
            a classifier ("nre") or a flow ("contrastive"). The first two choose a mixture or a flow on
            validation rows. The last three accept several observations of one parameter.
        embedding: A network from simulations (n, ...) to summaries (n, size). A copy of it is trained.
        random_state: The seed. If it is None, one is drawn from torch's generator.
        options: The command line's dotted keys, such as {"method": "flow"} or {"method.members": 8}. Those
            that bear only on tables, regions or a run's folder are refused.

    Attributes:
        model_: The fitted network, on scaled inputs and in the prior's working coordinates.
        facts_: What the fit found: its `density`, `n_simulations`, `n_dropped` and `validation_loss`.

    Examples:
        >>> prior = torch.distributions.Normal(torch.zeros(2), 1.0)
        >>> theta = prior.sample((1000,))
        >>> estimator = PosteriorEstimator(prior, options={"trainer.max_epochs": 0})
        >>> posterior = estimator.fit(theta, theta + torch.randn(1000, 2)).posterior(torch.zeros(3, 2))
        >>> posterior.sample((100,)).shape
        torch.Size([100, 3, 2])
    """

    model_: Model
    facts_: dict[str, Any]

    def __init__(
        self,
        prior: Priors,
        method: str = "npe",
        *,
        embedding: nn.Module | None = None,
        random_state: int | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        approach = find_approach(method)
        self.prior, self.method, self.embedding = prior, method, embedding
        self.random_state = random_state
        self.options = dict(options or {})
        self._fitted: Fitted | None = None
        Prior(prior)
        if approach.method is not None and "method" in self.options:
            raise InputError(f"The option 'method' picks the density of npe or nle. Drop it for {method}.")

    def fit(self, theta: Any, x: Any, *, failures_dropped: bool = False) -> Self:
        """Train on parameters (n, d) and their simulations (n, ...). Give those that failed too, as NaN.

        "npe" needs θ drawn from the prior, and refuses parameters that plainly are not.

        Args:
            failures_dropped: For "npe", says that θ was drawn from the prior and that the simulations that
                failed were then left out. The rest need not follow the prior, so they are not tested.
        """
        # Only fitting needs Lightning, Hydra and SciPy's statistics.
        from torchregress.inference import simulations, training

        approach = find_approach(self.method)
        if failures_dropped and not approach.learns_prior:
            raise InputError(
                f"failures_dropped is for npe. {self.method} must learn where simulations fail, so give it "
                "their parameters too, with NaN for x."
            )
        prior, options = Prior(self.prior), approach.options | self._options()
        training.check_options(approach, options, self.embedding is not None)
        theta, x = as_numbers("theta", theta), as_numbers("x", x)
        theta = theta[:, None] if theta.ndim == 1 else theta
        inside, usable = simulations.screen(prior, theta, x)
        success = None
        if not approach.learns_prior:
            simulations.warn_if_uncovered(prior, theta[inside])
            success = Success.fit(prior.encode(theta[inside]), usable[inside])
        elif not failures_dropped:
            simulations.require_prior(prior, theta, int(options["seed"]))
        counts = {"n_simulations": int(usable.sum()), "n_dropped": int((~usable).sum())}
        if counts["n_dropped"]:
            warnings.warn(
                f"Left out {counts['n_dropped']} of {len(x)} simulations, as not finite or off the prior.",
                stacklevel=2,
            )
        theta, x = theta[usable], x[usable]

        summaries = Summaries.of(x, self.embedding)
        recipe = training.Recipe.of(theta, x, options, embedded=self.embedding is not None)
        if summaries.embedding is not None:
            summaries.embedding = recipe.train_embedding(summaries, x, prior.encode(theta))
        vectors = summaries.select(x)
        if approach.learns_prior and prior.boxed:
            prior = recipe.choose_coordinates([prior, Prior(self.prior, stretch=True)], vectors, theta)
        ties = approach.predicts_simulations and training.has_ties(vectors)
        fit = recipe.fit(*approach.arrange(vectors, prior.encode(theta)), ties)
        model, inputs = fit.model, fit.data.inputs
        model.metadata = training.metadata(self.options)
        facts = {"density": model.method.name} | counts | fit.facts
        resemblance = Resemblance.fit(x.reshape(len(x), -1))
        return self._adopt(Fitted(approach, prior, summaries, inputs, model, resemblance, success, facts))

    def posterior(self, x_observed: Any, particles: int | None = None) -> Posterior:
        """The posteriors of n observations (n, ...), or of m for each parameter, (n, m, ...).

        It warns of observations that are `far_outside` the simulations.

        Args:
            particles: The size of the tempered sampler. More find narrower modes and sharpen `log_prob`.
        """
        fitted = self._require_fit()
        observed = fitted.summaries.observations(x_observed)
        n, m = observed.shape[:2]
        if fitted.approach.learns_prior and m > 1:
            raise InputError(
                f"{fitted.approach.name} takes one observation of each parameter, not {m}. Use nle, nre or "
                "contrastive, or simulate whole sets and give an embedding."
            )
        x = fitted.summaries(observed)
        if (far := self._far(observed, x)).any():
            warnings.warn(
                f"{far.sum()} of {n} observations, first {far.nonzero()[:10, 0].tolist()}, lie far outside "
                "all the simulations, so their posteriors are guesses. "
                "Check their units, the prior and the simulator.",
                stacklevel=2,
            )
        if fitted.approach.learns_prior:
            return DirectPosterior(fitted.prior, fitted.model.law({"x": fitted.inputs(x[:, 0])}), particles)
        likelihood = fitted.approach.log_likelihood(fitted.model, fitted.inputs, x)
        if fitted.success is not None:
            likelihood = with_failures(likelihood, fitted.success, m)
        return Posterior(fitted.prior, likelihood, n, particles)

    def far_outside(self, x_observed: Any) -> Tensor:
        """Whether each observation is unlike all the simulations, so that its posterior is a guess: (n,)."""
        summaries = self._require_fit().summaries
        observed = summaries.observations(x_observed)
        return self._far(observed, summaries(observed))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file of plain data and tensors. It holds no class of yours, prior or embedding."""
        files.write(path, self._require_fit())

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], prior: Priors | None = None, embedding: nn.Module | None = None
    ) -> Self:
        """Read what `save` wrote. Nothing in the file is imported or run.

        Args:
            prior: The prior of training. Needed only if it is not built from torch's usual classes, or to
                get results on its device. All methods but "npe" accept another with the same kind of support.
            embedding: A network like the one trained, if there was one. A copy gets the saved weights.
        """
        prior, fitted = files.read(path, prior, embedding)
        random_state, options = fitted.model.method.seed, fitted.model.metadata.get("options")
        estimator = cls(
            prior, fitted.approach.name, embedding=embedding, random_state=random_state, options=options
        )
        return estimator._adopt(fitted)

    def _options(self) -> dict[str, Any]:
        if self.random_state is not None and self.options.get("seed", self.random_state) != self.random_state:
            raise InputError("random_state and the option 'seed' differ. Give one of them.")
        seed = int(torch.randint(2**31, ())) if self.random_state is None else self.random_state
        return {"seed": seed} | self.options

    def _adopt(self, fitted: Fitted) -> Self:
        self._fitted, self.model_, self.facts_ = fitted, fitted.model, fitted.facts
        return self

    def _require_fit(self) -> Fitted:
        if self._fitted is None:
            raise InputError("This PosteriorEstimator is not fitted yet. Call fit(theta, x) first.")
        return self._fitted

    def _far(self, observed: Tensor, x: Tensor) -> Tensor:
        """Judge observations (n, m, ...), and their summaries (n, m, size) as the model sees them."""
        fitted, (n, m) = self._require_fit(), x.shape[:2]
        far = fitted.approach.far_outside(fitted.model, fitted.inputs, x).flatten()
        if fitted.resemblance is not None:
            far |= fitted.resemblance.outside(observed.reshape(n * m, -1))
        return far.view(n, m).double().mean(1) > MOST_FAR
