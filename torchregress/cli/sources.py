"""The data that a `dataset` config describes: a table, a synthetic design, or a data module."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
from lightning.pytorch import LightningDataModule

from torchregress._utils.errors import InputError, require_known
from torchregress._utils.registry import lookup
from torchregress.data.streaming import Remainder, read_rows
from torchregress.data.synthetic import SyntheticData
from torchregress.methods.building import build_part
from torchregress.methods.config import Config, PartConfig
from torchregress.model import Part
from torchregress.tables import SETTINGS, Layout, Roles, Rows


def is_table(dataset: Mapping[str, Any]) -> bool:
    return not dataset.keys() & {"design", "_target_"}


def open_data(config: Config) -> tuple[Rows | LightningDataModule, Remainder | None]:
    """A run's rows or data module. Of a Parquet file too large for memory, a sample and the remainder."""
    dataset, limit = config.dataset, config.trainer.rows_in_memory
    if is_table(dataset):
        roles, layout = _roles(dataset), Layout.of(dict(dataset))
        opened = read_rows(str(dataset["path"]), roles, limit, config.seed, layout)
        # Arrow would keep what reading took, which is several times the table.
        pa.default_memory_pool().release_unused()
        return opened
    if limit is not None:
        raise InputError("trainer.rows_in_memory has an effect only on a table in Parquet. Leave it out.")
    source = _source(dataset)
    return source.rows(config.seed) if isinstance(source, SyntheticData) else source, None


def design(dataset: Mapping[str, Any]) -> SyntheticData:
    """The design of a synthetic data set."""
    if not isinstance(source := _source(dataset), SyntheticData):
        raise InputError(f"A synthetic design is needed here, which {type(source).__name__} is not.")
    return source


def _source(dataset: Mapping[str, Any]) -> SyntheticData | LightningDataModule:
    if "_target_" in dataset:
        part = build_part(PartConfig.parse(dataset, "dataset"), SyntheticData, "data set")
    else:
        arguments = {key: value for key, value in dataset.items() if key not in ("name", "design")}
        part = Part(lookup(dataset["design"], SyntheticData, "design"), arguments)
    source = part.build(**{key: dataset[key] for key in dataset.keys() & {"name"}})
    if not isinstance(source, SyntheticData | LightningDataModule):
        raise InputError(
            f"A data set must be a LightningDataModule of lightning.pytorch or a SyntheticData, "
            f"but {part.name} gives a {type(source).__name__}."
        )
    return source


def _roles(dataset: Mapping[str, Any]) -> Roles:
    if dataset.get("path") is None:
        raise InputError("Say which file to read, as in dataset.path=houses.csv.")
    roles = {role: names for role, names in dataset.items() if role not in ("name", "path", *SETTINGS)}
    require_known("role", roles, vars(Roles()))
    return Roles(**roles)
