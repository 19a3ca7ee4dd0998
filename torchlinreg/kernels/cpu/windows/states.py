"""Running QR factors, one in each lane: add a row to one, join two, and move them to and from memory.

A state stands for some rows, and holds these vectors, with C = D + K:

    line (C): a row on its way into a factor;  factor (D, C), whose lower part is undefined;
    origin (C), drift (C), weight, pair weight, rows: as in `Triangle`

Data that is not finite spoils `origin` or the weight. A factor that is spoilt alone has overflowed.
"""

from ..simd.job import Job
from ..simd.stage import stage
from ..simd.vector import LANES, Integers, Vectors, doubles, splat, sqrt, where

# A sum of squares below this is dropped. A certified column's own is above 1 / RANGE.
NEGLIGIBLE = 1e-290
# Where these lie past the drift.
WEIGHT, PAIRS, COUNT, TOTALS = range(4)


@stage
def reflect(lines: Vectors, active: int, j: int, top: Vectors, new: Vectors, width: int, tau: Vectors) -> None:
    """Apply the reflection I - tau [1; u] [1; u]^T, whose u is column j of `lines`, to the columns after it."""
    c = j + 1
    while c + 4 <= width:  # four sums at a time hide each other's latency
        d0, d1, d2, d3 = top[c], top[c + 1], top[c + 2], top[c + 3]
        for i in range(active):
            u, own = lines[i * width + j], lines + (i * width + c)
            d0, d1, d2, d3 = d0 + u * own[0], d1 + u * own[1], d2 + u * own[2], d3 + u * own[3]
        d0, d1, d2, d3 = d0 * tau[0], d1 * tau[0], d2 * tau[0], d3 * tau[0]
        new[c], new[c + 1], new[c + 2], new[c + 3] = top[c] - d0, top[c + 1] - d1, top[c + 2] - d2, top[c + 3] - d3
        for i in range(active):
            u, own = lines[i * width + j], lines + (i * width + c)
            own[0], own[1], own[2], own[3] = own[0] - d0 * u, own[1] - d1 * u, own[2] - d2 * u, own[3] - d3 * u
        c += 4
    for rest in range(c, width):
        dot = top[rest]
        for i in range(active):
            dot += lines[i * width + j] * lines[i * width + rest]
        dot *= tau[0]
        new[rest] = top[rest] - dot
        for i in range(active):
            lines[i * width + rest] -= dot * lines[i * width + j]


@stage
def fold(lines: Vectors, height: int, source: Vectors, target: Vectors, features: int, width: int) -> None:
    """target = the QR factor of the factor `source` over `lines`: one dense line, then those of a factor."""
    for j in range(features):
        active, top, new = min(height, j + 2), source + j * width, target + j * width
        head, tail = top[j], lines[j] * lines[j]
        for i in range(1, active):
            tail += lines[i * width + j] * lines[i * width + j]
        idle, norm = tail < NEGLIGIBLE, sqrt(head * head + tail)
        # What is dropped leaves a trace, so that a tiny column cannot pass for one of zeros.
        trace = where(head != 0.0, head, where(lines[j] != 0.0, lines[j], lines[(active - 1) * width + j]))
        diagonal = where(idle, trace, where(head > 0.0, 0.0 - norm, norm))
        lead = head - diagonal
        scale = where(idle, 0.0, 1.0 / (diagonal * lead))
        tau, shrink = 0.0 - lead * scale * lead, diagonal * scale  # with |u| <= 1 a tiny target does not underflow
        if height == 1:
            u = lines[j] * shrink
            for c in range(j + 1, width):
                dot = (top[c] + u * lines[c]) * tau
                new[c], lines[c] = top[c] - dot, lines[c] - dot * u
        else:
            for i in range(active):
                lines[i * width + j] *= shrink
            new[j] = tau
            reflect(lines, active, j, top, new, width, new + j)
        new[j] = diagonal


@stage
def join_means(a: Vectors, b: Vectors, out: Vectors, line: Vectors, width: int) -> None:
    """Join the parts of two states from `origin` on; `line` gets the spread between them.

    The new mean starts from the heavier one, so that a light outlier costs it no digits.
    """
    of_a, of_b, totals = a + 2 * width, b + 2 * width, out + 2 * width
    total, swap = of_a[WEIGHT] + of_b[WEIGHT], of_b[WEIGHT] > of_a[WEIGHT]
    share = where(total == 0.0, 0.0, where(swap, of_a[WEIGHT], of_b[WEIGHT]) / total)
    between, move = where(swap, of_b[WEIGHT], of_a[WEIGHT]) * share, where(swap, 0.0 - share, share)
    root = sqrt(between)
    for c in range(width):
        gap = (b[c] - a[c]) + (b[width + c] - a[width + c])
        origin, drift = where(swap, b[c], a[c]), where(swap, b[width + c], a[width + c]) + move * gap
        line[c], out[c] = gap * root, origin + drift
        out[width + c] = (origin - out[c]) + drift
    pairs = where(swap, of_b[PAIRS], of_a[PAIRS]) + move * (of_b[PAIRS] - of_a[PAIRS]) + 2.0 * between
    totals[WEIGHT], totals[PAIRS], totals[COUNT] = total, pairs, of_a[COUNT] + of_b[COUNT]


@stage
def join(job: Job, state: Vectors, other: Vectors) -> None:
    """Add `other` to `state`. That spoils `other`."""
    features, width = job.at.features, job.at.columns - 1
    means = (features + 1) * width
    join_means(state + means, other + means, state + means, other, width)
    fold(other, features + 1, state + width, state + width, features, width)


@stage
def add_row(job: Job, row: Vectors, source: Vectors, target: Vectors, spare: Vectors) -> None:
    """target = source with the tile's row that starts at `row`. `spare` has a drift and a pair weight of zero."""
    features, width, step, root = job.at.features, job.at.columns - 1, job.at.tile_step, row[0]
    means, present, kept = (features + 1) * width, root != 0.0, float(job.intercept)
    own = spare + means
    own[2 * width + WEIGHT], own[2 * width + COUNT] = root * root, where(present, 1.0, 0.0)
    for c in range(width):
        own[c] = where(present, row[(c + 1) * step] * kept, 0.0)
    join_means(source + means, own, target + means, spare, width)
    if not job.intercept:
        for c in range(width):
            spare[c] = where(present, row[(c + 1) * step] * root, 0.0)
    fold(spare, 1, source + width, target + width, features, width)


@stage
def load(job: Job, address: int, places: Integers, state: Vectors) -> None:
    """Each lane gets its entry of an array of states without their lines, or no rows if its place is negative."""
    width = job.at.columns - 1
    size = (job.at.features + 2) * width + TOTALS
    for i in range(width + size):
        state[i] = splat(-0.0)
    for lane in range(LANES):
        for i in range(size if places[lane] >= 0 else 0):
            doubles(state + (width + i))[lane] = doubles(address)[places[lane] * size + i]


@stage
def save(job: Job, address: int, places: Integers, state: Vectors) -> None:
    """The reverse of `load`."""
    width = job.at.columns - 1
    size = (job.at.features + 2) * width + TOTALS
    for lane in range(LANES):
        for i in range(size if places[lane] >= 0 else 0):
            doubles(address)[places[lane] * size + i] = doubles(state + (width + i))[lane]
