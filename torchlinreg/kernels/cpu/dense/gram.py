"""The lower triangle of a Gram matrix, summed in segments and bands."""

import math

from ..simd.double_double import add, two_sum
from ..simd.gather import prefetch
from ..simd.job import Operand
from ..simd.matmul import WIDTH, multiply
from ..simd.places import clear
from ..simd.stage import stage
from ..simd.vector import LANES, Vectors, doubles, integers
from .record import COMPENSATING, DESIGN, EVERYTHING, HELD_WEIGHTS, HELD_X, HELD_Y, KNOWN, NOTHING, SPLITTING, Dense
from .rows import OMIT_IN_Y

# So many columns of a tile stay in a 1 MB cache while the others pass by.
CACHED_LINES = 48 * LANES
CACHE_LINE = 64


@stage
def compare_data(dense: Dense, work: Vectors, state: Vectors) -> None:
    """Set KNOWN. Problems that differ only in their ridge or their targets take over the sums of the one before."""
    flags, bases = integers(state), integers(work + dense.job.at.bases)
    x, y, weights = bases[0], bases[LANES], bases[2 * LANES]
    design = x == flags[HELD_X] and weights == flags[HELD_WEIGHTS] and x != 0
    same = design and y == flags[HELD_Y]
    flags[KNOWN] = EVERYTHING if same else DESIGN if design and dense.job.omit != OMIT_IN_Y else NOTHING
    flags[HELD_X], flags[HELD_WEIGHTS], flags[HELD_Y] = x, weights, y


@stage
def has_low_parts(state: Vectors) -> bool:
    """Whether each sum of a refinement is a pair of numbers."""
    return bool(integers(state)[COMPENSATING] or integers(state)[SPLITTING])


@stage
def band_edge(dense: Dense, band: int) -> int:
    """Where a band of lines starts. All bands hold about as many products. The last ends on half a vector."""
    if band == dense.bands:
        return (dense.order + LANES // 2 - 1) // (LANES // 2) * (LANES // 2)
    return int(dense.order * math.sqrt(band / dense.bands)) // LANES * LANES


@stage
def clear_lines(gram: Vectors, step: int, first: int, stop: int) -> None:
    for i in range(first, stop):
        clear(gram + i * step, i // LANES + 1)


@stage
def add_gram(
    tile: Vectors, step: int, rows: int, first: int, stop: int, gram: Vectors, gram_step: int,
    source: Operand, address: int, next_rows: int, next_columns: int,
) -> None:  # fmt: skip
    """gram[i, j] += tile[:, i] @ tile[:, j] for the lines i from `first` to `stop`, up to the diagonal's vector.

    Meanwhile the next tile is fetched from `address`, a few of its contiguous runs before each block.
    """
    runs, run_step, length = next_rows, source.row_step, next_columns * source.column_step
    if source.row_step < source.column_step:
        runs, run_step, length = next_columns, source.column_step, next_rows * source.row_step
    share = (
        runs // max(1, (stop - first) * (first + stop) // (2 * WIDTH * LANES * LANES) + (stop - first) // (2 * LANES))
        + 1
    )
    runs *= min(source.row_step, source.column_step) <= CACHE_LINE
    for top in range(first, stop, CACHED_LINES):
        bottom = min(top + CACHED_LINES, stop)
        for v in range(0, (bottom + LANES - 1) // LANES, WIDTH):
            for i in range(max(top, v * LANES), bottom, LANES):
                for _ in range(min(share, runs)):
                    for offset in range(0, length + CACHE_LINE - 1, CACHE_LINE):
                        prefetch(address + offset)
                    address, runs = address + run_step, runs - 1
                left, out = doubles(tile) + i, gram + (i * gram_step + v)
                height, width = min(LANES, bottom - i), min(WIDTH, i // LANES + 1 - v)
                multiply(left, 1, step * LANES, tile + v, step, out, gram_step, height, rows, width, 1.0, True)


@stage
def add_segments(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """Add the segments' new sums into the first, in a tree. Each band takes a share."""
    known, size = integers(state)[KNOWN], dense.sums_size
    to_low = dense.y_lows - dense.y_lines if refinement and has_low_parts(state) else 0
    first = dense.y_lines if refinement or known == DESIGN else size if known else 0
    length = (dense.y_totals + dense.y_width if to_low else size) - first
    start, stop = first + length * step // dense.bands, first + length * (step + 1) // dense.bands
    gap = 1
    while gap < dense.segments:
        for segment in range(0, dense.segments - gap, 2 * gap):
            mine, theirs = state + (dense.sums + segment * size), state + (dense.sums + (segment + gap) * size)
            for v in range(start, stop):
                if to_low:
                    total = add((mine[v], mine[to_low + v]), (theirs[v], theirs[to_low + v]))
                    mine[v], mine[to_low + v] = two_sum(*total)
                else:
                    mine[v] += theirs[v]
        gap *= 2
