"""The file of a fitted posterior: a model's file, with its prior and all else that inference adds."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import torch
from torch import Tensor, distributions, nn
from torch.distributions import Distribution, Transform

from torchregress._utils.errors import InputError, unknown
from torchregress.distributions.priors import Prior
from torchregress.inference.approaches import APPROACHES
from torchregress.inference.fitted import Fitted
from torchregress.inference.likelihoods import Success
from torchregress.inference.powers import PowerTransform
from torchregress.inference.proposals import Design, Proposal, Vicinity
from torchregress.inference.sets import SetEncoder
from torchregress.inference.summaries import InputScaler, Resemblance, Summaries, summaries_for
from torchregress.model import Model
from torchregress.model.storage import load_model, read_tensors, save_model, write_tensors
from torchregress.model.table import TableModel

Priors = Distribution | Sequence[Distribution]

ARGUMENTS = {
    name: arguments.split()
    for names, arguments in {
        "Normal LogNormal Cauchy Laplace Gumbel": "loc scale",
        "HalfNormal HalfCauchy": "scale",
        "Uniform": "low high",
        "Beta Kumaraswamy": "concentration1 concentration0",
        "Gamma InverseGamma": "concentration rate",
        "Exponential": "rate",
        "Chi2": "df",
        "StudentT": "df loc scale",
        "Weibull": "scale concentration",
        "Pareto": "scale alpha",
        "Dirichlet": "concentration",
        "MultivariateNormal": "loc covariance_matrix",
        "Categorical": "probs",
        "Independent": "base_dist reinterpreted_batch_ndims",
        "MixtureSameFamily": "mixture_distribution component_distribution",
        "TransformedDistribution": "base_dist transforms",
        "AffineTransform": "loc scale event_dim",
        "PowerTransform": "exponent",
        "ExpTransform SigmoidTransform SoftplusTransform TanhTransform": "",
    }.items()
    for name in names.split()
}
"""The classes that a saved prior may name, and the attributes that their constructors take in order."""

PARTS_PER_PARAMETER = 1000

_REACH = 1e4
"""In overall standard deviations. No entry among up to 10⁸ can have lain further from their mean."""


def write(path: str | os.PathLike[str], fitted: Fitted) -> None:
    """Write plain data and tensors, atomically."""
    own: dict[str, Any] = {
        "method": fitted.approach.name,
        "facts": fitted.facts,
        "shape": fitted.summaries.shape,
        "summaries": dict(fitted.summaries.state_dict()),
        "inputs": dict(fitted.inputs.state_dict()),
        "resemblance": fitted.resemblance and vars(fitted.resemblance),
        "success": fitted.success and vars(fitted.success),
        "vicinity": fitted.vicinity and vars(fitted.vicinity),
        "observed": fitted.observed,
    }
    if (design := fitted.design) is not None:
        own |= {"proposals": [vars(each) for each in design.proposals], "counts": list(design.counts)}
    save_model(fitted.model, path, posterior=own | _entries(fitted.prior, fitted.summaries.embedding))


def read(
    path: str | os.PathLike[str], given: Priors | None, embedding: nn.Module | None
) -> tuple[Priors, Fitted]:
    """The prior as a user would give it, and what `write` wrote. Sizes are checked before parts are built."""
    model, saved = load_model(path), read_tensors(path, "model")
    if "posterior" not in saved:
        raise InputError(f"{path} holds a regression model. Open it with torchregress.load.")
    with _making("a posterior", path):
        own = saved["posterior"]
        if saved["version"] < 2:
            model = upgrade_posterior(own, model)
        inputs = _read_inputs(own["inputs"], model)
        approach = APPROACHES[own["method"]]
        size, working_d = approach.arrange(len(inputs.used), len(model.targets))
        _check_sizes(own, size, working_d)
        given, prior = _read_prior(path, own, given, approach.name if approach.learns_prior else None)
        _require(prior.working_d == working_d)
        resemblance = own["resemblance"] and Resemblance(**own["resemblance"])
        success = own["success"] and Success(**own["success"])
        summaries, design = _read_summaries(path, own, embedding), None
        _require(not resemblance or _shapes(resemblance) == resemblance.shapes(summaries.n_entries))
        _require(not success or _shapes(success) == success.shapes(working_d))
        vicinity = own["vicinity"] and Vicinity(**own["vicinity"])
        _require(not vicinity or _shapes(vicinity) == vicinity.shapes(working_d))
        if "proposals" in own:
            design = Design(Prior(given), read_proposals(own["proposals"], prior), own["counts"])
            _require(len(design.counts) == 1 + len(design.proposals) and min(design.counts) >= 0)
        parts = (
            summaries,
            inputs,
            model,
            resemblance,
            success,
            own["facts"],
            design,
            vicinity,
            own["observed"],
        )
        return given, Fitted(approach, prior, *parts)


def write_rounds(
    path: str | os.PathLike[str], prior: Prior, embedding: nn.Module | None, state: dict[str, Any]
) -> None:
    write_tensors(path, "rounds", state | _entries(prior, embedding))


@contextmanager
def read_rounds(
    path: str | os.PathLike[str], given: Priors | None, embedding: nn.Module | None
) -> Iterator[tuple[Priors, nn.Module | None, dict[str, Any]]]:
    """Yield what `write_rounds` was given. A block that fails on it blames the file."""
    state = read_tensors(path, "rounds")
    with _making("rounds of simulations", path):
        _require(all(_stored(value) for value in state.values() if isinstance(value, Tensor)))
        _require(state["theta"].shape == (len(state["x"]), state["d"]) and _stored(state["probe"]["theta"]))
        _require(state["probe"]["theta"].shape[1] == state["d"])
        check_sizes(state.get("prior", []), state["d"])
        yield (
            _read_prior(path, state, given, "later rounds")[0],
            _read_embedding(path, state, embedding),
            state,
        )


def read_proposals(saved: list[dict[str, Tensor]], prior: Prior) -> list[Proposal]:
    proposals = [Proposal(**each) for each in saved]
    _require(all(_shapes(each) == each.shapes(prior.working_d) for each in proposals))
    return proposals


@contextmanager
def _making(what: str, path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"The settings and weights in {path} do not make {what}. Restore the file, or train again."
        ) from error


def upgrade_posterior(own: dict[str, Any], model: Model) -> Model:
    """Complete the "posterior" entry of a file of format 1 in place, so that it answers as before.

    Its model read tables. The result takes tensors, since the entry now scales them as the encoder did.
    """
    if not isinstance(model, TableModel) or model.encoder is None:
        raise ValueError("A posterior of format 1 has an encoder.")
    encoder, summaries = model.encoder, own["summaries"]
    numbers = set(encoder.numbers)
    used = [name in numbers for name in encoder.readings]
    own["inputs"] = InputScaler.of(used, encoder.scaler, encoder.envelope, encoder.linear).state_dict()
    for end, reach in (("low", -_REACH), ("high", _REACH)):
        bound = summaries["centre"] + reach * summaries["spread"]
        summaries[end] = bound if own["embedded"] else bound.expand(own["shape"])
    own |= dict.fromkeys(["probe", "resemblance", "success", "vicinity", "observed"])
    identity = PowerTransform(list(summaries["low"].shape))
    summaries |= identity.state_dict(prefix="power.")
    plain = Model.build(model.method, model.schema)
    plain.load_state_dict(model.state_dict())
    # The estimator's options were not recorded.
    plain.metadata = {"posterior": True, "options": {}}
    return plain


def _read_inputs(state: dict[str, Tensor], model: Model) -> InputScaler:
    _require(all(map(_stored, state.values())))
    inputs = InputScaler(**state)
    _require(inputs.used.dtype == inputs.judged.dtype == torch.bool)
    _require({name: values.shape for name, values in state.items()} == inputs.shapes())
    _require(len(inputs.anchor) == model.schema.n_features)
    return inputs


def _check_sizes(own: dict[str, Any], size: int, working_d: int) -> None:
    """Hold the declared sizes to the network's numbers of summaries and of working coordinates."""
    # A simplex has one parameter more than it has working coordinates.
    _require(working_d <= own["d"] <= 2 * working_d)
    check_sizes(own.get("prior", []), own["d"])
    for group in ("probe", "resemblance", "success"):
        _require(all(map(_stored, (own.get(group) or {}).values())))
    varies = own["summaries"]["varies"]
    _require(_stored(varies) and varies.ndim == 1 and varies.sum() == size)
    _require(all(type(length) is int for length in own["shape"]))
    _require(own["embedded"] or math.prod(own["shape"]) == len(varies))
    _require(own["observed"] is None or _stored(own["observed"]))


