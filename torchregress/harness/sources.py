"""The rows that a `dataset` config describes."""

from torchregress.designs import Design
from torchregress.errors import InputError
from torchregress.model import construct
from torchregress.spec import Spec
from torchregress.tables import Roles, Rows


def load_rows(dataset: Spec, seed: int) -> Rows:
    """Read the table, or draw from the design."""
    if "design" in dataset:
        return design(dataset).rows(seed)
    if dataset["path"] is None:
        raise InputError("Say which file to read, as in dataset.path=houses.csv.")
    return Roles(**{role: names for role, names in dataset.items() if role not in ("name", "path")}).read(
        str(dataset["path"])
    )


def design(dataset: Spec) -> Design:
    """The design of a synthetic data set."""
    arguments = {key: value for key, value in dataset.items() if key != "design"}
    return construct("design", Design.registry, arguments | {"name": dataset["design"]}, {})
