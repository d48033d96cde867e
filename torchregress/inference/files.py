"""The file of a fitted posterior: a model's file, with what inference adds to it."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from torchregress._utils.errors import InputError
from torchregress.distributions.priors import Prior
from torchregress.inference.descriptions import check_sizes, describe, rebuild
from torchregress.inference.failures import Success
from torchregress.inference.resemblance import Resemblance
from torchregress.inference.summaries import Summaries
from torchregress.model import Model
from torchregress.model.migrations import upgrade_posterior
from torchregress.model.storage import load_model, read_tensors, write_tensors

Priors = Distribution | Sequence[Distribution]


@dataclass(frozen=True)
class Fitted:
    """All that a fit learns."""

    method: str
    prior: Prior
    summaries: Summaries
    model: Model
    resemblance: Resemblance | None
    success: Success | None
    facts: dict[str, Any]


def write(path: str | os.PathLike[str], fitted: Fitted) -> None:
    """Write plain data and tensors, atomically."""
    own = {
        "method": fitted.method,
        "facts": fitted.facts,
        "d": fitted.prior.d,
        "stretch": fitted.prior.stretch,
        "probe": _probe(fitted.prior),
        "shape": fitted.summaries.shape,
        "embedded": fitted.summaries.embedding is not None,
        "summaries": dict(fitted.summaries.state_dict()),
        "resemblance": fitted.resemblance and vars(fitted.resemblance),
        "success": fitted.success and vars(fitted.success),
    }
    with suppress(LookupError):
        own["prior"] = describe([factor.distribution for factor in fitted.prior.factors])
    state = dict(fitted.model.state_dict())
    write_tensors(path, "model", {"spec": fitted.model.spec, "state": state, "posterior": own})


def read(
    path: str | os.PathLike[str], given: Priors | None, embedding: nn.Module | None
) -> tuple[Priors, Fitted]:
    """The prior as a user would give it, and what `write` wrote. Sizes are checked before parts are built."""
    model, saved = load_model(path), read_tensors(path, "model")
    if "posterior" not in saved:
        raise InputError(f"{path} holds a regression model. Open it with torchregress.load.")
    try:
        own = saved["posterior"]
        working_d = _check_sizes(own, model)
        if saved["version"] < 2:
            upgrade_posterior(own)
        given, prior = _read_prior(path, own, given)
        _require(prior.working_d == working_d)
        resemblance = own["resemblance"] and Resemblance(**own["resemblance"])
        success = own["success"] and Success(**own["success"])
        _require(not resemblance or _shapes(resemblance) == resemblance.shapes(math.prod(own["shape"])))
        _require(not success or _shapes(success) == success.shapes(working_d))
        summaries = _read_summaries(path, own, embedding)
        return given, Fitted(own["method"], prior, summaries, model, resemblance, success, own["facts"])
    except InputError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"The settings and weights in {path} do not make a posterior. Restore the file, or train again."
        ) from error


def _check_sizes(own: dict[str, Any], model: Model) -> int:
    """Hold the declared sizes to those of the network. Returns its number of working coordinates."""
    sizes = len(model.encoder.readings), len(model.targets)
    working_d, size = sizes if own["method"] == "nle" else sizes[::-1]
    # A simplex has one parameter more than it has working coordinates.
    _require(working_d <= own["d"] <= 2 * working_d)
    check_sizes(own.get("prior", []), own["d"])
    for group in ("probe", "resemblance", "success"):
        _require(all(map(_stored, (own.get(group) or {}).values())))
    varies = own["summaries"]["varies"]
    _require(_stored(varies) and varies.ndim == 1 and varies.sum() == size)
    _require(all(type(length) is int for length in own["shape"]))
    _require(own["embedded"] or math.prod(own["shape"]) == len(varies))
    return working_d


def _read_prior(
    path: str | os.PathLike[str], own: dict[str, Any], given: Priors | None
) -> tuple[Priors, Prior]:
    if given is None:
        if "prior" not in own:
            raise InputError(f"{path} was trained with a prior of your own class. Pass it again as prior=.")
        return _rebuilt(own)
    prior = Prior(given, own["stretch"])
    if prior.d != own["d"]:
        raise InputError(f"The prior has {prior.d} parameters, but {path} has {own['d']}.")
    if probe := own["probe"] or ("prior" in own and _probe(_rebuilt(own)[1])):
        if own["method"] == "npe" and not _close(prior.log_prob(probe["theta"]), probe["log_prob"]):
            raise InputError(
                f"{path} was trained with another prior, which npe cannot change. Pass that one."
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
    if own["embedded"] != (embedding is not None):
        raise InputError(
            f"{path} was trained with{'' if own['embedded'] else 'out'} an embedding. Load it so too."
        )
    summaries = Summaries(own["shape"], len(own["summaries"]["varies"]), embedding)
    try:
        summaries.load_state_dict(own["summaries"])
    except RuntimeError as error:
        if embedding is None:
            raise
        raise InputError(f"The embedding is not like the one in {path}. {error}") from None
    return summaries


def _probe(prior: Prior) -> dict[str, Tensor]:
    """A prior's values at a few points, by which to recognise it whatever its class."""
    theta = prior.points(32).double()
    return {"theta": theta, "log_prob": prior.log_prob(theta), "z": prior.encode(theta)}


def _close(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and torch.allclose(found, expected, rtol=1e-3, atol=1e-3)


def _stored(values: Tensor) -> bool:
    """Whether the file holds each of a tensor's numbers, and not one number repeated."""
    return values.nbytes <= values.untyped_storage().nbytes()


def _shapes(part: Resemblance | Success) -> list[tuple[int, ...]]:
    return [tuple(values.shape) for values in vars(part).values()]


def _require(consistent: bool) -> None:
    if not consistent:
        raise ValueError("The posterior's sizes disagree.")
