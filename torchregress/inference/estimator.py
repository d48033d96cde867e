"""From simulations to posteriors."""

import os
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from torchregress._utils.errors import InputError
from torchregress.distributions.priors import Prior
from torchregress.inference import files
from torchregress.inference.approaches import AUTO, contenders
from torchregress.inference.files import Priors
from torchregress.inference.fitted import Fitted
from torchregress.inference.posterior import Posterior
from torchregress.inference.summaries import as_numbers, summaries_for
from torchregress.model import Model
from torchregress.model.storage import saved_options

if TYPE_CHECKING:
    from torchregress.inference.sequential import Rounds


class PosteriorEstimator:
    """Learns p(θ | x) for every x at once, from pairs that a simulator made, or for one x in rounds.

    Args:
        prior: A continuous torch distribution over a number or a vector, or a list of independent ones.
            It may lie on any device, where draws and densities are then returned.
        method: What to learn: the posterior ("npe"), the likelihood ("nle"), or their ratio to the prior, by
            a classifier ("nre") or a flow ("contrastive"). The first two choose a mixture or a flow on
            validation rows. The last three accept several observations of one parameter. "auto" is "npe"
            in `fit`, and in `fit_sequential` the better of "npe" and "nle" on held-out simulations.
        embedding: A network from simulations (n, ...) to summaries (n, size). A copy of it is trained.
        random_state: The seed. If it is None, one is drawn from torch's generator.
        options: The command line's dotted keys, such as {"method": "flow"} or {"method.members": 8}. Those
            that bear only on tables, regions or a run's folder are refused.

    Attributes:
        model_: The fitted network, on scaled inputs and in the prior's working coordinates.
        facts_: What the fit found: its `method`, `density`, `n_simulations`, `n_dropped` and
            `validation_loss`, and the sizes of any `rounds`.
        rounds_: The `Rounds` of `fit_sequential`, which hold every simulation even if it is interrupted.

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
    rounds_: "Rounds"

    def __init__(
        self,
        prior: Priors,
        method: str = AUTO,
        *,
        embedding: nn.Module | None = None,
        random_state: int | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        approach = contenders(method)[0]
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

        approach = contenders(self.method)[0]
        if failures_dropped and not approach.learns_prior:
            raise InputError(
                f"failures_dropped is for npe. {self.method} must learn where simulations fail, so give it "
                "their parameters too, with NaN for x."
            )
        prior, options, kind = Prior(self.prior), self.checked_options(), summaries_for(self.embedding)
        theta, x = as_numbers("theta", theta), kind.read("x", x)
        theta = theta[:, None] if theta.ndim == 1 else theta
        inside, usable = simulations.screen(prior, theta, kind.succeeded(x))
        if not approach.learns_prior:
            simulations.warn_if_uncovered(prior, theta[inside])
        elif not failures_dropped:
            simulations.require_prior(prior, theta, int(options["seed"]))
        if dropped := int((~usable).sum()):
            warnings.warn(
                f"Left out {dropped} of {len(x)} simulations, as not finite or off the prior.", stacklevel=2
            )
        return self.adopt(training.learn(approach, self.prior, theta, x, options, self.embedding))

    def fit_sequential(self, simulator: Callable[[Tensor], Any], x_observed: Any, simulations: int) -> Self:
        """Spend a budget of simulations on one observation, in `Rounds` that close in on its posterior.

        Args:
            simulator: Maps parameters (k, d) to their simulations (k, ...), with NaN for those that fail.
            x_observed: One observation, (1, ...), or m of the same parameters, (1, m, ...).
            simulations: How many to run in all.
        """
        from torchregress.inference.sequential import Rounds

        rounds = self.rounds_ = Rounds(self, x_observed, simulations)
        while rounds.remaining:
            rounds.tell(simulator(rounds.ask()))
        rounds.fit()
        return self

    def posterior(self, x_observed: Any, particles: int | None = None) -> Posterior:
        """The posteriors of n observations (n, ...), or of m for each parameter, (n, m, ...).

        It warns of observations that are `far_outside` the simulations and, after `fit_sequential`, of any
        but the one that it was given.

        Args:
            particles: The size of the tempered sampler. More find narrower modes and sharpen `log_prob`.
        """
        fitted = self.fitted
        observed = fitted.summaries.observations(x_observed)
        posterior = fitted.posterior(observed, particles)
        if (far := fitted.far_outside(observed)).any():
            warnings.warn(
                f"{far.sum()} of {len(far)} observations, first {far.nonzero()[:10, 0].tolist()}, lie far "
                "outside all the simulations, so their posteriors are guesses. "
                "Check their units, the prior and the simulator.",
                stacklevel=2,
            )
        if (other := fitted.is_other(observed)).any():
            warnings.warn(
                f"{other.sum()} of {len(other)} observations are not the one that the rounds were run for, "
                "so their posteriors may be wrong. Run fit_sequential for each, or fit for all at once.",
                stacklevel=2,
            )
        return posterior

    def far_outside(self, x_observed: Any) -> Tensor:
        """Whether each observation is unlike all the simulations, so that its posterior is a guess: (n,)."""
        fitted = self.fitted
        return fitted.far_outside(fitted.summaries.observations(x_observed))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file of plain data and tensors. It holds no class of yours, prior or embedding."""
        files.write(path, self.fitted)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], prior: Priors | None = None, embedding: nn.Module | None = None
    ) -> Self:
        """Read what `save` wrote. Nothing in the file is imported or run.

        Args:
            prior: The prior of training. Needed only if it is not built from torch's usual classes, or to
                get results on its device. All methods but "npe" accept another with the same kind of support.
            embedding: A network like the one trained, unless that was none or a `SetEncoder`. A copy gets
                the saved weights.
        """
        prior, fitted = files.read(path, prior, embedding)
        embedding = fitted.summaries.embedding if embedding is None else embedding
        random_state, options = fitted.model.method.seed, fitted.model.metadata.get("options")
        estimator = cls(
            prior, fitted.approach.name, embedding=embedding, random_state=random_state, options=options
        )
        return estimator.adopt(fitted)

    def checked_options(self) -> dict[str, Any]:
        """The options with a seed, once the method is known to honour them all."""
        from torchregress.inference.training import check_options

        if self.random_state is not None and self.options.get("seed", self.random_state) != self.random_state:
            raise InputError("random_state and the option 'seed' differ. Give one of them.")
        seed = int(torch.randint(2**31, ())) if self.random_state is None else self.random_state
        approach, options = contenders(self.method)[0], {"seed": seed} | self.options
        check_options(approach, approach.options | options, self.embedding is not None)
        return options

    def adopt(self, fitted: Fitted) -> Self:
        """Answer from this fit from now on."""
        # This marks the model as a posterior's, and lets `load` give the estimator its options again.
        fitted.model.metadata |= {"posterior": True, "options": saved_options(self.options)}
        self._fitted, self.model_, self.facts_ = fitted, fitted.model, fitted.facts
        return self

    @property
    def fitted(self) -> Fitted:
        """All that the fit has learned."""
        if self._fitted is None:
            raise InputError("This PosteriorEstimator is not fitted yet. Call fit(theta, x) first.")
        return self._fitted
