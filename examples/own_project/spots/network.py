"""The backbone: any module from a batch of inputs to features. torchregress adds the output layer."""

from torch import nn


class CNN(nn.Sequential):
    """From images (n, 1, 12, 12) to features (n, width)."""

    def __init__(self, width: int = 64) -> None:
        super().__init__(
            nn.Conv2d(1, 8, 3, stride=2, padding=1),
            nn.BatchNorm2d(8),
            nn.SiLU(),
            nn.Conv2d(8, 16, 3, stride=2, padding=1),
            nn.SiLU(),
            nn.Flatten(),
            nn.Linear(16 * 3 * 3, width),
            nn.SiLU(),
        )
