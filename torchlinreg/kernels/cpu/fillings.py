"""The rows' scores, and the fillings that `inference.sandwich` makes of them, for `summary`.

Clusters and lags take the rows one by one and in order, so their lanes hold the rows of one problem.
"""

import ctypes
from typing import Annotated, Any

from .lanes.products import add_gram
from .rounds import RoundsRecord
from .simd.job import Job, integer_fields, record_type
from .simd.stage import stage
from .simd.vector import LANES, Doubles, Vectors, doubles, integers, splat, sqrt, where

KINDS = {name: kind for kind, name in enumerate(["classical", "HC0", "HC1", "HC2", "HC3", "cluster", "HAC"])}
CLASSICAL, HC0, HC1, HC2, HC3, CLUSTER, HAC = KINDS.values()
# The peaks: the largest 1 / (1 - leverage), and 1 if a row that is used has no cluster.
INFLATION, UNLABELLED, PEAKS = range(3)


class SummaryRecord(ctypes.Structure):
    """The job's `ridges` are the clusters' codes. The last four are the addresses of the results.

    The sums of the last round are each target's squared error, and then a `filling` for each. The spare
    work space has a second tile and a line of factors. After it comes a `table` of `entries` lines of doubles, one for
    each cluster, or for each row of a window and their sum. A line holds a count, then K × terms scores.
    """

    _fields_ = [
        ("rounds", RoundsRecord),
        *integer_fields("kind filling table entries"),
        ("accuracy", ctypes.c_double),
        *integer_fields("out_lines out_numbers out_filling out_root"),
    ]


Summary = Annotated[Any, record_type(SummaryRecord)]


@stage
def whiten_tile(job: Job, work: Vectors, rows: int) -> None:
    """Solve L u = row in place, for four rows and two columns at a time."""
    at = job.at
    gram, step, odd = work + at.gram, at.tile_step, at.terms % 2
    for n in range(0, rows, 4):
        tile = work + (at.tile + n)
        for row in range(4 * odd):
            tile[row] *= gram[0]
        for i in range(odd, at.terms, 2):
            upper, lower, u, v = (
                gram + i * at.gram_step,
                gram + (i + 1) * at.gram_step,
                tile + i * step,
                tile + (i + 1) * step,
            )
            u0, u1, u2, u3, v0, v1, v2, v3 = u[0], u[1], u[2], u[3], v[0], v[1], v[2], v[3]
            for j in range(i):
                x, p, q = tile + j * step, upper[j], lower[j]
                u0, u1, u2, u3 = u0 - x[0] * p, u1 - x[1] * p, u2 - x[2] * p, u3 - x[3] * p
                v0, v1, v2, v3 = v0 - x[0] * q, v1 - x[1] * q, v2 - x[2] * q, v3 - x[3] * q
            u[0], u[1], u[2], u[3], v[0], v[1], v[2], v[3] = u0, u1, u2, u3, v0, v1, v2, v3
            for row in range(4):
                u[row] *= upper[i]
                v[row] = (v[row] - u[row] * lower[i]) * lower[i + 1]


@stage
def find_factors(record: Summary, work: Vectors, rows: int, factors: Vectors) -> None:
    """What HC2 and HC3 multiply the residuals by."""
    job, peak = record.rounds.job, work + (record.rounds.peaks + INFLATION)
    for n in range(rows):
        factors[n] = splat(1.0)
    if record.kind != HC2 and record.kind != HC3:
        return
    for c in range(1 - job.intercept, job.at.terms):
        u = work + (job.at.tile + c * job.at.tile_step)
        for n in range(rows):
            factors[n] -= u[n] * u[n]
    for n in range(rows):
        inflation = 1.0 / where(factors[n] > 0.0, factors[n], 0.0)
        peak[0] = where(inflation > peak[0], inflation, peak[0])
        factors[n] = sqrt(inflation) if record.kind == HC2 else inflation


@stage
def add_filling(record: Summary, work: Vectors, rows: int, target: int) -> None:
    """Add the products of the second tile's columns."""
    rounds = record.rounds
    at = rounds.job.at
    filling = work + (rounds.sums + at.targets + target * record.filling)
    add_gram(rounds.job, work + (rounds.spare - at.tile), rows, 0, at.terms, filling)


