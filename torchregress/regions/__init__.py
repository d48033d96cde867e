"""Prediction regions: membership, true volume, bounds and uniform draws."""

from torchregress.regions.base import Region
from torchregress.regions.box import Box, Intervals
from torchregress.regions.level_set import LevelSet
from torchregress.regions.union import Union

__all__ = ["Box", "Intervals", "LevelSet", "Region", "Union"]
