"""Rows, split and batched for Lightning."""

from typing import TYPE_CHECKING

from torchregress._utils.exports import lazy

if TYPE_CHECKING:
    from torchregress.data.batches import Batches
    from torchregress.data.module import RegressionDataModule

__all__ = ["Batches", "RegressionDataModule"]
__getattr__ = lazy(__name__, {"batches": ["Batches"], "module": ["RegressionDataModule"]})
