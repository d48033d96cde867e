"""The fitted model: from rows in the user's units to predictions and calibrated regions."""

from torchregress.model.method import Constraint, Method, Part
from torchregress.model.model import Model
from torchregress.model.predictor import Schema

__all__ = ["Constraint", "Method", "Model", "Part", "Schema"]