def _read_prior(
    path: str | os.PathLike[str], own: dict[str, Any], given: Priors | None, bound: str | None
) -> tuple[Priors, Prior]:
    """The given prior, or else the saved one. `bound` names what cannot change its prior, if anything."""
    if given is None:
        if "prior" not in own:
            raise InputError(f"{path} was trained with a prior of your own class. Pass it again as prior=.")
        return _rebuilt(own)
    prior = Prior(given, own["stretch"])
    if prior.d != own["d"]:
        raise InputError(f"The prior has {prior.d} parameters, but {path} has {own['d']}.")
    if probe := own["probe"] or ("prior" in own and _probe(_rebuilt(own)[1])):
        if bound and not _close(prior.log_prob(probe["theta"]), probe["log_prob"]):
            raise InputError(
                f"{path} was trained with another prior, which {bound} cannot change. Pass that one."
            )
        if not _close(prior.encode(probe["theta"]), probe["z"]):
            raise InputError(f"{path} was trained with a prior of another kind of support. Pass one like it.")
    return given, prior


def _rebuilt(own: dict[str, Any]) -> tuple[Priors, Prior]:
    factors = rebuild(own["prior"])
    _require(sum((factor.batch_shape + factor.event_shape).numel() for factor in factors) == own["d"])
    return factors, Prior(factors, own["stretch"])


