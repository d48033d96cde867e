"""Calibrations inside Lightning's checkpoints."""

import copy
import hashlib
import os
import pickle
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchregress._utils.errors import InputError
from torchregress._utils.registry import lookup
from torchregress.calibration import Calibrator

State = Mapping[str, Any]

_KEY = "torchregress_calibrations"


def digest(state: State) -> str:
    """A hash of the tensors of a state dict."""
    hashed = hashlib.sha256()
    for name in sorted(state):
        if isinstance(value := state[name], Tensor):
            hashed.update(
                value.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
            )
    return hashed.hexdigest()


def borrowed(calibrator: Calibrator) -> dict[str, nn.Module]:
    """The networks that a calibrator scores with but leaves out of its state, such as an `SLSLoss`."""
    return {name: value for name, value in vars(calibrator).items() if isinstance(value, nn.Module)}


def store(checkpoint: dict[str, Any], calibrator: Calibrator, name: str, weights: str) -> None:
    """Add a calibration to a checkpoint, with the `digest` of the weights that it belongs to."""
    saved = {
        "class": type(calibrator).__name__,
        "state": calibrator.state_dict(),
        "weights": weights,
        "borrowed": {key: network.state_dict() for key, network in borrowed(calibrator).items()},
    }
    checkpoint.setdefault(_KEY, {})[name] = copy.deepcopy(saved)


def read(path: str | os.PathLike[str], weights_only: bool) -> State:
    """A checkpoint on the CPU. With `weights_only`, an inert object stands in for each of another class."""
    if not weights_only:
        return torch.load(path, map_location="cpu", weights_only=False)
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_Skipped, name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{path} is no checkpoint, or it holds objects that cannot be skipped. "
            "If you trust the file, pass weights_only=False."
        ) from error


def restore(checkpoint: State, calibrator: Calibrator | None, name: str, source: str) -> Calibrator:
    """The calibrator that `store` added, once the weights are known to be its own.

    Args:
        source: What messages call the checkpoint.
    """
    saved = checkpoint.get(_KEY, {}).get(name)
    if saved is None:
        raise InputError(
            f"{source} holds no calibration named {name!r}; save_weights_only=True saves none. "
            "Load its weights, then call the callback's calibrate(module)."
        )
    if saved["weights"] != digest(checkpoint["state_dict"]):
        raise InputError(
            f"The weights in {source} were changed after it was calibrated. "
            "Load them, then call the callback's calibrate(module)."
        )
    calibrator = _built(saved["class"]) if calibrator is None else calibrator
    if type(calibrator).__name__ != saved["class"]:
        raise InputError(f"{source} holds a {saved['class']}, not a {type(calibrator).__name__}.")
    for key, network in borrowed(calibrator).items():
        state = saved.get("borrowed", {}).get(key) or _state_within(checkpoint["state_dict"], network)
        vars(calibrator)[key] = _with_state(network, state)
    calibrator.load_state_dict(saved["state"])
    return calibrator


class _Skipped:
    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _built(kind: str) -> Calibrator:
    source = lookup(kind, Calibrator, "calibrator")
    try:
        return source()
    except TypeError as error:
        raise InputError(f"A {kind} takes arguments. Build one and pass it to load.") from error


def _state_within(weights: State, network: nn.Module) -> State:
    """A network's part of a module's weights, which is the only copy in a checkpoint of release 0.1.0."""
    own = network.state_dict()
    longest = max(own, key=len, default="")
    prefixes = [name.removesuffix(longest) for name in weights if own and name.endswith(longest)]
    parts = [
        {name: weights[prefix + name] for name in own if prefix + name in weights} for prefix in prefixes
    ]
    if not parts or digest(own) in map(digest, parts):
        return own
    if len(set(map(digest, parts))) > 1:
        raise InputError(
            f"The checkpoint has several of {type(network).__name__}. Load the module, and build the "
            "calibrator on the one that it was calibrated with."
        )
    return parts[0]


def _with_state(network: nn.Module, state: State) -> nn.Module:
    """The network if it has this state, or else a copy that does: the original may be part of a module."""
    if digest(network.state_dict()) == digest(state):
        return network
    network = copy.deepcopy(network)
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(
            f"The checkpoint's {type(network).__name__} has another shape. Build it with the arguments that "
            "it had in training."
        ) from error
    return network
