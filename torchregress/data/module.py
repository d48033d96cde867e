"""The data module of a table."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from torchregress._utils.batches import Batch
from torchregress._utils.errors import InputError
from torchregress.data.splits import TensorSplits
from torchregress.data.streaming import Remainder
from torchregress.model import Model
from torchregress.model.checks import require_observed
from torchregress.model.coefficients import standard_errors
from torchregress.model.table import TableModel, as_batch, fingerprints
from torchregress.tables import Encoder, Rows, linear_encoder, require_distinct_groups, split_rows
from torchregress.tables.effects import with_effects


class RegressionDataModule(TensorSplits):
    """Splits a table's rows, and fits their encoder on the training rows alone.

    Its loaders give dict batches in the user's units, so it also serves `RegressionModule.from_method` under
    a Trainer of your own.

    Args:
        rows: The table. If it has `inputs`, those stand in place of its encoded features.
        rest: The other rows of a table too large for memory, of which `rows` are a sample. They only train.
        coverage: The coverage that the calibration rows must be enough for.
        test_fraction, validation_fraction, folds, calibrate, complete, seed: As in `split_rows`.
        by_group: Whether each group gets its own threshold, and so runs through every part.
        linear: Whether to encode for a linear model, whose coefficients keep their meaning.
        base: That model's base levels, as for `backbone.base`.

    Attributes:
        encoder: What turns the features into inputs.
        calibration, test: Rows that nothing is fitted to.

    Examples:
        >>> x = torch.randn(200, 3)
        >>> data = RegressionDataModule(Rows.from_arrays(x, x.sum(1)))
        >>> data.n_training, len(data.calibration), len(data.test)
        (136, 24, 40)
    """

    def __init__(
        self,
        rows: Rows,
        rest: Remainder | None = None,
        *,
        coverage: float = 0.9,
        test_fraction: float = 0.2,
        validation_fraction: float = 0.1,
        folds: int = 1,
        calibrate: bool = True,
        complete: bool = False,
        by_group: bool = False,
        linear: bool = False,
        base: object = None,
        seed: int = 0,
    ) -> None:
        if linear and rest is not None:
            raise InputError(
                "backbone=linear solves on all rows at once, but this table is read in batches. "
                "Raise trainer.rows_in_memory, or use backbone=mlp."
            )
        if by_group:
            require_distinct_groups(rows)
        apart = replace(rows, group=None) if by_group else rows
        split = split_rows(
            apart,
            coverage=coverage,
            test_fraction=test_fraction,
            validation_fraction=validation_fraction,
            folds=folds,
            calibrate=calibrate,
            divided=by_group,
            complete=complete,
            seed=seed,
        )
        seen, self.calibration, self.test = rows[split.train], rows[split.calibration], rows[split.test]
        if seen.y is not None:
            require_observed(torch.tensor(seen.y), rows.targets)
        encode: Callable[..., Encoder] = partial(linear_encoder, base=base) if linear else Encoder.fit
        self.encoder = encode(seen.features, seen.y, **rows.timing) if rows.inputs is None else None
        if self.encoder is not None:
            self.encoder, effects = with_effects(self.encoder, seen)
        self.fingerprints = fingerprints(seen, self.encoder)
        super().__init__(as_batch(rows, self.encoder), split, rows.targets, seed)
        if self.encoder is not None:
            self.seen["x"][:, self.encoder.n_outputs - effects.shape[1] :] = torch.from_numpy(effects)
            self.encoded, self.continuous = True, self.encoder.continuous
        self._rest = None if rest is None else (rest, apart)
        if rest is not None:
            self.scratch = rest.scratch

    def remainder(self) -> Iterator[tuple[Batch, Tensor]] | None:
        if self._rest is None:
            return None
        rest, sample = self._rest
        parts = rest.trainable(sample, self.split)
        return ((as_batch(rows, self.encoder), torch.tensor(folds)) for rows, folds in parts)

    def wrap(self, model: Model) -> TableModel:
        if model.method.linear and self.encoder is not None:
            model.metadata["standard_errors"] = standard_errors(model, self.encoder, self.seen)
        streamed = {} if self._rest is None else {"rows": self.n_training}
        return TableModel.of(model, self.encoder, self.fingerprints | streamed)
