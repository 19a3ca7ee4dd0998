"""The kernel for rolling windows: a block of them in each lane, by updates of a QR factor.

Moments would need a second look at a window's rows to reach QR's accuracy. A state stands for some
rows, and holds these vectors, with C = D + K:

    line (C): a row on its way into a factor;  factor (D, C), whose lower part is undefined;
    origin (C), drift (C), weight, rows: as in `Triangle`

The work space holds the usual layout, then L + 3 states: one for each suffix of the head, the
prefix, a window, and a spare one.
"""

import ctypes
import math
from typing import Annotated, Any

from ...solution import UNSETTLED
from ...tolerances import RANGE, RANK_MARGIN
from .cholesky import load_ridges
from .job import RIDGE, Job, JobRecord, integer_fields, record_type
from .output import DOUBLE, INTEGER, SINGLE
from .places import clear, locate
from .simd import LANES, Integers, Vectors, doubles, integers, singles, splat, sqrt, to_single, where
from .stage import stage
from .tile import load_tile, prepare

# A sum of squares below this is dropped. A certified column's own is above 1 / RANGE.
NEGLIGIBLE = 1e-290


class WindowRecord(ctypes.Structure):
    """`cores` is (count, size - C): states without their line. `pending` gets 1 for a block that is not settled."""

    _fields_ = [("tail", JobRecord), ("head", JobRecord), *integer_fields("size min_rows cores places lengths pending")]


Windows = Annotated[Any, record_type(WindowRecord)]


@stage
def fold(lines: Vectors, height: int, source: Vectors, target: Vectors, features: int, width: int) -> None:
    """target = the QR factor of the factor `source` over `lines`: one dense line, then those of a factor."""
    for j in range(features):
        active, top, new = min(height, j + 2), source + j * width, target + j * width
        head, tail = top[j], lines[j] * lines[j]
        for i in range(1, active):
            tail += lines[i * width + j] * lines[i * width + j]
        idle, norm = tail < NEGLIGIBLE, sqrt(head * head + tail)
        diagonal = where(idle, head, where(head > 0.0, 0.0 - norm, norm))
        lead = head - diagonal
        scale = where(idle, 0.0, 1.0 / (diagonal * lead))
        # The reflection is I - tau [1; u] [1; u]^T. With |u| <= 1 a tiny target does not underflow.
        tau, shrink = 0.0 - lead * scale * lead, diagonal * scale
        new[j] = diagonal
        if height == 1:
            u = lines[j] * shrink
            for c in range(j + 1, width):
                dot = (top[c] + u * lines[c]) * tau
                new[c], lines[c] = top[c] - dot, lines[c] - dot * u
            continue
        for i in range(active):
            lines[i * width + j] *= shrink
        for c in range(j + 1, width):
            dot = top[c]
            for i in range(active):
                dot += lines[i * width + j] * lines[i * width + c]
            dot *= tau
            new[c] = top[c] - dot
            for i in range(active):
                lines[i * width + c] -= dot * lines[i * width + j]


@stage
def join_means(a: Vectors, b: Vectors, out: Vectors, line: Vectors, width: int) -> None:
    """Join the parts of two states from `origin` on; `line` gets the spread between them.

    The new mean starts from the heavier one, so that a light outlier costs it no digits.
    """
    a_weight, b_weight = a[2 * width], b[2 * width]
    total, swap = a_weight + b_weight, b_weight > a_weight
    share = where(total == 0.0, 0.0, where(swap, a_weight, b_weight) / total)
    root, move = sqrt(where(swap, b_weight, a_weight) * share), where(swap, 0.0 - share, share)
    for c in range(width):
        gap = (b[c] - a[c]) + (b[width + c] - a[width + c])
        origin, drift = where(swap, b[c], a[c]), where(swap, b[width + c], a[width + c]) + move * gap
        line[c], out[c] = gap * root, origin + drift
        out[width + c] = (origin - out[c]) + drift
    out[2 * width], out[2 * width + 1] = total, a[2 * width + 1] + b[2 * width + 1]


