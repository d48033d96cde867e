"""Upgrades of the data in a saved model, from each format version to the next."""

from typing import Any

import torch
from torch import Tensor

from torchregress.model.table import directions
from torchregress.tables import Encoder

_METHOD_KEYS = ("name", "loss", "region", "members", "bend")
_TRAINER_DEFAULTS = {
    "max_epochs": None, "batch_size": None, "learning_rate": 0.01, "weight_decay": 0.8,
    "validation_fraction": 0.1, "folds": 4, "precision": "32-true", "threads": 1,
}  # fmt: skip
"""The settings of format 1 that bear on a fit, with their defaults then."""

_CALIBRATIONS = {
    "auto": "auto", "none": "none", "CQR": "cqr", "CTI": "cti", "EllipsoidConformal": "ellipsoid",
    "JointBox": "joint_box", "SLSConformal": "sls", "SplitConformal": "split_conformal",
    "PITRecalibration": "pit", "VarianceScaling": "variance_scaling",
}  # fmt: skip


def upgrade(saved: dict[str, Any]) -> dict[str, Any]:
    """The contents of a model file of any released version, as this release writes them."""
    if saved["version"] >= 2:
        return saved
    spec, data = saved["spec"], saved["spec"]["data"]
    encoder_state = _upgrade_encoder(data["encoder"])
    encoder = Encoder.from_state(encoder_state)
    # Checksums were kept only where rows did not recur.
    fingerprints = data.get("fingerprints") and data["fingerprints"] | {"recurrence": 0.0}
    schema = {"targets": data["targets"], "n_features": encoder.n_outputs, "continuous": encoder.continuous}
    return {key: value for key, value in saved.items() if key != "spec"} | {
        "method": _upgrade_method(spec, encoder),
        "schema": schema | {"roles": data.get("given", [])},
        "metadata": _upgrade_metadata(spec),
        "table": {"encoder": encoder_state, "fingerprints": fingerprints},
        "state": _upgrade_state(saved["state"], spec, encoder),
    }


def _upgrade_encoder(encoder: dict[str, Any]) -> dict[str, Any]:
    # It took every time for UTC or converted it to that, and any of its numbers may have been a duration.
    return encoder | {
        "clocks": {name: {"zone": None, "offsets": [0.0], "strict": False} for name in encoder["cycles"]},
        "durations": [name for name in encoder["numbers"] if name not in encoder["cycles"]],
        "spellings": {},
    }


def _upgrade_method(spec: dict[str, Any], encoder: Encoder) -> dict[str, Any]:
    method, calibration, constraint = spec["method"], spec["calibration"], spec["constraint"]
    backbone = dict(spec["backbone"])
    if "increasing" in backbone:
        backbone["signs"] = directions(encoder, backbone.pop("increasing"), backbone.pop("decreasing"))
    region = method["region"] if calibration["name"] in ("auto", "none") else calibration
    return {
        "name": method["name"],
        "loss": _part(method | {"name": method["loss"]}, *_METHOD_KEYS),
        "backbone": _part(backbone),
        "calibrator": _part(region, "mondrian", "law"),
        "recalibration": _part({"name": calibration["law"]}) if calibration.get("law") else None,
        "constraint": {key: constraint.get(key) for key in ("low", "high", "total")}
        | {
            "spectral_norm": constraint.get("spectral_norm") or None,
            "inferred": constraint["name"] == "none",
        },
        "members": method["members"],
        "bend": method["bend"],
        "calibrate": calibration["name"] != "none",
        "by_group": calibration["mondrian"],
    } | {key: spec[key] for key in ("coverage", "point", "seed")}


def _part(config: dict[str, Any], *others: str) -> dict[str, Any]:
    arguments = {key: value for key, value in config.items() if key not in ("name", *others)}
    return {"name": config["name"], "arguments": arguments, "own": False}


def _upgrade_metadata(spec: dict[str, Any]) -> dict[str, Any]:
    """Format 1 recorded no options, so they are the model's settings, with what training chose."""
    data, dataset, trainer = spec["data"], spec["dataset"], spec["trainer"]
    calibration = spec["calibration"]
    choice = _CALIBRATIONS.get(calibration.get("law") or calibration["name"], calibration)
    options = {"backbone": spec["backbone"]["name"].lower(), "constraint": spec["constraint"]["name"]}
    options["calibration"] = choice
    for group in ("method", "backbone", "constraint", "calibration"):
        options |= {f"{group}.{key}": value for key, value in spec[group].items() if key != "name"}
    options |= {
        f"trainer.{key}": trainer[key] for key, usual in _TRAINER_DEFAULTS.items() if trainer[key] != usual
    }
    return {
        "options": options | {"point": spec["point"]},
        "dataset": dataset | data.get("roles", {}),
        "flat": data.get("flat", len(data["targets"]) == 1),
        "named": data.get("named", "design" not in dataset),
        "posterior": data.get("posterior", False),
    }


def _upgrade_state(old: dict[str, Tensor], spec: dict[str, Any], encoder: Encoder) -> dict[str, Tensor]:
    """Limits on the outputs and the targets' range need the training rows, so those stay open."""
    state = {name.replace("units.", "scaler."): value for name, value in old.items()}
    for name in [name for name in state if name.endswith("scaler.knee")]:
        state[name.replace("knee", "power")] = torch.zeros_like(state[name])
    for name, like in (("backbone.limits", state["backbone.gain"]), ("limits.seen", state["scaler.centre"])):
        state[name] = torch.stack([torch.full_like(like, end) for end in (-torch.inf, torch.inf)])
    state["limits.confines"] = torch.tensor(False)
    state["limits.widest"] = torch.full_like(state["scaler.centre"], torch.inf)
    applied = spec["constraint"]["name"] == "none" and not encoder.linear
    limits = spec["data"].get("limits") if applied else None
    for name in ("non_negative", "whole"):
        state[f"limits.{name}"] = torch.tensor(
            limits[name] if limits else len(state["scaler.centre"]) * [False]
        )
    return state
