"""Running QR factors, one in each lane: add a row to one, join two, and move them to and from memory.

A factor stands for some rows, as a `Triangle` does. With C = D + K, it holds these vectors:

    an incoming row (C);  [R z] (D, C), undefined below the diagonal;  origin (C);  drift (C);
    weight, pair weight and the count of rows;  and only if the triangles are kept, K residuals and the log weight

Data that is not finite spoils the origin or the weight. If R alone is spoilt, it has overflowed.
"""

import math

from ..simd.stage import stage
from ..simd.vector import LANES, Integers, Vectors, any_lane, doubles, magnitude, power_of_two, splat, sqrt, where
from .record import Windows

# A sum of squares below this is dropped. A certified column's own is above 1 / RANGE.
NEGLIGIBLE = 1e-290
# Where these lie past the drift.
WEIGHT, PAIRS, COUNT, RESIDUALS = range(4)
SMALLEST_NORMAL = 2.0**-1022


def size_of(features: int, targets: int, keeps_triangles: bool = False) -> int:
    return (features + 3) * (features + targets) + RESIDUALS + (targets + 1) * keeps_triangles


@stage
def reflect(below: Vectors, active: int, j: int, top: Vectors, new: Vectors, width: int, tau: Vectors) -> None:
    """Apply the reflection I - tau [1; u] [1; u]^T, whose u is column j of `below`, to the columns after it."""
    c = j + 1
    while c + 4 <= width:  # four sums at a time hide each other's latency
        d0, d1, d2, d3 = top[c], top[c + 1], top[c + 2], top[c + 3]
        for i in range(active):
            u, own = below[i * width + j], below + (i * width + c)
            d0, d1, d2, d3 = d0 + u * own[0], d1 + u * own[1], d2 + u * own[2], d3 + u * own[3]
        d0, d1, d2, d3 = d0 * tau[0], d1 * tau[0], d2 * tau[0], d3 * tau[0]
        new[c], new[c + 1], new[c + 2], new[c + 3] = top[c] - d0, top[c + 1] - d1, top[c + 2] - d2, top[c + 3] - d3
        for i in range(active):
            u, own = below[i * width + j], below + (i * width + c)
            own[0], own[1], own[2], own[3] = own[0] - d0 * u, own[1] - d1 * u, own[2] - d2 * u, own[3] - d3 * u
        c += 4
    for rest in range(c, width):
        dot = top[rest]
        for i in range(active):
            dot += below[i * width + j] * below[i * width + rest]
        dot *= tau[0]
        new[rest] = top[rest] - dot
        for i in range(active):
            below[i * width + rest] -= dot * below[i * width + j]


@stage
def update_qr(below: Vectors, height: int, source: Vectors, target: Vectors, features: int, width: int) -> None:
    """target = the [R z] of `source` stacked on `below`, whose `height` rows are a dense one and then a triangle."""
    for j in range(features):
        active, top, new = min(height, j + 2), source + j * width, target + j * width
        head, tail = top[j], below[j] * below[j]
        for i in range(1, active):
            tail += below[i * width + j] * below[i * width + j]
        idle, norm = tail < NEGLIGIBLE, sqrt(head * head + tail)
        # What is dropped leaves a trace, so that a tiny column cannot pass for one of zeros.
        trace = where(head != 0.0, head, where(below[j] != 0.0, below[j], below[(active - 1) * width + j]))
        diagonal = where(idle, trace, where(head > 0.0, 0.0 - norm, norm))
        lead = head - diagonal
        scale = where(idle, 0.0, 1.0 / (diagonal * lead))
        tau, shrink = 0.0 - lead * scale * lead, diagonal * scale  # with |u| <= 1 a tiny target does not underflow
        if height == 1:
            u = below[j] * shrink
            for c in range(j + 1, width):
                dot = (top[c] + u * below[c]) * tau
                new[c], below[c] = top[c] - dot, below[c] - dot * u
        else:
            for i in range(active):
                below[i * width + j] *= shrink
            new[j] = tau
            reflect(below, active, j, top, new, width, new + j)
        new[j] = diagonal


@stage
def join_means(a: Vectors, b: Vectors, out: Vectors, between: Vectors, width: int) -> None:
    """Join two factors' means and totals, from `origin` on. `between` gets the row that their distance adds to R.

    The new mean starts from the heavier one, so that a light outlier costs it no digits.
    """
    of_a, of_b, totals = a + 2 * width, b + 2 * width, out + 2 * width
    total, swap = of_a[WEIGHT] + of_b[WEIGHT], of_b[WEIGHT] > of_a[WEIGHT]
    light = where(swap, of_a[WEIGHT], of_b[WEIGHT])
    share = where(total == 0.0, 0.0, light / total)
    spread, move = light - light * share, where(swap, 0.0 - share, share)  # the share may have underflowed
    root = sqrt(spread)
    for c in range(width):
        gap = (b[c] - a[c]) + (b[width + c] - a[width + c])
        origin, drift = where(swap, b[c], a[c]), where(swap, b[width + c], a[width + c]) + move * gap
        between[c], out[c] = gap * root, origin + drift
        out[width + c] = (origin - out[c]) + drift
    pairs = where(swap, of_b[PAIRS], of_a[PAIRS]) + move * (of_b[PAIRS] - of_a[PAIRS]) + 2.0 * spread
    totals[WEIGHT], totals[PAIRS], totals[COUNT] = total, pairs, of_a[COUNT] + of_b[COUNT]


