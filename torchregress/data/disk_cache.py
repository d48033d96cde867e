"""Encoded rows kept on disk, so that a large table is parsed once and shuffled anew in each epoch."""

import math
import weakref
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import Self

import torch
from torch import Tensor

from torchregress._utils.batches import Batch
from torchregress.data.batches import Epochs

_BLOCK_ROWS = 64
_POOL_BYTES = 1 << 25


class DiskCache:
    """A float32 matrix in a file with no name, which vanishes however the process ends.

    Examples:
        >>> spill = DiskCache()
        >>> spill.append({"x": torch.arange(6.0).view(3, 2), "member_weight": torch.full((3, 1), 5.0)})
        >>> spill.batch(spill.read(1, 2))
        {'x': tensor([[2., 3.]]), 'member_weight': tensor([[1.]])}
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.file, self.n = TemporaryFile(dir=folder), 0  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.shapes: dict[str, torch.Size] = {}
        self.total_share = torch.zeros((), dtype=torch.float64)

    @property
    def widths(self) -> list[int]:
        return [shape.numel() for shape in self.shapes.values()]

    def append(self, rows: Batch) -> None:
        self.shapes = self.shapes or {name: value.shape[1:] for name, value in rows.items()}
        columns = [rows[name].reshape(-1, shape.numel()) for name, shape in self.shapes.items()]
        self.file.seek(4 * sum(self.widths) * self.n)
        self.file.write(torch.cat(columns, 1).numpy().data)
        self.n += len(rows["x"])
        self.total_share = self.total_share + rows["member_weight"].double().sum(0)

    def read(self, start: int, stop: int) -> Tensor:
        """Some rows of the matrix. A memory map would count every page that it touched as memory in use."""
        matrix = torch.empty(min(stop, self.n) - start, sum(self.widths), dtype=torch.float32)
        self.file.seek(4 * matrix.shape[1] * start)
        self.file.readinto(matrix.numpy().data)
        return matrix

    def batch(self, matrix: Tensor) -> Batch:
        """Rows of the matrix by name, with shares that average 1 over the whole table."""
        parts = zip(self.shapes.items(), matrix.split(self.widths, 1), strict=True)
        rows = {name: part.reshape(-1, *shape) for (name, shape), part in parts}
        mean = (self.total_share / self.n).clamp(min=1e-30)
        return rows | {"member_weight": rows["member_weight"] / mean.float()}


class CachedBatches(Epochs):
    """One pass in each epoch: short runs of rows from all over the file are pooled, and the pool shuffled."""

    def __init__(self, spill: DiskCache, batch_size: int, seed: int = 0) -> None:
        super().__init__(spill.n, batch_size, seed)
        self.spill, self.device = spill, torch.device("cpu")

    def to(self, device: torch.device) -> Self:
        self.device = device
        return self

    def __iter__(self) -> Iterator[Batch]:
        generator, width = self.generator(), sum(self.spill.widths)
        starts = torch.randperm(math.ceil(self.n / _BLOCK_ROWS), generator=generator) * _BLOCK_ROWS
        left, step = torch.empty(0, width), 0
        for some in starts.split(max(_POOL_BYTES // (4 * width * _BLOCK_ROWS), 1)):
            pool = torch.cat(
                [left, *(self.spill.read(start, start + _BLOCK_ROWS) for start in some.tolist())]
            )
            pool = pool[torch.randperm(len(pool), generator=generator)]
            rows = self.spill.batch(pool)
            rows = {name: value.to(self.device, non_blocking=True) for name, value in rows.items()}
            used = 0
            while step < self.steps and used + (size := self._size(step)) <= len(pool):
                yield {name: value[used : used + size].contiguous() for name, value in rows.items()}
                used, step = used + size, step + 1
            left = pool[used:]

    def _size(self, step: int) -> int:
        return self.n // self.steps + (step < self.n % self.steps)
