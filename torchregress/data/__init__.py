"""Rows, split and batched for Lightning."""

from torchregress.data.batches import Batches
from torchregress.data.module import RegressionDataModule

__all__ = ["Batches", "RegressionDataModule"]
