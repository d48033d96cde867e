"""Images of a spot. The targets are the place of its source, which may lie on either side of it."""

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

PIXELS = 12
MILLIMETRES_PER_PIXEL = 10


def draw(n: int, seed: int) -> tuple[Tensor, Tensor]:
    """Images (n, 1, 12, 12), and their sources' two coordinates in millimetres, (n, 2)."""
    generator = torch.Generator().manual_seed(seed)
    centres = 3 + 6 * torch.rand(n, 2, generator=generator)
    down, across = (-((torch.arange(PIXELS) - centres[..., None]) ** 2) / 4).exp().unbind(1)
    images = down[:, None, :, None] * across[:, None, None, :]
    images += 0.05 * torch.randn(images.shape, generator=generator)
    sides = 2 * torch.randint(2, (n, 1), generator=generator) - 1
    sources = centres + sides * torch.tensor([1.0, -1.0]) + 0.15 * torch.randn(n, 2, generator=generator)
    return images, MILLIMETRES_PER_PIXEL * sources


class Spots(LightningDataModule):
    """Batches (x, y). The command line needs only `train_dataloader`, and would carve the others from it."""

    def __init__(self, n_train: int = 2400, batch_size: int = 64) -> None:
        super().__init__()
        self.n_train, self.batch_size = n_train, batch_size

    def train_dataloader(self) -> DataLoader:
        return DataLoader(TensorDataset(*draw(self.n_train, seed=0)), self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(TensorDataset(*draw(300, seed=1)), self.batch_size)

    def calibration_dataloader(self) -> DataLoader:
        return DataLoader(TensorDataset(*draw(500, seed=2)), self.batch_size)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(TensorDataset(*draw(1000, seed=3)), self.batch_size)