@stage
def add_row(job: Job, row: Vectors, source: Vectors, target: Vectors, spare: Vectors) -> None:
    """target = source with the tile's row that starts at `row`. `spare` has a drift of zero."""
    features, width, step, root = job.at.features, job.at.columns - 1, job.at.tile_step, row[0]
    means, present = (features + 1) * width, root != 0.0
    own = spare + means
    own[2 * width], own[2 * width + 1] = root * root, where(present, 1.0, 0.0)
    if job.intercept:
        for c in range(width):
            own[c] = where(present, row[(c + 1) * step], 0.0)
    join_means(source + means, own, target + means, spare, width)
    if not job.intercept:
        for c in range(width):
            spare[c] = where(present, row[(c + 1) * step] * root, 0.0)
    fold(spare, 1, source + width, target + width, features, width)


@stage
def scatter(address: int, kind: int, places: Integers, step: int, start: int, values: Vectors, count: int) -> None:
    """out[places[lane] * step + start + i] = values[i][lane], for i < count and each place that is not negative."""
    for lane in range(LANES):
        first, own = places[lane] * step + start, doubles(values) + lane
        if places[lane] < 0:
            continue
        for i in range(count):
            if kind == SINGLE:
                singles(address)[first + i] = own[i * LANES]
            elif kind == DOUBLE:
                doubles(address)[first + i] = own[i * LANES]
            else:
                integers(address)[first + i] = own[i * LANES]


@stage
def certify(job: Job, work: Vectors, state: Vectors) -> None:
    """Put the reciprocals of the diagonal in `inverse`, and 1 in accepted[0] where the rank is surely full.

    It is `tolerances.judge_design`'s test, with the sum of D roots bounded by the root of D times the sum.
    """
    features, width = job.at.features, job.at.columns - 1
    R, origin, reciprocals = state + width, state + (features + 1) * width, work + job.at.inverse
    line, weight, fragility, magnitude = work + job.at.scratch, origin[2 * width], splat(0.0), splat(0.0)
    for j in range(features):
        reciprocals[j] = 1.0 / R[j * width + j]
    for j in range(features):
        scale, squares = weight * origin[j] * origin[j], reciprocals[j] * reciprocals[j]
        for i in range(j + 1):
            scale += R[i * width + j] * R[i * width + j]
        line[j] = reciprocals[j]
        for c in range(j + 1, features):  # line j of the inverse
            total = splat(0.0)
            for i in range(j, c):
                total -= line[i] * R[i * width + c]
            line[c] = total * reciprocals[c]
            squares += line[c] * line[c]
        fragility, magnitude = fragility + squares * scale, magnitude + squares
    full_rank = fragility * (features * job.cutoff * job.cutoff) < RANK_MARGIN * RANK_MARGIN
    determined = (origin[2 * width + 1] > features + job.intercept - 0.5) | (work[job.at.state + RIDGE] > 0.0)
    work[job.at.accepted] = where(full_rank & determined & (magnitude < RANGE) & (weight > 1 / RANGE), 1.0, 0.0)


@stage
def answer(windows: Windows, work: Vectors, state: Vectors, places: Integers, unsettled: Vectors) -> None:
    """Solve the state and write its results. unsettled[0] becomes 1 where a window needs more care."""
    job = windows.tail
    features, targets, width = job.at.features, job.at.targets, job.at.columns - 1
    R, origin, reciprocals = state + width, state + (features + 1) * width, work + job.at.inverse
    centre, drift, coef, out = work + job.at.shift, work + job.at.raw, work + job.at.coef, work + job.at.scratch
    certify(job, work, state)
    rows = origin[2 * width + 1]
    enough = rows > max(windows.min_rows, 1) - 0.5
    for c in range(width):
        centre[c] = to_single(origin[c]) if job.single else origin[c]
        drift[c] = (origin[c] - centre[c]) + origin[width + c]
    scatter(job.out_centre, job.single, places, features, 0, centre, features)
    for k in range(targets):
        offset, intercept = drift[features + k], centre[features + k]
        for j in range(features - 1, -1, -1):
            value = R[j * width + features + k]
            for c in range(j + 1, features):
                value -= R[j * width + c] * coef[c]
            coef[j] = value = value * reciprocals[j]
            offset, intercept = offset - value * drift[j], intercept - value * centre[j]
        accepted = enough & (work[job.at.accepted] != 0.0) & (offset * 0.0 == 0.0)
        for j in range(features):
            coef[j] = where(accepted, coef[j], math.nan)
        out[2] = offset = where(accepted, offset, math.nan)
        out[0], out[1], out[4] = intercept + offset, centre[features + k], rows
        out[3] = where(accepted, float(features), where(enough, float(UNSETTLED), 0.0))
        unsettled[0] = where(out[3] < 0.0, 1.0, unsettled[0])
        scatter(job.out_coef, job.single, places, targets * features, k * features, coef, features)
        scatter(job.out_intercept, job.single, places, targets, k, out, 1)
        scatter(job.out_level, job.single, places, 2 * targets, 2 * k, out + 1, 2)
        scatter(job.out_counts, INTEGER, places, 2 * targets, 2 * k, out + 3, 2)


