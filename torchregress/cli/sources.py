"""The rows that a `dataset` config describes."""

import pyarrow as pa

from torchregress._utils.errors import InputError, require_known
from torchregress._utils.registry import registered
from torchregress.data.streaming import Remainder, read_rows, read_whole
from torchregress.data.synthetic import SyntheticData
from torchregress.methods.config import Spec
from torchregress.model import construct
from torchregress.tables import SETTINGS, Layout, Roles, Rows


def load_rows(dataset: Spec, seed: int) -> Rows:
    """Read the whole table, or draw from the design."""
    if "design" in dataset:
        return design(dataset).rows(seed)
    return read_whole(str(dataset["path"]), _roles(dataset), Layout.of(dataset))


def open_rows(spec: Spec) -> tuple[Rows, Remainder | None]:
    """Like `load_rows`, but of a Parquet file too large for memory, a sample and the remainder."""
    dataset, seed = spec["dataset"], spec["seed"]
    if "design" in dataset:
        return load_rows(dataset, seed), None
    opened = read_rows(
        str(dataset["path"]), _roles(dataset), spec["trainer"]["rows_in_memory"], seed, Layout.of(dataset)
    )
    # Arrow would keep what reading took, which is several times the table.
    pa.default_memory_pool().release_unused()
    return opened


def design(dataset: Spec) -> SyntheticData:
    """The design of a synthetic data set."""
    arguments = {key: value for key, value in dataset.items() if key != "design"}
    return construct("design", registered(SyntheticData), arguments | {"name": dataset["design"]}, {})


def _roles(dataset: Spec) -> Roles:
    if dataset["path"] is None:
        raise InputError("Say which file to read, as in dataset.path=houses.csv.")
    roles = {role: names for role, names in dataset.items() if role not in ("name", "path", *SETTINGS)}
    require_known("role", roles, vars(Roles()))
    return Roles(**roles)
