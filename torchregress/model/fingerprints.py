"""Recognising training rows, which would make a calibration far too narrow."""

import zlib

import numpy as np
import pandas as pd
from scipy.special import bdtrc

from torchregress._utils.errors import InputError
from torchregress.model.config import Spec
from torchregress.tables import Encoder, Rows, originals

_KEPT, _FEWEST_MATCHES = 256, 10
_MOST_TRAINED = 0.3
_FALSE_ALARM = 1e-6


def _checksums(rows: Rows, encoder: Encoder) -> np.ndarray:
    """One for each row that is not a copy of another."""
    assert rows.y is not None
    table = np.concatenate([encoder.transform(rows.features), rows.y], axis=1, dtype=np.float32)
    checksums = np.fromiter(map(zlib.crc32, np.ascontiguousarray(table)), np.int64)
    return checksums if pd.Index(checksums).is_unique else checksums[np.unique(originals(rows))]


def fingerprints(rows: Rows, encoder: Encoder) -> Spec:
    """A sample of the training rows that are unlike all others, copies aside, and how often such rows recur.

    Returns:
        "least", their least checksums; "rows", the number of training rows without copies; and "recurrence",
        how many times each would turn up by chance among as many new rows. With N₁ rows seen once and N₂
        seen twice, that is Good and Turing's 2 N₂ / N₁, raised by two standard errors.
    """
    checksums = _checksums(rows, encoder)
    distinct, counts = np.unique(checksums, return_counts=True)
    once, twice = distinct[counts == 1], np.sum(counts == 2) + 1
    recurrence = 2 * (twice + 2 * np.sqrt(twice)) / max(len(once), 1) if counts.max() > 1 else 0
    return {"rows": len(checksums), "least": once[:_KEPT].tolist(), "recurrence": float(recurrence)}


def require_unseen(spec: Spec, encoder: Encoder, rows: Rows) -> None:
    """Refuse rows of which a large proportion trained the model, beyond those that match by chance."""
    if not (known := spec["data"].get("fingerprints")) or rows.y is None:
        return
    checksums = _checksums(rows, encoder)
    matches = np.isin(known["least"], checksums)
    if matches.sum() < _FEWEST_MATCHES:
        return
    relative_size = len(checksums) / known["rows"]
    # Format 1 kept checksums only where rows did not recur.
    chance = -np.expm1(-known.get("recurrence", 0) * relative_size)
    if bdtrc(matches.sum() - 1, len(matches), chance) > _FALSE_ALARM:
        return
    proportion = (matches.mean() - chance) / (1 - chance) / relative_size
    if proportion > _MOST_TRAINED:
        raise InputError(
            f"About {min(proportion, 1):.0%} of these rows trained the model, so they would give intervals "
            "that are too narrow. Calibrate on new rows, or train again with the coverage that you want."
        )
