"""Upgrades of the data in a saved model, from each format version to the next."""

from typing import Any

from torchregress.migrations.network import upgrade_network
from torchregress.migrations.tables import upgrade_tables


def upgrade(saved: dict[str, Any]) -> dict[str, Any]:
    """The contents of a model file of any released version, as this release writes them."""
    if saved["version"] < 2:
        upgrade_tables(saved["spec"])
        upgrade_network(saved["state"])
    return saved
