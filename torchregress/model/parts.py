"""From a spec's names and arguments to a loss, a backbone and calibrators."""

import inspect
from collections.abc import Mapping
from typing import Any

from torchregress._utils.errors import require_known, unknown
from torchregress._utils.registry import registered
from torchregress.backbones import Backbone, cap_spectral_norms, directions
from torchregress.losses import Loss
from torchregress.losses.point import PointLoss
from torchregress.model.config import Spec
from torchregress.tables import Encoder

_METHOD_KEYS = ("name", "loss", "region", "members", "bend", "point_masses")
"""The keys of a method's config that are not arguments of its loss."""


def construct(kind: str, registry: Mapping[str, Any], config: Spec, known: Spec) -> Any:
    """Call the class that `config` names with its other entries, and with those of `known` that it takes."""
    arguments = dict(config)
    if (name := arguments.pop("name")) not in registry:
        raise unknown(kind, name, registry)
    accepted = inspect.signature(registry[name]).parameters
    arguments = {key: value for key, value in arguments.items() if value is not None}
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
        require_known(f"argument of {name}", arguments, accepted)
    return registry[name](**{key: known[key] for key in known.keys() & accepted.keys()} | arguments)


def build_loss(spec: Spec, p: int, d: int) -> Loss:
    """The loss of a spec's method, for `p` encoded features and `d` targets."""
    method, coverage = spec["method"], spec["coverage"]
    arguments = {key: value for key, value in method.items() if key not in _METHOD_KEYS}
    levels = sorted({0.25, 0.5, 0.75, *box_levels(coverage, d)})
    known = {"p": p, "d": d, "members": method["members"], "coverage": coverage}
    known |= {"quantiles": levels, "expectiles": levels}
    return construct("loss", registered(Loss), arguments | {"name": method["loss"]}, known)


def build_backbone(spec: Spec, encoder: Encoder, loss: Loss, d: int) -> Backbone:
    """The network that gives `loss` its outputs."""
    config = dict(spec["backbone"])
    known = {"p": encoder.n_outputs, "members": spec["method"]["members"], "continuous": encoder.continuous}
    known |= {"outputs": loss.n_outputs(d), "locations": loss.n_locations(d)}
    if "increasing" in config:
        known["signs"] = directions(encoder, config.pop("increasing"), config.pop("decreasing"))
    backbone = construct("backbone", registered(Backbone), config, known)
    if (cap := spec["constraint"].get("spectral_norm")) not in (None, False):
        cap_spectral_norms(backbone, cap)
    return backbone


def region_config(spec: Spec) -> Spec:
    """The name and arguments of the calibrator that makes the regions."""
    chosen = {key: value for key, value in spec["calibration"].items() if key not in ("mondrian", "law")}
    chosen = spec["method"]["region"] if chosen["name"] in ("auto", "none") else chosen
    if chosen["name"] == "SLSConformal" and spec.get("data", {}).get("point_masses"):
        # Ellipsoids cannot hold a point mass alone, so the super-level set is taken from the density itself.
        return {"name": "CTI", "per_row": True}
    return chosen


def box_levels(coverage: float, d: int) -> list[float]:
    """The two quantile levels that give `d` independent targets a joint coverage.

    Examples:
        >>> box_levels(0.9, 1), box_levels(0.81, 2)
        ([0.05, 0.95], [0.05, 0.95])
    """
    tail = (1 - coverage ** (1 / d)) / 2
    return [round(tail, 15), round(1 - tail, 15)]


def has_law(loss: Loss) -> bool:
    """Whether the loss predicts a distribution, rather than a point or quantiles."""
    return not isinstance(loss, PointLoss) and type(loss).predict is not Loss.predict
