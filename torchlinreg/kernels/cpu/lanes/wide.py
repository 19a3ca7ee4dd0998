"""The kernel for many wide problems, one in each lane. `portable.dual` explains the method.

The whole of [Z y] lies in the tile, row by row. The Cholesky factor has a term for each row.
"""

import ctypes
import math
from typing import Annotated, Any

from ....problem import Omit, tolerances
from ..simd.certificates import judge_cancellation, judge_rows, judge_step
from ..simd.job import (
    CONTRACTION,
    RANK,
    RIDGE,
    ROWS,
    STATE_SIZE,
    USABLE,
    JobRecord,
    integer_fields,
    record_type,
    round_up,
)
from ..simd.places import clear, locate
from ..simd.stage import call_at, stage
from ..simd.vector import BLOCK, LANES, Vectors, any_lane, integers, splat, sqrt, to_single, where
from .cholesky import back_substitute, decompose, inverse_diagonal, load_ridges, store, substitute
from .products import add_products

RUN = 32  # columns centred and multiplied at a time, while they are in the cache
_OMIT_IN_X = int(Omit.IN_X)


class WideRecord(ctypes.Structure):
    """`job.x` and `job.y` are transposed, so that `gather` reads one row as a column."""

    _fields_ = [("job", JobRecord), *integer_fields("roots shares drift reach duals")]

    def allot(self, features: int, targets: int) -> None:
        at, rows = self.job.at, self.job.rows
        at.features, at.targets, at.terms, at.columns = features, targets, features + 1, features + 1 + targets
        at.gram_columns = at.gram_rows = round_up(rows, BLOCK)
        at.gram_step, at.tile_step = at.gram_columns | 1, at.columns | 1
        for record, name, size in (
            (at, "gram", at.gram_rows * at.gram_step),
            (at, "shift", at.columns),
            (at, "centred", at.columns),
            (self, "drift", at.columns),
            (at, "coef", targets * at.terms),
            (at, "accepted", targets),
            (at, "state", STATE_SIZE),
            (at, "scratch", max(BLOCK * at.gram_step, features + 5)),
            (self, "roots", rows),
            (self, "shares", rows),
            (self, "reach", rows),
            (self, "duals", targets * rows),
            (at, "bases", 4),
            (at, "tables", max(rows, at.columns) // LANES + 1),
            (at, "tile", at.gram_rows * at.tile_step),  # column 0 is unused
        ):
            setattr(record, name, at.size)
            at.size += size


Wide = Annotated[Any, record_type(WideRecord)]


@stage
def load_rows(wide: Wide, work: Vectors) -> None:
    """Read the problems, and each row's root and share of the weight. The total goes to shift[0]."""
    job = wide.job
    at, x, y, w, rows = job.at, job.x, job.y, job.weights, job.rows
    bases, count_up, roots = integers(work + at.bases), integers(work + at.tables), work + wide.roots
    if w.address:
        call_at(w.read, (w, bases + 2 * LANES, 0, 0, 0, rows, 1, 0, roots, 1, count_up, count_up))
    total, count = splat(0.0), splat(0.0)
    for n in range(rows):
        line, weight = work + (at.tile + n * at.tile_step), roots[n] if w.address else splat(1.0)
        call_at(x.read, (x, bases, 0, 0, 0, at.features, 1, 2 * x.column_step, line + 1, 1, count_up, count_up))
        call_at(y.read, (y, bases + LANES, 0, 0, 0, at.targets, 1, 0, line + at.terms, 1, count_up, count_up))
        for lane in range(LANES):
            bases[lane] += x.column_step
            bases[LANES + lane] += y.column_step
        kept = splat(1.0)
        for c in range(1, 0 if not job.omit else at.terms if job.omit == _OMIT_IN_X else at.columns):
            kept = where(line[c] == line[c], kept, 0.0)
        weight = where(weight < 0.0, math.nan, weight) * kept
        roots[n], total, count = weight, total + weight, count + where(weight != 0.0, 1.0, 0.0)
    for n in range(rows):
        work[wide.shares + n], roots[n] = roots[n] / total, sqrt(roots[n])
    work[at.shift], work[at.state + ROWS] = total, count


@stage
def centre_column(wide: Wide, work: Vectors, c: int) -> None:
    job = wide.job
    column, step, roots, shares = work + (job.at.tile + c), job.at.tile_step, work + wide.roots, work + wide.shares
    centre, drift, squares = splat(0.0), splat(0.0), splat(0.0)
    if job.intercept:
        for n in range(job.rows):
            centre += where(roots[n] != 0.0, column[n * step], 0.0) * shares[n]
        centre = to_single(centre) if job.single else centre
        for n in range(job.rows):
            drift += where(roots[n] != 0.0, column[n * step] - centre, 0.0) * shares[n]
    for n in range(job.rows):
        value = where(roots[n] != 0.0, (column[n * step] - centre - drift) * roots[n], 0.0)
        column[n * step] = value
        squares += value * value
    work[job.at.shift + c], work[wide.drift + c], work[job.at.centred + c] = centre, drift, squares


@stage
def factor_rows(wide: Wide, work: Vectors) -> None:
    """Centre the columns, then factor and certify the Gram matrix of the rows."""
    job = wide.job
    at, rows, state, roots = job.at, job.rows, work + job.at.state, work + wide.roots
    gram, step, tile, tile_step = work + at.gram, at.gram_step, work + at.tile, at.tile_step
    clear(gram, at.gram_rows * step)
    for first in range(1, at.columns, RUN):
        for c in range(first, min(first + RUN, at.columns)):
            centre_column(wide, work, c)
        length = min(RUN, at.terms - first)
        for i in range(0, rows if length > 0 else 0, BLOCK):
            a, height = tile + (i * tile_step + first), min(BLOCK, rows - i)
            for j in range(0, i + 1, BLOCK):
                b = tile + (j * tile_step + first)
                add_products(a, tile_step, height, b, tile_step, i == j, length, gram + (i * step + j), step, 1.0)
    ridge, weight, trace, scales = state[RIDGE], work[at.shift], splat(0.0), splat(0.0)
    for c in range(1, at.terms):
        trace += work[at.centred + c]
        scales += work[at.centred + c] + weight * work[at.shift + c] * work[at.shift + c]
        work[at.centred + c] += ridge
    typical, diagonal = trace / state[ROWS] + ridge, work + wide.shares
    for i in range(rows):
        line, along = gram + i * step, roots[i] * typical / weight
        line[i] += where(roots[i] != 0.0, ridge, typical)
        for j in range(i + 1 if job.intercept else 0):
            line[j] += along * roots[j]
        diagonal[i] = line[i]
    decompose(gram, step, rows, rows)
    inverse_diagonal(gram, step, rows, work + at.scratch, work + wide.reach)
    reach, inflation = splat(0.0), splat(0.0)
    for n in range(rows):
        reach += where(roots[n] != 0.0, work[wide.reach + n], 0.0)
        inflation += work[wide.reach + n] * diagonal[n]
    contraction, usable = judge_rows(inflation, reach, scales, ridge, float(rows), job.noise, job.cutoff)
    state[CONTRACTION], state[USABLE] = contraction, where(usable, 1.0, 0.0)


@stage
def solve_target(wide: Wide, work: Vectors, k: int) -> None:
    job = wide.job
    at, rows, state, squares = job.at, job.rows, work + job.at.state, work + job.at.centred
    tile, step, rest, change = work + at.tile, at.tile_step, work + at.scratch, work + wide.reach
    coef, dual = work + (at.coef + k * at.terms), work + (wide.duals + k * rows)
    heaviest, fourths, blank = splat(0.0), splat(0.0), splat(0.0)
    for c in range(1, at.terms):
        heaviest, fourths = where(squares[c] > heaviest, squares[c], heaviest), fourths + squares[c] * squares[c]
    clear(coef, at.terms)
    clear(dual, rows)
    for refinement in range(tolerances.MAX_REFINEMENTS + 1):
        for n in range(rows):
            rest[n] = tile[n * step + at.terms + k] - state[RIDGE] * dual[n]
            blank = where(tile[n * step + at.terms + k] != 0.0, 1.0, blank)
        for n in range(0, rows if refinement else 0, BLOCK):
            add_products(coef + 1, 0, 1, tile + (n * step + 1), step, False, at.features, rest + n, 0, -1.0)
        substitute(work + at.gram, at.gram_step, rest, 1, 0, rows)
        back_substitute(work + at.gram, at.gram_step, rest, rows)
        moved, size, duals, offset = splat(0.0), splat(0.0), splat(0.0), work[wide.drift + at.terms + k]
        for n in range(rows):
            change[n], dual[n] = rest[n], dual[n] + rest[n]
            moved, duals = moved + state[RIDGE] * rest[n] * rest[n], duals + dual[n] * dual[n]
        for c in range(1, at.terms):
            even, odd = splat(0.0), change[0] * tile[c] if rows & 1 else splat(0.0)
            for n in range(rows & 1, rows, 2):
                even, odd = even + change[n] * tile[n * step + c], odd + change[n + 1] * tile[(n + 1) * step + c]
            coef[c] += even + odd
            moved += (even + odd) * (even + odd)
            size, offset = size + squares[c] * coef[c] * coef[c], offset - coef[c] * work[wide.drift + c]
        coef[0], size = offset, where(size < squares[at.terms + k], squares[at.terms + k], size)
        hopeful = (state[USABLE] != 0.0) & judge_cancellation(fourths / state[ROWS], duals, size, job.accuracy)
        accepted = hopeful & judge_step(state[CONTRACTION], heaviest * moved, size, blank == 0.0, job.accuracy)
        work[at.accepted + k] = where(accepted, 1.0, 0.0)
        if not any_lane(hopeful & (work[at.accepted + k] == 0.0)):
            return


@stage
def fit_wide(wide: Wide, work: Vectors, task: int, fresh: bool) -> None:
    """A task is `task_size` consecutive problems."""
    job = wide.job
    at, state = job.at, work + job.at.state
    if fresh:
        for i in range(max(job.rows, at.columns)):
            integers(work + at.tables)[i] = i
        clear(work + (at.tile + job.rows * at.tile_step), (at.gram_rows - job.rows) * at.tile_step)
    for first in range(task * job.task_size, min((task + 1) * job.task_size, job.count), LANES):
        locate(job, work, first, 1)
        load_ridges(job, work)
        load_rows(wide, work)
        factor_rows(wide, work)
        for k in range(at.targets):
            solve_target(wide, work, k)
        state[RANK] = where(state[RIDGE] > 0.0, float(at.features), state[ROWS] - float(job.intercept))
        store(job, work, first)
