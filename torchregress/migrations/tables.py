"""How a model of format 1 read its table."""

from torchregress.spec import Spec


def upgrade_tables(spec: Spec) -> None:
    """Add what format 2 remembers of a table, in place, so that new rows are read as before."""
    spec["dataset"].setdefault("missing", None)
    encoder = spec["data"]["encoder"]
    # It took every time for UTC or converted it to that, and any of its numbers may have been a duration.
    encoder["clocks"] = {
        name: {"zone": None, "offsets": [0.0], "strict": False} for name in encoder["cycles"]
    }
    encoder["durations"] = [name for name in encoder["numbers"] if name not in encoder["cycles"]]
    encoder["spellings"] = {}
