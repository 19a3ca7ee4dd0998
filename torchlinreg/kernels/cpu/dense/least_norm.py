"""Spread an answer on the basis over all the columns: steps 3 and 4 of `portable.elimination`."""

import math

from ....problem.tolerances import DOUBLE_CUTOFF, EXCHANGE_ABOVE
from ..simd.stage import stage
from ..simd.vector import LANES, Doubles, Vectors, doubles, integers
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
def table_of(small: Small, work: Vectors, column: int) -> Doubles:
    """A column's coefficients on the basis."""
    return doubles(work + (small.lines + column * small.line_step + small.row_width))


@stage
def clean_table(small: Small, work: Vectors, column: int, rank: int, squares: float, size: float) -> None:
    """Keep those of a dependent column's coefficients that are larger than their own error."""
    table, clean = table_of(small, work, column), doubles(work + small.clean) + column * small.slots
    noise, variances = (2 * math.sqrt(squares) + DOUBLE_CUTOFF * size) ** 2, doubles(work + small.variances)
    for i in range(small.slots):
        clean[i] = table[i] if i < rank and table[i] ** 2 > noise * variances[i] else 0.0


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
    """The Cholesky factor of the smaller of I + T^T T and I + T T^T, with reciprocals on its diagonal."""
    table, gram, free = doubles(work + small.table), doubles(work + small.gram), small.features - rank
    size = min(rank, free)
    for i in range(size):
        line = gram + i * size
        for j in range(i + 1):
            line[j] = (1.0 if i == j else 0.0) + (dot(table + i * rank, table + j * rank, rank) if free < rank else 0.0)
        for f in range(0 if free < rank else free):
            add_multiple(line, table[f * rank + i], table + f * rank, i + 1)
        for j in range(i + 1):
            value = line[j] - dot(line, gram + j * size, j)
            line[j] = value * gram[j * size + j] if j < i else 1.0 / math.sqrt(value)


@stage
def solve_table(gram: Doubles, size: int, line: Doubles) -> None:
    for i in range(size):
        line[i] = (line[i] - dot(gram + i * size, line, i)) * gram[i * size + i]
    for i in range(size - 1, -1, -1):
        line[i] *= gram[i * size + i]
        add_multiple(line, -line[i], gram + i * size, i)


@stage
def spread_over_columns(small: Small, work: Vectors, rank: int, target: int) -> None:
    """vectors[:D] = the x of least norm with x_basis + T^T x_free = the target's line of the table.

    That has x_free = T x_basis. Each round keeps one of the two equations, and corrects the other.
    """
    features, free, gram, table = (
        small.features,
        small.features - rank,
        doubles(work + small.gram),
        doubles(work + small.table),
    )
    x, rest, wanted = (
        doubles(work + small.vectors),
        doubles(work + small.vectors) + features,
        table + (free + target) * rank,
    )
    for j in range(features):
        x[j] = wanted[j] if free < rank and j < rank else 0.0
    for _ in range(2):  # the second round makes up for the squared condition number
        if free < rank:
            for f in range(free):
                rest[f] = dot(table + f * rank, x, rank) - x[rank + f]
            solve_table(gram, free, rest)
            for f in range(free):
                x[rank + f] += rest[f]
                add_multiple(x, -rest[f], table + f * rank, rank)
        else:
            for i in range(rank):
                rest[i] = wanted[i] - x[i]
            for f in range(free):
                add_multiple(rest, -x[rank + f], table + f * rank, rank)
            solve_table(gram, rank, rest)
            add_multiple(x, 1.0, rest, rank)
            for f in range(free):
                x[rank + f] += dot(table + f * rank, rest, rank)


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
        line = table_of(small, work, c)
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
        basic = table_of(small, work, features + k)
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