@stage
def join_residuals(windows: Windows, a: Vectors, b: Vectors, out: Vectors, below: Vectors, height: int) -> None:
    """Those of two factors, with what their `update_qr` has left of the targets `below`; and the log weights."""
    features, targets, width = windows.job.at.features, windows.job.at.targets, windows.job.at.columns - 1
    first = (features + 3) * width + RESIDUALS
    for k in range(targets):
        size, left = a[first + k] + b[first + k] + SMALLEST_NORMAL, below + (features + k)
        for i in range(height):
            size += magnitude(left[i * width])
        unit = power_of_two(size)  # so that the squares stay in range
        scale = 1.0 / unit
        of_a, of_b = a[first + k] * scale, b[first + k] * scale
        squares = of_a * of_a + of_b * of_b
        for i in range(height):
            squares += (left[i * width] * scale) * (left[i * width] * scale)
        out[first + k] = sqrt(squares) * unit
    out[first + targets] = a[first + targets] + b[first + targets]


@stage
def join(windows: Windows, factor: Vectors, other: Vectors, out: Vectors) -> None:
    """`out`, which may be `factor`, gets the rows of both. That spoils `other`."""
    features, width = windows.job.at.features, windows.job.at.columns - 1
    means = (features + 1) * width
    join_means(factor + means, other + means, out + means, other, width)
    update_qr(other, features + 1, factor + width, out + width, features, width)
    if windows.keeps_triangles:
        join_residuals(windows, factor, other, out, other, features + 1)


@stage
def add_row(windows: Windows, row: Vectors, source: Vectors, target: Vectors, scratch: Vectors) -> None:
    """target = source with the tile's row that starts at `row`. `scratch` has zeros where a row has no numbers."""
    job = windows.job
    features, width, step, root = job.at.features, job.at.columns - 1, job.at.tile_step, row[0]
    means, present = (features + 1) * width, root != 0.0
    own = scratch + means
    own[2 * width + WEIGHT], own[2 * width + COUNT] = root * root, where(present, 1.0, 0.0)
    for c in range(width):
        value = row[(c + 1) * step]
        own[c] = where(present, value if job.intercept else value - value, 0.0)
    join_means(source + means, own, target + means, scratch, width)
    if not job.intercept:
        for c in range(width):
            scratch[c] = where(present, row[(c + 1) * step] * root, 0.0)
    update_qr(scratch, 1, source + width, target + width, features, width)
    if windows.keeps_triangles:
        logs = scratch + (windows.size - 1)
        logs[0] = splat(0.0)
        for lane in range(LANES if any_lane(present & (root != 1.0)) else 0):
            doubles(logs)[lane] = 2 * math.log(doubles(row)[lane]) if doubles(row)[lane] != 0 else 0.0
        join_residuals(windows, source, scratch, target, scratch, 1)


@stage
def fade(windows: Windows, factor: Vectors, roots: Vectors) -> None:
    """Multiply the weights by the squares of `roots[0]`. Where none is left, R becomes 0 too."""
    features, width, share = windows.job.at.features, windows.job.at.columns - 1, roots[0] * roots[0]
    totals = factor + (features + 3) * width
    totals[WEIGHT], totals[PAIRS] = totals[WEIGHT] * share, totals[PAIRS] * share
    root = where(totals[WEIGHT] == 0.0, 0.0, roots[0])
    for i in range(features):
        for c in range(i, width):
            factor[(i + 1) * width + c] *= root


@stage
def load(windows: Windows, places: Integers, factor: Vectors) -> None:
    """Each lane gets its node of the tree, which is stored from R on. A negative place stands for no rows."""
    width = windows.job.at.columns - 1
    size, tree = windows.size - width, doubles(windows.tree)
    for i in range(width + size):
        factor[i] = splat(-0.0)
    for lane in range(LANES):
        for i in range(size if places[lane] >= 0 else 0):
            doubles(factor + (width + i))[lane] = tree[places[lane] * size + i]


@stage
def save(windows: Windows, places: Integers, factor: Vectors) -> None:
    """The reverse of `load`."""
    width = windows.job.at.columns - 1
    size, tree = windows.size - width, doubles(windows.tree)
    for lane in range(LANES):
        for i in range(size if places[lane] >= 0 else 0):
            tree[places[lane] * size + i] = doubles(factor + (width + i))[lane]
