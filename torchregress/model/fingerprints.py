"""Recognising training rows, which would make a calibration far too narrow."""

import zlib

import numpy as np

from torchregress.errors import InputError
from torchregress.spec import Spec
from torchregress.tables import Encoder, Rows

_KEPT, _FEWEST_MATCHES = 256, 10


def _checksums(rows: Rows, encoder: Encoder) -> np.ndarray:
    assert rows.y is not None
    table = np.concatenate([encoder.transform(rows.features), rows.y], axis=1, dtype=np.float32)
    return np.fromiter(map(zlib.crc32, np.ascontiguousarray(table)), np.int64)


def fingerprints(rows: Rows, encoder: Encoder) -> Spec:
    """The least checksums of the training rows, a sample of them. None, if new rows could match by chance."""
    distinct = np.unique(_checksums(rows, encoder))
    return {"rows": len(distinct), "least": distinct[: _KEPT * (len(distinct) > 0.9 * len(rows))].tolist()}


def require_unseen(spec: Spec, encoder: Encoder, rows: Rows) -> None:
    """Refuse rows of which a large share trained the model."""
    if not (known := spec["data"].get("fingerprints")) or rows.y is None:
        return
    matches = np.isin(known["least"], _checksums(rows, encoder))
    if matches.sum() >= _FEWEST_MATCHES and (share := matches.mean() * known["rows"] / len(rows)) > 0.3:
        raise InputError(
            f"About {min(share, 1):.0%} of these rows trained the model, so they would give intervals that "
            "are too narrow. Calibrate on new rows, or train again with the coverage that you want."
        )
