"""The windows of a series, and how they are put together from blocks of rows.

Cut the rows into blocks. A window has a core of whole blocks, and adds to it some rows of the head before that core,
and the first rows of the block in which it ends:

    rows      | head | core ............ | own block |
    a window     |----------------------------|

Neither end of the windows ever moves back, so neighbours share their core. The cores are themselves such windows, over
the series of blocks, so the same applies to them. A window therefore costs a few merges of QR factors, however long it
is, and no row is ever subtracted. Where weights decay, a factor has those of the time of its last row.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# The rank by which `Backend.fit_windows` marks a window that holds a bad weight or a number that is not finite.
NOT_FINITE = -2
# How many blocks make one of the next level. A window merges up to twice as many at each level.
BLOCKS_PER_BLOCK = 8


class Decay(NamedTuple):
    """A row's weight halves whenever the time moves on by `halflife`."""

    clock: Tensor  # (N, 2), contiguous float64: each row's time as a sum, which holds any 64-bit integer exactly
    halflife: float

    @staticmethod
    def of(times: Tensor, halflife: float) -> "Decay":
        low = torch.zeros_like(times) if times.is_floating_point() else times & (2**32 - 1)
        return Decay(torch.stack([times - low, low], 1).double(), halflife)

    def roots(self, rows: Tensor, later: Tensor) -> Tensor:
        """The square roots of the factors that the weights of `rows` have at the rows `later`."""
        ages = (self.clock[later.clamp(min=0)] - self.clock[rows.clamp(min=0)]).sum(-1)
        return torch.exp2(ages.clamp(min=0) / self.halflife * -0.5)


class WindowRule(NamedTuple):
    """Which rows each entry of a series fits. Entry t ends at row t."""

    length: int  # how many rows it takes, or with `starts` the most; as many as the series has for expanding windows
    min_rows: int  # at least 1; an entry with fewer usable rows is NaN, with rank 0
    starts: Tensor | None = None  # (N,), contiguous int64: the first row of each window. They never decrease.
    decay: Decay | None = None

    def start(self, entry: int) -> int:
        return max(0, entry + 1 - self.length) if self.starts is None else int(self.starts[entry])

    def all_starts(self, rows: int, device: torch.device) -> Tensor:
        """`start` for each entry of a series of so many rows."""
        if self.starts is not None:
            return self.starts
        return torch.arange(1 - self.length, rows + 1 - self.length, device=device).clamp(min=0)

    def row_range(self, rows: slice) -> "WindowRule":
        """For a run of the rows, at whose start the windows are cut off."""
        starts = None if self.starts is None else (self.starts[rows] - rows.start).clamp(min=0)
        return self._replace(starts=starts, decay=self.decay and self.decay._replace(clock=self.decay.clock[rows]))


class Level(NamedTuple):
    """Windows over `items`, which are the rows at the first level, and at any other the blocks of the one before.

    Without `bounds`, window i stops before item i, and has `width` items as far as those exist. The windows that end
    in block b then share core b, which is window b of the next level. With `bounds`, a core is all the whole blocks of
    a window, from `low` to `high`. As neither ever decreases, `low + high` tells the cores apart.
    """

    items: int
    width: int  # the items of a window, or the most
    block: int  # the items of a block; at the last level so many that the cores are empty
    item_rows: int
    bounds: Tensor | None  # (windows, 2), contiguous: the first item of each, and that before which it stops

    @property
    def windows(self) -> int:
        return self.items + 1 if self.bounds is None else len(self.bounds)

    @property
    def merges(self) -> int:
        """How many items a window adds to its core, at most."""
        return self.block + self.width % self.block if self.bounds is None else min(self.width, 2 * self.block - 2)

    def blocks_as_windows(self) -> tuple["Level", range]:
        """The level and the numbers of those windows that are this level's whole blocks."""
        return self._replace(width=self.block, bounds=None), range(self.block, self.items + 1, self.block)

    def ends(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """The first item of each of these windows, which may be negative, and that before which it stops."""
        if self.bounds is None:
            return windows - self.width, windows
        return self.bounds[windows, 0], self.bounds[windows, 1]

    def split(self, start: Tensor, stop: Tensor) -> tuple[Tensor, Tensor]:
        """The cores of the windows with these `ends`, and the items (n, merges) that they add. -1 stands for none."""
        high = stop // self.block
        low = high - (self.width // self.block - 1) if self.bounds is None else -(-start // self.block)
        items = start[:, None] + torch.arange(self.merges, device=stop.device)
        items += (items >= (low * self.block)[:, None]) * ((high - low).clamp(min=0) * self.block)[:, None]
        return high if self.bounds is None else low + high, items.where(items < stop[:, None], -1).clamp(min=-1)

    def last_rows(self, stops: Tensor) -> Tensor:
        return stops * self.item_rows - 1


def plan_levels(rows: int, windows: WindowRule, block: int) -> list[Level]:
    """The first level has blocks of `block` rows, and its window t + 1 is entry t."""
    levels, items, width, item_rows, bounds = [], rows, min(windows.length, rows), 1, None
    if windows.starts is not None:
        stops = torch.arange(rows + 1, device=windows.starts.device)
        bounds = torch.stack([torch.cat([stops[:1], windows.starts]), stops], 1)
    while width >= 2 * block:
        if width == items and bounds is None:  # a greater width gives the same windows, and whole blocks merge least
            width = (items // block + 1) * block
        levels.append(Level(items, width, block, item_rows, bounds))
        items, width, item_rows = items // block, width // block - (bounds is None), item_rows * block
        if bounds is not None:  # a sum that is no core's gets an empty window
            cores = torch.stack([bounds[:, 0] + (block - 1), bounds[:, 1]], 1) // block
            bounds = cores.new_zeros(2 * items + 2, 2).scatter_(0, cores.sum(1, True).expand(-1, 2), cores)
        block = BLOCKS_PER_BLOCK
    return [*levels, Level(items, width, width + (bounds is not None), item_rows, bounds)]