@stage
def line_of(record: Summary, work: Vectors, entry: int) -> Doubles:
    at = record.rounds.job.at
    return doubles(work + record.rounds.size) + entry * (1 + at.targets * at.terms)


@stage
def add_to_clusters(record: Summary, work: Vectors, row: int, rows: int, target: int) -> None:
    rounds = record.rounds
    job, at = rounds.job, rounds.job.at
    codes, step = integers(work + (at.bases + 3))[0], at.tile_step * LANES
    for n in range(rows):
        for lane in range(LANES):
            if doubles(work + (at.tile + n))[lane] > 0.0:
                code = integers(codes + (row + lane * rows + n) * job.ridges.row_step)[0]
                if code < 0:
                    work[rounds.peaks + UNLABELLED] = splat(1.0)
                    continue
                line, scores = line_of(record, work, code), doubles(work + (rounds.spare + n)) + lane
                line[0], sums = 1.0, line + (1 + target * at.terms)
                for c in range(at.terms):
                    sums[c] += scores[c * step]


@stage
def slide_window(record: Summary, work: Vectors, rows: int, target: int) -> None:
    """Replace each usable row's scores by their sum over the window that ends there.

    The table is a ring of the window's rows. Its last line has their sum, and the place of the oldest.
    """
    at, length = record.rounds.job.at, record.entries - 1
    last, step, start = line_of(record, work, length), at.tile_step * LANES, 1 + target * at.terms
    window, oldest = last + start, int(last[0])
    for lane in range(LANES):
        for n in range(rows):
            if doubles(work + (at.tile + n))[lane] > 0.0:
                old, scores = line_of(record, work, oldest) + start, doubles(work + (record.rounds.spare + n)) + lane
                for c in range(at.terms):
                    new = scores[c * step]
                    scores[c * step] = window[c] = window[c] + (new - old[c])
                    old[c] = new
                oldest = oldest + 1 if oldest + 1 < length else 0
    if target == at.targets - 1:
        last[0] = oldest


@stage
def add_scores(record: Summary, work: Vectors, row: int, rows: int) -> None:
    """The tile holds the shifted rows and their residuals."""
    rounds = record.rounds
    job, at = rounds.job, rounds.job.at
    tile, step, scores = work + at.tile, at.tile_step, work + rounds.spare
    factors = scores + at.gram_columns * step
    if record.kind != CLASSICAL:
        whiten_tile(job, work, rows)
        find_factors(record, work, rows, factors)
    for k in range(at.targets):
        residuals, errors = tile + (at.terms + k) * step, splat(0.0)
        for n in range(rows):
            errors += residuals[n] * residuals[n]
        work[rounds.sums + k] += errors
        if record.kind == CLASSICAL:
            continue
        for n in range(rows):
            residuals[n] *= factors[n]
        for c in range(at.terms):
            for n in range(rows):
                scores[c * step + n] = tile[c * step + n] * residuals[n]
        if record.kind == CLUSTER:
            add_to_clusters(record, work, row, rows, k)
            continue
        if record.kind == HAC:
            slide_window(record, work, rows, k)
        add_filling(record, work, rows, k)


@stage
def empty_table(record: Summary, work: Vectors) -> float:
    """Add what the table holds to the fillings, spread over the lanes. Returns the number of clusters."""
    rounds, lines, count = record.rounds, record.entries, 0.0
    at = rounds.job.at
    width, tile = at.targets * at.terms, doubles(work + rounds.spare)
    if record.kind == HAC:  # the windows that reach past the last row
        lines -= 1
        last = line_of(record, work, lines)
        for age in range(lines):
            old = line_of(record, work, (int(last[0]) + age) % lines)
            for i in range(1, 1 + width):
                old[i] = last[i] = last[i] - old[i]
    for first in range(0, lines, at.tile_rows * LANES):
        size = min(at.tile_rows * LANES, lines - first)
        rows = -(-size // LANES)
        for k in range(at.targets):
            for c in range(at.terms):
                work[rounds.spare + c * at.tile_step + rows - 1] = splat(0.0)
            for entry in range(size):
                line = line_of(record, work, first + entry) + (1 + k * at.terms)
                for c in range(at.terms):
                    tile[c * at.tile_step * LANES + entry] = line[c]
            add_filling(record, work, rows, k)
    for entry in range(lines):
        count += line_of(record, work, entry)[0]
    return count
