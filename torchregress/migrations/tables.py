"""How a model of format 1 read its table."""

from torchregress.spec import Spec


def upgrade_tables(spec: Spec) -> None:
    """Add what format 2 remembers of a table, in place, so that new rows are read as before."""
    spec["dataset"].setdefault("missing", None)