def _read_summaries(
    path: str | os.PathLike[str], own: dict[str, Any], embedding: nn.Module | None
) -> Summaries:
    embedding = _read_embedding(path, own, embedding)
    summaries = summaries_for(embedding)(own["shape"], len(own["summaries"]["varies"]), embedding)
    try:
        summaries.load_state_dict(own["summaries"])
    except RuntimeError as error:
        if embedding is None:
            raise
        raise InputError(f"The embedding is not like the one in {path}. {error}") from None
    return summaries


def _read_embedding(
    path: str | os.PathLike[str], own: dict[str, Any], embedding: nn.Module | None
) -> nn.Module | None:
    if embedding is None and "set_encoder" in own:
        _require(all(map(_stored, own["set_encoder"].values())))
        return SetEncoder.from_state(own["set_encoder"])
    if own["embedded"] != (embedding is not None):
        raise InputError(
            f"{path} was trained with{'' if own['embedded'] else 'out'} an embedding. Load it so too."
        )
    return embedding


def _entries(prior: Prior, embedding: nn.Module | None) -> dict[str, Any]:
    """What rebuilds a prior and an embedding of ours, and recognises a user's own."""
    entries = {
        "d": prior.d,
        "stretch": prior.stretch,
        "probe": _probe(prior),
        "embedded": embedding is not None,
    }
    if type(embedding) is SetEncoder:
        entries["set_encoder"] = dict(embedding.state_dict())
    with suppress(LookupError):
        entries["prior"] = describe([factor.distribution for factor in prior.factors])
    return entries


def _probe(prior: Prior) -> dict[str, Tensor]:
    """A prior's values at a few points, by which to recognise it whatever its class."""
    theta = prior.points(32).double()
    return {"theta": theta, "log_prob": prior.log_prob(theta), "z": prior.encode(theta)}


def _close(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and torch.allclose(found, expected, rtol=1e-3, atol=1e-3)


def _stored(values: Tensor) -> bool:
    """Whether the file holds each of a tensor's numbers, and not one number repeated."""
    return values.nbytes <= values.untyped_storage().nbytes()


def _shapes(part: Resemblance | Success | Proposal | Vicinity) -> list[tuple[int, ...]]:
    return [tuple(values.shape) for values in vars(part).values()]


def _require(consistent: bool) -> None:
    if not consistent:
        raise ValueError("The posterior's sizes disagree.")


def describe(part: Any) -> Any:
    """A distribution as plain data. Raises `LookupError` for a class that is not among `ARGUMENTS`."""
    if isinstance(part, list):
        return [describe(each) for each in part]
    if isinstance(part, Tensor):
        # A view would be saved with all of the storage behind it.
        return part.detach().cpu().clone(memory_format=torch.contiguous_format)
    if not isinstance(part, Distribution | Transform):
        return part
    name = type(part).__name__
    if type(part) is not getattr(distributions, name, None):
        raise LookupError(name)
    return {"name": name, "arguments": [describe(getattr(part, key)) for key in ARGUMENTS[name]]}


def rebuild(data: Any) -> Any:
    """The inverse of `describe`."""
    if isinstance(data, list):
        return [rebuild(each) for each in data]
    if not isinstance(data, dict):
        return data
    if data["name"] not in ARGUMENTS:
        raise unknown("prior", data["name"], ARGUMENTS)
    return getattr(distributions, data["name"])(*rebuild(data["arguments"]))


def check_sizes(data: Any, d: int) -> None:
    """Raise `ValueError` for a description that is larger than a prior over `d` parameters can be.

    A tensor may repeat one stored number, and a distribution broadcasts its arguments, so a few bytes can
    describe gigabytes. The most that a real prior repeats is one covariance for each stored mean.
    """
    parts = list(islice(_parts(data), PARTS_PER_PARAMETER * d + 1))
    if len(parts) > PARTS_PER_PARAMETER * d:
        raise ValueError(f"The prior has too many parts for {d} parameters.")
    tensors = [part for part in parts if isinstance(part, Tensor)]
    stored = sum(each.untyped_storage().nbytes() // each.element_size() for each in tensors)
    sizes = [each.numel() for each in tensors]
    for part in parts:
        if isinstance(part, dict) and part["name"] in ARGUMENTS:
            shapes = [
                value.shape[:-1] if key == "covariance_matrix" else value.shape
                for key, value in zip(ARGUMENTS[part["name"]], part["arguments"], strict=True)
                if isinstance(value, Tensor)
            ]
            sizes.append(torch.broadcast_shapes(*shapes).numel())
    if max(sizes, default=0) > d * max(stored, d):
        raise ValueError(f"The prior is too large for {d} parameters.")


def _parts(data: Any) -> Iterator[Any]:
    yield data
    if isinstance(data, dict):
        yield from _parts(data["arguments"])
    elif isinstance(data, list):
        for each in data:
            yield from _parts(each)
