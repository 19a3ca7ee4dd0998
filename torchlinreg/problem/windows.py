"""The windows of a series, and how they are put together from blocks of rows.

Cut the rows into blocks of L. The windows that end in one block share a core of whole earlier blocks. Each adds
some rows of the head before that core, and the first rows of its own block:

    rows      | head | core ............ | own block |
    a window     |----------------------------|

The cores are themselves windows, over the series of blocks, so the same applies to them. A window therefore costs
a few merges of QR factors, however long it is, and no row is ever subtracted.
"""

from typing import NamedTuple

# The rank by which `Backend.fit_windows` marks a window that holds a bad weight or a number that is not finite.
NOT_FINITE = -2
# How many blocks make one of the next level. A window merges up to twice as many at each level.
BLOCKS_PER_BLOCK = 8


class WindowRule(NamedTuple):
    """Which rows each entry of a series fits."""

    length: int  # entry t takes so many rows, up to row t; as many as the series has for expanding windows
    min_rows: int  # at least 1; an entry with fewer usable rows is NaN, with rank 0


class Level(NamedTuple):
    """Windows over `items`, which are the rows at the first level, and at any other the blocks of the one before.

    The window that stops before item `b * block + i` is core b, which the next level has as its window that stops
    before b, and for each j below `merges` the item `b * block + j - (0 if j < i else width)`, if that is not negative.
    """

    items: int
    width: int  # the items of a window
    block: int  # the items of a block; at the last level as many as `width`, so that the cores are empty

    @property
    def merges(self) -> int:
        """How many items a window adds to its core."""
        return self.block + self.width % self.block

    def blocks_as_windows(self) -> tuple["Level", range]:
        """The level and the stops of those windows that are this level's whole blocks."""
        return self._replace(width=self.block), range(self.block, self.items + 1, self.block)


def plan_levels(rows: int, windows: WindowRule, block: int) -> list[Level]:
    """The first level has blocks of `block` rows."""
    levels, items, width = [], rows, min(windows.length, rows)
    while width >= 2 * block:
        if width == items:  # any greater width gives the same windows, and whole blocks take the fewest merges
            width = (items // block + 1) * block
        levels.append(Level(items, width, block))
        items, width, block = items // block, width // block - 1, BLOCKS_PER_BLOCK
    return [*levels, Level(items, width, width)]
