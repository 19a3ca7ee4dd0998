"""Find a triangle's basis without pivoting, where its diagonal leaves no doubt. That takes matrix products only.

The results are those of `elimination.eliminate`. If a test fails, `scaled` is still a factor of the same problem.
"""

import math

from ....problem.tolerances import RANK_MARGIN
from ..simd.matmul import WIDTH
from ..simd.places import clear
from ..simd.stage import stage
from ..simd.vector import LANES, Vectors, doubles, integers
from .least_norm import OPEN, clean_table, table_of
from .record import PANEL, Small
from .triangular import back_substitute, invert_panel

# With fewer features pivoting costs little, and only full rank is looked for here.
MIN_FEATURES = 32
# A column is set aside if its diagonal is within this factor of the cut-off. The rank rule is checked later.
SUSPECT = 64.0
# Beside dependent columns, a basis with larger variance inflation or coefficients may be worse than pivoting's.
MAX_INFLATION, MAX_COEFFICIENT = 1e4, 16.0


@stage
def set_aside(small: Small, work: Vectors, cutoff: float) -> int:
    """Sort the columns by their diagonal. Returns the size of the basis, or -1 if too many are left out.

    The row of a column that is left out holds what is rotated into the rows below. Its reciprocal is 0.
    """
    features, width, scaled = small.features, small.width | 1, work + small.scaled
    order, reciprocals = integers(work + small.order), doubles(work + small.reciprocals)
    rank, most = 0, features // 4 if features >= MIN_FEATURES else 0
    for j in range(features):
        row = scaled + j * width
        for f in range(j - rank):
            other = scaled + order[features - 1 - f] * width
            if doubles(other)[j]:
                length = math.hypot(doubles(row)[j], doubles(other)[j])
                cosine, sine = doubles(row)[j] / length, doubles(other)[j] / length
                for v in range(order[features - 1] // LANES, small.width):
                    row[v], other[v] = row[v] * cosine + other[v] * sine, other[v] * cosine - row[v] * sine
        if abs(doubles(row)[j]) > cutoff * (SUSPECT if most else 1.0):
            order[rank], reciprocals[j], rank = j, 1.0 / doubles(row)[j], rank + 1
        elif j - rank < most:
            order[features - 1 - (j - rank)], reciprocals[j] = j, 0.0
        else:
            return -1
    return rank


@stage
def find_basis(small: Small, work: Vectors, cutoff: float, max_rank: int) -> int:
    """The rank, or -1. The basis passes the sufficient test of `portable.elimination`."""
    features, upper, step = small.features, doubles(work + small.scaled), (small.width | 1) * LANES
    order, reciprocals, z = integers(work + small.order), doubles(work + small.reciprocals), work + small.panel
    rank, fragility = set_aside(small, work, cutoff), 0.0
    if not 0 <= rank <= max_rank:
        return -1
    for first in range(0, features, PANEL):
        invert_panel(upper, step, PANEL, reciprocals, z, first, features, work + small.inverse)
    for i in range(rank):
        doubles(work + small.variances)[i] = variance = doubles(work + small.inverse)[order[i]]
        fragility += math.sqrt(variance)
        if rank < features and variance * doubles(work + small.spreads)[order[i]] ** 2 > MAX_INFLATION:
            return -1
    if not fragility * cutoff < RANK_MARGIN:
        return -1
    for first in range(rank, features + small.targets, PANEL):  # the dependent columns, then the targets
        stop = min(first + PANEL, features + small.targets)
        clear(z, features * WIDTH)
        for e in range(first, stop):
            c = order[e] if e < features else e
            for j in range(min(c, features)):
                doubles(z + j * WIDTH)[e - first] = upper[j * step + c]
        back_substitute(upper, step, PANEL, reciprocals, z, (stop - first + LANES - 1) // LANES, features)
        for e in range(first, stop):
            c = order[e] if e < features else e
            table, size, largest, squares = table_of(small, work, c), 1.0, 0.0, 0.0
            integers(work + small.status)[c] = OPEN
            for i in range(rank):
                table[i] = doubles(z + order[i] * WIDTH)[e - first]
                size, largest = size + abs(table[i]), max(largest, abs(table[i]))
            if c < features:
                for j in range(features):
                    squares += upper[j * step + c] ** 2 if j >= c or reciprocals[j] == 0.0 else 0.0
                if not (squares <= (cutoff * size) ** 2 and largest <= MAX_COEFFICIENT):
                    return -1
                clean_table(small, work, c, rank, squares, size)
    return rank
