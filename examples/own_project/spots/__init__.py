"""A project of its own: a network, a data module and a loss."""

from spots.data import Spots, draw
from spots.loss import LaplaceLoss
from spots.network import CNN

__all__ = ["CNN", "LaplaceLoss", "Spots", "draw"]
