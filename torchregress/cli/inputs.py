"""What the commands on a saved model read: the model, and new rows as a table or as arrays."""

import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchregress._utils.errors import InputError, require_known
from torchregress.model import Model
from torchregress.model.forecast import ForecastModel
from torchregress.model.storage import load_model, read_tensors
from torchregress.model.table import TableModel
from torchregress.tables import (
    Encoder,
    Header,
    Layout,
    Roles,
    Rows,
    locate,
    memory_of,
    read_batches,
    respellings,
    sheet_notes,
)

ROWS_AT_ONCE = 20_000
_CELLS_AT_ONCE = 2_000_000
_ARRAYS = ("x", "y", "exposure", "groups", "time", "entry", "event", "lower", "upper")
"""The names that an .npz file may hold."""


def rows_at_once(width: int) -> int:
    """How many rows of `width` cells to hold in memory."""
    return min(ROWS_AT_ONCE, _CELLS_AT_ONCE // max(width, 1) + 1)


def load_on(path: str, device: str, own: Mapping[str, Any] | None) -> TableModel:
    """A saved model on a device. `own` has the classes of the user's own parts."""
    place = _device(device)
    model = load_model(path, **own or {})
    if model.metadata.get("posterior"):
        raise InputError(
            f"{path} holds a posterior, which can only predict. Open it with PosteriorEstimator.load."
        )
    return (model if isinstance(model, TableModel) else TableModel.of(model)).to(place)


def holds_posterior(path: str) -> bool:
    return Path(path).is_file() and "posterior" in read_tensors(path, "model")


def _device(name: str) -> torch.device:
    try:
        device = torch.device("cuda" if name == "gpu" else name)
    except RuntimeError:
        raise InputError(f"Unknown device {name!r}. Give cpu, cuda or one such as cuda:1.") from None
    try:
        torch.zeros(1, dtype=torch.float64, device=device).cpu()
    except (AssertionError, ImportError, RuntimeError, TypeError):
        # Which of them PyTorch raises depends on the kind of device and on how it was built.
        raise InputError(
            f"device={name} is not available here, or lacks the double precision that calibrated predictions "
            "need. Use device=cpu."
        ) from None
    return device


def roles_of(model: Model, columns: dict[str, Any]) -> Roles:
    """The roles of training that still matter afterwards, changed by the command's options."""
    dataset: Any = model.metadata.get("dataset", {})
    kept = ["id", "weight", "exposure", "entry", "x_error", "event", "lower", "upper", "missing"]
    if model.method.by_group:
        kept.append("group")
    if isinstance(model, ForecastModel):
        kept += ["time", "group"] if model.timeline.panel else ["time"]
    for role in {"exposure", "group"} & set(columns):
        if role not in kept or not dataset.get(role):
            raise InputError(f"This model makes no use of {role}. Leave out {role}=.")
    target: Any = dataset.get("target") if dataset.get("lower") else model.targets
    roles = Roles(**{role: dataset.get(role) for role in kept} | {"target": target} | columns)
    if "target" in columns and len(roles.target) != len(model.targets):
        raise InputError(f"target needs one column for each of {model.targets}.")
    return roles


@dataclass
class InputTable:
    """A file of new rows, which is read as the model's training table was unless it plainly differs."""

    path: str
    encoder: Encoder
    roles: Roles
    layout: Layout
    header: Header
    notes: list[str]

    @classmethod
    def open(
        cls,
        path: str,
        model: Model,
        encoder: Encoder,
        roles: Roles,
        named: list[str],
        given: Layout,
        like: Layout | None = None,
    ) -> "InputTable":
        """A file that must have the model's features and the `named` columns."""
        needed = encoder.columns + named
        usual = Layout(**Layout.of(model.metadata.get("dataset", {})).given | (like or Layout()).given)
        layout, names = locate(path, needed, given, usual, [*roles.verbatim, *encoder.categories])
        header = Header(names)
        header.require(needed)
        # Weights only serve to leave rows out, and an entry is optional, so new rows need neither.
        roles.weight = roles.weight if roles.weight and roles.weight in header else None
        roles.entry = roles.entry if roles.entry and roles.entry in header else None
        return cls(path, encoder, roles, layout, header, sheet_notes(path, layout, "sheet"))

    def batches(self, more: list[str]) -> Iterator[pd.DataFrame]:
        """The columns that the model and the roles use, and `more`."""
        encoder, roles = self.encoder, self.roles
        others = [
            name
            for name in (
                roles.weight,
                roles.exposure,
                roles.entry,
                roles.group,
                roles.time,
                *roles.x_error.values(),
            )
            if name
        ]
        size = rows_at_once(max(len(self.header.names), encoder.n_outputs))
        batches = read_batches(
            self.path,
            size,
            text=[*roles.verbatim, *encoder.categories],
            columns=[*encoder.columns, *roles.id, *roles.x_error, *others, *more],
            layout=self.layout,
            remembered=encoder.spellings,
        )
        first = next(batches)
        self.notes += respellings(encoder.spellings, memory_of(first))
        return chain([first], batches)


def read_outcomes(source: str, model: TableModel, columns: dict[str, Any], layout: Layout) -> Rows:
    """All the rows of a file that have their targets."""
    if model.encoder is None:
        refuse_table_options(columns | layout.given)
        arrays = read_arrays(source, model)
        if "y" not in arrays:
            raise InputError(f"This needs targets, which {source} lacks. Give an .npz file with x and y.")
        return array_rows(arrays.pop("x"), arrays.pop("y"), arrays)
    roles = roles_of(model, columns)
    outcomes = roles.target + roles.event + roles.lower + roles.upper
    roles.id = []
    table = InputTable.open(source, model, model.encoder, roles, outcomes, layout)
    roles.features = table.header.require(model.encoder.columns)
    rows = roles.select(pd.concat(table.batches(outcomes)), complete=True)
    if model.method.covers != "weight":
        rows.extras.pop("weight", None)
    rows.notes[:0] = table.notes
    return rows


def holds_model(path: Path) -> bool:
    with suppress(InputError):
        return "state" in read_tensors(path, "model")
    return False


def refuse_overwrite(
    output: str, inputs: list[str], replaceable: Callable[[Path], bool], option: str = "output"
) -> None:
    """Refuse an output that is an input, lies in one, or is a file that the command did not write."""
    path = Path(output)
    if path.is_dir():
        raise InputError(f"{option}={output} is a folder. Name a file.")
    for source in filter(Path.exists, map(Path, inputs)):
        # The folder that the new file would appear in, whether or not its name is now a link.
        home = path.parent.resolve()
        if source.is_dir() and any(
            folder.exists() and folder.samefile(source) for folder in (home, *home.parents)
        ):
            raise InputError(f"{option}={output} is inside the input {source}. Choose a place outside it.")
        files = source.rglob("*") if source.is_dir() else [source]
        if path.exists() and any(file.exists() and path.samefile(file) for file in files):
            raise InputError(f"{option}={output} would overwrite the input {source}. Choose another name.")
    if path.exists() and not (path.is_file() and (not path.stat().st_size or replaceable(path))):
        raise InputError(
            f"{option}={output} would overwrite a file that is not an earlier result of this command. "
            "Choose another name, or delete it first."
        )


def load_arrays(source: str) -> dict[str, np.ndarray]:
    """The arrays of an .npz file by name, or as "x" that of a .npy file, which stays on the disk."""
    try:
        loaded = np.load(source, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"x": loaded}
        with loaded:
            return dict(loaded)
    except (EOFError, ValueError, zipfile.BadZipFile):
        raise InputError(
            f"This model takes arrays, but {source} holds no array of numbers. "
            "Give a .npy file, or an .npz file with x."
        ) from None


def read_arrays(source: str, model: Model) -> dict[str, np.ndarray]:
    """Those of `load_arrays`, once they are known to suit a model."""
    arrays = load_arrays(source)
    require_known(f"array in {source},", arrays, _ARRAYS)
    x, d = arrays.get("x"), len(model.targets)
    if x is None or x.dtype.kind not in "biuf" or not x.ndim or not len(x):
        raise InputError(f"{source} needs an array x of numbers, with some rows on its first axis.")
    if (y := arrays.get("y")) is not None:
        arrays["y"] = y[:, None] if y.ndim == 1 else y
        if arrays["y"].shape != (len(x), d) or y.dtype.kind not in "biuf":
            raise InputError(f"y in {source} must be numbers of shape {len(x), d}, not {y.dtype} {y.shape}.")
    return arrays


def array_rows(x: np.ndarray, y: np.ndarray | None, roles: dict[str, np.ndarray]) -> Rows:
    """Rows whose inputs are `x`, of any shape."""
    rows = Rows.from_arrays(np.arange(len(x), dtype=float)[:, None], y, **roles)
    rows.inputs = x
    return rows


def refuse_table_options(given: Mapping[str, Any]) -> None:
    """Refuse any option about columns or layout, for a model that reads arrays."""
    if given:
        raise InputError(f"This model reads arrays, which have no {min(given)}= to give. Leave it out.")
