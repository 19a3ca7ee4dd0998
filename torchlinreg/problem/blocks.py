"""How the windows of a series are taken in blocks of L consecutive ends.

The windows of a block share a core of whole earlier blocks, and each adds a suffix of the head
before that core and a prefix of the block's own rows:

    rows      | head | core ............ | tail |
    window i     |--------------------------|        head[i:], core, tail[:i + 1]

So each window costs a few merges of triangles, however long it is, and no row is ever subtracted.
"""

from typing import NamedTuple

from . import Problem

# Rows join a triangle one by one for up to twice this many, whose rounding stays well below the rank rule.
MAX_BLOCK = 128
# A block's suffixes are kept until its windows are solved. They may hold this many numbers.
MAX_BLOCK_NUMBERS, MIN_BLOCK = 2**17, 8


class Blocks(NamedTuple):
    length: int  # L
    total: int  # in a series; the last may reach past its end
    head: int  # rows: at least L - 1, or none for expanding windows
    core: int  # blocks, as far as the series has them


def plan_blocks(series: Problem, window: int, longest: int = MAX_BLOCK) -> Blocks:
    """`window` is at most the rows. A back end asks for shorter blocks if it needs more of them."""
    triangle_size = (series.features + 3) * (series.features + series.targets)
    pieces = -(-window // max(MIN_BLOCK, min(longest, MAX_BLOCK, MAX_BLOCK_NUMBERS // triangle_size)))
    length = window // pieces if window < series.rows else -(-window // pieces)
    count = -(-series.rows // length)
    if window == series.rows:
        return Blocks(length, count, 0, count - 1)
    return Blocks(length, count, length + window % length - 1, window // length - 1)
