"""A prior as plain data and tensors, which a file can hold."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, Transform

from torchregress._utils.errors import unknown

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
