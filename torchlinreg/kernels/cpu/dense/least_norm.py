"""Spread an answer on the basis over all the columns: steps 3 and 4 of `portable.elimination`."""

import math

from ....tolerances import EXCHANGE_ABOVE
from ..simd import LANES, Doubles, Vectors, doubles, integers
from ..stage import stage
from .record import Small

OPEN, BASIS, DEPENDENT = range(3)


def _dot(a: Doubles, b: Doubles, length: int) -> float:
    total = 0.0
    for i in range(length):
        total += a[i] * b[i]
    return total


dot = stage(_dot, reorder=True)


@stage
def add_multiple(out: Doubles, factor: float, a: Doubles, length: int) -> None:
    for i in range(length):
        out[i] += factor * a[i]


@stage
def exchange(small: Small, work: Vectors, rank: int, noise: float) -> None:
    """Swap dependent columns into the basis until no entry of the table is large."""
    table, order, free = (
        doubles(work + small.table),
        integers(work + small.order) + small.features,
        small.features - rank,
    )
    for _ in range(4 * rank):
        place, largest = -1, EXCHANGE_ABOVE
        for e in range(free * rank):
            if abs(table[e]) > largest:
                place, largest = e, abs(table[e])
        if place < 0:
            return
        f, i = divmod(place, rank)
        order[i], order[rank + f] = order[rank + f], order[i]
        pivot, scale = table + f * rank, -1.0 / table[place]
        pivot[i] = -1.0
        for j in range(rank):
            pivot[j] *= scale
        for g in range(free + small.targets):
            if g != f:
                line, limit = table + g * rank, noise if g < free else 0.0
                share, line[i] = line[i], 0.0
                for j in range(rank):
                    value = line[j] + share * pivot[j]
                    line[j] = 0.0 if abs(value) <= limit * abs(line[j]) else value


@stage
def factor_table(small: Small, work: Vectors, rank: int) -> None:
    """The Cholesky factor of I + T^T T, with reciprocals on its diagonal."""
    for i in range(rank):
        line = doubles(work + small.gram) + i * rank
        for j in range(i + 1):
            line[j] = 1.0 if i == j else 0.0
        for f in range(small.features - rank):
            row = doubles(work + small.table) + f * rank
            add_multiple(line, row[i], row, i + 1)
        for j in range(i + 1):
            other = doubles(work + small.gram) + j * rank
            value = line[j] - dot(line, other, j)
            line[j] = value * other[j] if j < i else 1.0 / math.sqrt(value)


@stage
def spread_over_columns(small: Small, work: Vectors, rank: int, target: int) -> None:
    """vectors[:D] = the x of least norm with x_basis + T^T x_free = the target's line of the table."""
    features, free, gram = small.features, small.features - rank, doubles(work + small.gram)
    x, rest = doubles(work + small.vectors), doubles(work + small.vectors) + features
    for j in range(features):
        x[j] = 0.0
    for _ in range(2):  # the second round makes up for the squared condition number
        for i in range(rank):
            rest[i] = doubles(work + small.table)[(free + target) * rank + i] - x[i]
        for f in range(free):
            add_multiple(rest, -x[rank + f], doubles(work + small.table) + f * rank, rank)
        for i in range(rank):
            rest[i] = (rest[i] - dot(gram + i * rank, rest, i)) * gram[i * rank + i]
        for i in range(rank - 1, -1, -1):
            rest[i] *= gram[i * rank + i]
            add_multiple(rest, -rest[i], gram + i * rank, i)
            x[i] += rest[i]
        for f in range(free):
            x[rank + f] += dot(doubles(work + small.table) + f * rank, rest, rank)


@stage
def try_units(
    small: Small, work: Vectors, rank: int, attempt: int, cutoff: float, slack: float, coef: Doubles, coef_step: int
) -> bool:
    """Give each open target its least-norm answer if that keeps the fit. Returns whether all did."""
    features, first, status = small.features, integers(work + small.order), integers(work + small.status)
    units, scales, spreads = doubles(work + small.units), doubles(work + small.scales), doubles(work + small.spreads)
    order, x, table = first + features, doubles(work + small.vectors), doubles(work + small.table)
    for c in range(features):
        order[c], units[c] = first[c], scales[c] if attempt < 2 else 1.0 / spreads[c] if spreads[c] else 1.0
    for f in range(features - rank + small.targets):
        c = order[rank + f] if rank + f < features else rank + f
        line = doubles(work + (small.lines + c * small.line_step + small.row_width))
        if attempt == 0 and c < features:
            line = doubles(work + small.clean) + c * small.slots
        for i in range(rank):
            table[f * rank + i] = line[i] * (units[c] if c < features else 1.0) / units[order[i]]
    exchange(small, work, rank, cutoff if attempt == 0 else 0.0)
    factor_table(small, work, rank)
    settled, change = True, x + (features + small.slots)
    for k in range(small.targets):
        if status[features + k] != OPEN:
            continue
        spread_over_columns(small, work, rank, k)
        basic = doubles(work + (small.lines + (features + k) * small.line_step + small.row_width))
        allowed, moved = slack, 0.0
        for j in range(features):
            change[order[j]] = x[j] = x[j] * units[order[j]]
            allowed -= cutoff / 4 * abs(x[j]) * spreads[order[j]]
        for j in range(rank):
            change[first[j]] -= basic[j]
            allowed += 4 * cutoff * abs(basic[j])
        for i in range(small.rows):
            moved += dot(doubles(work + small.scaled) + i * (small.width | 1) * LANES, change, features) ** 2
        if math.sqrt(moved) <= allowed:
            status[features + k] = DEPENDENT
            for j in range(features):
                coef[k * coef_step + order[j]] = x[j] * (scales[features + k] / scales[order[j]])
        else:
            settled = False
    return settled
