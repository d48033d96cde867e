"""`model.pt` and `checkpoint.pt`: self-contained files of plain data and tensors."""

import io
import math
import os
import warnings
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchregress._utils.configs import imports
from torchregress._utils.errors import InputError
from torchregress._utils.files import atomic
from torchregress.model.cross import MAX_FOLDS, CrossModel
from torchregress.model.embedding import Embedding, input_facts
from torchregress.model.forecast import ForecastModel
from torchregress.model.method import Method, is_plain
from torchregress.model.migrations import upgrade
from torchregress.model.model import Model, seeded
from torchregress.model.predictor import Schema
from torchregress.model.table import TableModel
from torchregress.tables import Encoder

FORMAT_VERSION = 2

_FORMATS = {"model": "torchregress", "checkpoint": "torchregress checkpoint", "rounds": "torchregress rounds"}


def save_model(model: Model, path: str | os.PathLike[str], **more: Any) -> None:
    """Write the model's description, weights and calibration, and any `more` entries, atomically."""
    state = {name: value.cpu() for name, value in model.state_dict().items()}
    write_tensors(path, "model", model.description() | {"state": state} | more)


def load_model(path: str | os.PathLike[str], **own: Any) -> Model:
    """Read a model onto the CPU. Nothing in the file is imported or run.

    Args:
        own: The user's own `backbone`, `loss` or `calibrator`, if the model has one: an instance or a class.
    """
    if Path(path).is_dir():
        raise InputError(f"{path} is a folder. A run's model is its model.pt.")
    saved = read_tensors(path, "model")
    try:
        saved = upgrade(saved)
        model = rebuild(saved, saved["state"], **own)
        model.load_state_dict(saved["state"])
    except InputError as error:
        raise InputError(f"Cannot open {path}. {error}") from error
    except (AttributeError, LookupError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        if given := [role for role, part in own.items() if part is not None]:
            raise InputError(
                f"The weights in {path} do not fit the {' or the '.join(given)} that you gave. "
                f"Make it as for training. {error}"
            ) from error
        raise InputError(
            f"The settings and weights in {path} do not make a model. Restore the file, or train again."
        ) from error
    return model


def rebuild(
    description: Mapping[str, Any],
    state: Mapping[str, Tensor],
    embedding: Embedding | None = None,
    **own: Any,
) -> Model:
    """The untrained model of a `Model.description`, provided that `state` is large enough to fill it."""
    method, schema = Method.from_state(description["method"], **own), Schema(**description["schema"])
    if schema.input_shape is not None and embedding is None:
        with seeded(method.seed):
            embedding = Embedding.of(method, **input_facts(schema.input_shape))
    with _Budget(state):
        model = Model.build(method, schema, embedding and embedding.resize(schema.n_features))
    model.metadata = dict(description["metadata"])
    if options := model.metadata.get("options"):
        model.metadata["options"] = saved_options(options)
    if (table := description.get("table")) is None:
        return model
    model = TableModel.of(
        model, table["encoder"] and Encoder.from_state(table["encoder"]), table["fingerprints"]
    )
    if folds := description.get("folds"):
        if len(folds) > MAX_FOLDS or any("folds" in fold for fold in folds):
            raise ValueError("A model has a few folds, and they have none.")
        parts = [rebuild(fold, _within(state, f"folds.{k}."), **own) for k, fold in enumerate(folds)]
        return CrossModel.around(model, cast(list[TableModel], parts))
    forecast = description.get("forecast")
    return model if forecast is None else ForecastModel.from_description(model, forecast)


def _within(state: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name: value for name, value in state.items() if name.startswith(prefix)}


def saved_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those options that a model's file may keep. A class that it named would be imported by a later fit."""
    plain = {key: value.tolist() if hasattr(value, "tolist") else value for key, value in options.items()}
    return {
        key: value
        for key, value in plain.items()
        if is_plain(value) and not imports(key, value) and key != "config_dir"
    }


def write_tensors(path: str | os.PathLike[str], kind: str, content: dict[str, Any]) -> None:
    """Write a "model" or a "checkpoint", whole or not at all."""
    # Writing straight to a full disk, torch would hide the OSError behind one of its own.
    buffer = io.BytesIO()
    torch.save(content | {"format": _FORMATS[kind], "version": FORMAT_VERSION}, buffer)
    with atomic(path) as scratch:
        scratch.write_bytes(buffer.getvalue())


def read_tensors(path: str | os.PathLike[str], kind: str) -> dict[str, Any]:
    """What `write_tensors` wrote, on the CPU. A damaged, foreign or newer file is refused."""
    foreign = InputError(f"{path} is not a torchregress {kind}. Give the {kind}.pt that a run wrote.")
    with open(path, "rb") as file:
        if not b"PK".startswith(file.read(2)):
            raise foreign
        if not _intact(file):
            raise InputError(f"{path} is truncated or damaged. Restore it from a copy, or train again.")
        file.seek(0)
        try:
            with warnings.catch_warnings(action="ignore"):
                saved = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:
            # Not chained, since torch's message suggests loading the file unsafely.
            raise foreign from None
    if not isinstance(saved, dict) or type(saved.get("version")) is not int:
        raise foreign
    if kind == "model" and saved.get("format") == _FORMATS["checkpoint"]:
        raise InputError(f"{path} is the checkpoint of an unfinished run. Finish it with resume=FOLDER.")
    if saved.get("format") != _FORMATS[kind]:
        raise foreign
    if saved["version"] > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {saved['version']}, newer than this release's {FORMAT_VERSION}. "
            "Upgrade torchregress to open it."
        )
    return saved


def _intact(file: io.BufferedReader) -> bool:
    """torch writes a zip archive with checksums, but loads changed weights without looking at them."""
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.testzip() is None
    except Exception:
        # Which error a damaged archive raises depends on the byte that changed.
        return False


class _Budget(TorchFunctionMode):
    """Stops the building of a model that its saved tensors could not fill, before the memory is taken.

    A small file can declare any width or depth. So each tensor is charged for before it is made, and so is
    each operation, which bounds the number of layers.
    """

    _SHAPED = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn, torch.arange)
    _SQUARE = (torch.eye, torch.tril_indices, torch.triu_indices)

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        # A tensor's shape may claim more than its storage holds, and tensors may share one.
        storages = (value.untyped_storage() for value in state.values())
        held = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        self.elements, self.operations = 2 * held + 2**22, 200 * len(state) + 20_000

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations -= 1
        if args and func in self._SQUARE:
            self.elements -= args[0] ** 2
        elif args and func in self._SHAPED:
            self.elements -= math.prod(args[0] if isinstance(args[0], tuple | list) else args)
        elif func is Tensor.expand:
            self.elements -= abs(math.prod(args[1] if isinstance(args[1], tuple | list) else args[1:]))
        if min(self.elements, self.operations) < 0:
            raise ValueError("The settings describe a larger model than the weights do.")
        return func(*args, **kwargs or {})
