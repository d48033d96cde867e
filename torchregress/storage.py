"""`model.pt`: one self-contained file of plain data and tensors."""

import os

import torch

from torchregress.errors import InputError
from torchregress.files import atomic
from torchregress.model import Model, build

FORMAT_VERSION = 1


def save_model(model: Model, path: str | os.PathLike[str]) -> None:
    """Write the spec, the weights and their calibration, atomically."""
    state = {name: value.cpu() for name, value in model.state_dict().items()}
    with atomic(path) as scratch, scratch.open("wb") as file:
        torch.save(
            {"format": "torchregress", "version": FORMAT_VERSION, "spec": model.spec, "state": state}, file
        )


def load_model(path: str | os.PathLike[str]) -> Model:
    """Read a model onto the CPU. Nothing in the file is imported or run."""
    saved = torch.load(path, map_location="cpu", weights_only=True)
    if not isinstance(saved, dict) or saved.get("format") != "torchregress":
        raise InputError(f"{path} is not a torchregress model.")
    if saved["version"] > FORMAT_VERSION:
        raise InputError(f"{path} has format version {saved['version']}. Upgrade torchregress to open it.")
    model = build(saved["spec"])
    model.load_state_dict(saved["state"])
    return model
