"""What a loss makes of a network's outputs: a law, quantiles or a point."""

import math
from dataclasses import dataclass

from torch import Tensor

from torchregress.distributions.law import Law


@dataclass(frozen=True)
class Point:
    """One value for each row and target.

    Attributes:
        value: Shape (n, d).
        scale: A typical error, which makes the targets' residuals comparable. It broadcasts to (n, d).
        low, high: The ends of each target's support, as floats or (d,).
    """

    value: Tensor
    scale: Tensor | float = 1.0
    low: Tensor | float = -math.inf
    high: Tensor | float = math.inf


@dataclass(frozen=True)
class Quantiles:
    """Quantiles (or expectiles) that never cross.

    Attributes:
        levels: Ascending, in (0, 1).
        values: Shape (n, levels, d).
        scale, low, high: As for `Point`.
    """

    levels: tuple[float, ...]
    values: Tensor
    scale: Tensor | float = 1.0
    low: Tensor | float = -math.inf
    high: Tensor | float = math.inf


Prediction = Law | Quantiles | Point