@stage
def scan_head(windows: Windows, work: Vectors, first: int, states: Vectors, spare: Vectors) -> None:
    """State i gets the head's rows from i on. The rows past the last of them go straight into that one."""
    job, size, last = windows.head, windows.size, windows.tail.rows - 1
    locate(job, work, first, 1)
    clear(states + last * size, size)
    for stop in range(job.rows, 0, -job.at.tile_rows):
        start = max(0, stop - job.at.tile_rows)
        load_tile(job, work, start, stop - start, 0, job.rows)
        for row in range(stop - 1, start - 1, -1):
            source, target = states + min(row + 1, last) * size, states + min(row, last) * size
            add_row(job, work + (job.at.tile + row - start), source, target, spare)


@stage
def start_prefix(windows: Windows, work: Vectors, first: int, prefix: Vectors, core: Vectors) -> None:
    """The ridge, with the core below: that way round, a ridge that dwarfs the data leaves coef its digits."""
    job = windows.tail
    features, width, size = job.at.features, job.at.columns - 1, windows.size
    load_ridges(job, work)
    clear(prefix, size)
    clear(core, width)
    for lane in range(LANES):
        own = doubles(windows.cores) + min(first + lane, job.count - 1) * (size - width)
        for i in range(size - width):
            doubles(core + (width + i))[lane] = own[i]
    for j in range(features):
        prefix[(j + 1) * width + j] = sqrt(work[job.at.state + RIDGE])
    fold(core, features + 1, prefix + width, prefix + width, features, width)
    for i in range((features + 1) * width, size):
        prefix[i] = core[i]


@stage
def fit_windows(windows: Windows, work: Vectors, task: int, fresh: bool) -> None:
    """A task is `task_size` consecutive blocks."""
    job, size = windows.tail, windows.size
    at, states = job.at, work + (job.at.size + 2)
    places, unsettled = integers(work + at.size), work + (at.size + 1)
    prefix, window, spare = states + job.rows * size, states + (job.rows + 1) * size, states + (job.rows + 2) * size
    width = at.columns - 1
    means = (at.features + 1) * width
    if fresh:
        prepare(job, work)
        clear(spare, size)
    for first in range(task * job.task_size, min((task + 1) * job.task_size, job.count), LANES):
        lanes, unsettled[0] = min(LANES, job.count - first), splat(0.0)
        if windows.head.rows:
            scan_head(windows, work, first, states, spare)
        locate(job, work, first, 1)
        start_prefix(windows, work, first, prefix, window)
        for row in range(job.rows):
            if row % at.tile_rows == 0:
                load_tile(job, work, row, min(at.tile_rows, job.rows - row), 0, job.rows)
            add_row(job, work + (at.tile + row % at.tile_rows), prefix, prefix, spare)
            if windows.head.rows:
                suffix = states + row * size
                join_means(prefix + means, suffix + means, window + means, suffix, width)
                fold(suffix, at.features + 1, prefix + width, window + width, at.features, width)
            for lane in range(LANES):
                exists = lane < lanes and row < integers(windows.lengths)[first + lane]
                places[lane] = integers(windows.places)[first + lane] + row if exists else -1
            answer(windows, work, window if windows.head.rows else prefix, places, unsettled)
        for lane in range(lanes):
            integers(windows.pending)[first + lane] = doubles(unsettled)[lane]
