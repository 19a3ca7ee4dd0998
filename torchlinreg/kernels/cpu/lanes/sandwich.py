"""`Backend.sum_scores`. A lane holds a problem or, with `segments`, some rows of one."""

import ctypes
from typing import Annotated, Any

from ....problem.statistics import HIGH_LEVERAGE
from ..simd.job import DOUBLE, JobRecord, integer_fields, record_type
from ..simd.places import clear, locate
from ..simd.stage import stage
from ..simd.vector import LANES, Vectors, any_lane, integers, splat, sqrt, sum_lanes, where
from .output import read, write
from .products import add_gram
from .rows import scatter
from .tile import load_tile, prepare, shift_tile, subtract_fit


class ScoresRecord(ctypes.Structure):
    """The addresses of a contiguous `WhitenedFit` with a centre for each target, and of the results.

    `out_sums` gets the numbers of `ScoreSums.view` for each segment. The other fields are places in the work space.
    """

    _fields_ = [
        ("job", JobRecord),
        *integer_fields("power coef centre level unit origin drift weight inverse out_sums out_scores"),
        *integer_fields("at_root at_units at_whitened at_factors at_errors at_meats meat_size size"),
    ]

    def allot(self) -> None:
        at = self.job.at
        self.at_root = at.size  # the matrix that takes [1, x - origin] to u, and one vector to spare
        self.at_units = self.at_root + at.terms * at.terms + 1  # their reciprocals
        self.at_whitened = self.at_units + at.targets  # a tile of u, and one column to spare
        self.at_factors = self.at_whitened + (at.terms + 1) * at.tile_step  # two for each row: see `weigh_leverages`
        self.at_errors = self.at_factors + 2 * at.tile_step
        self.at_meats, self.meat_size = self.at_errors + at.targets, at.gram_columns * at.gram_step
        self.size = self.at_meats + (at.targets + 1) * self.meat_size


Scores = Annotated[Any, record_type(ScoresRecord)]


@stage
def read_fit(record: Scores, work: Vectors, first: int, lanes: int) -> bool:
    """Move the fit and the whitening to the terms [1, x - origin]. Returns whether the root is triangular."""
    at = record.job.at
    features, targets, terms = at.features, at.targets, at.terms
    shift, root, spare, triangular = work + at.shift, work + record.at_root, work + at.scratch, True
    read(record.origin, first * features, features, lanes, shift + 1, features)
    for k in range(targets):
        coef, place = work + (at.coef + k * terms), first * targets + k
        read(record.coef, place * features, targets * features, lanes, coef + 1, features)
        read(record.level, 2 * place, 2 * targets, lanes, spare, 2)
        shift[terms + k], coef[0] = spare[0], spare[1]
        read(record.centre, place * features, targets * features, lanes, spare + 1, features)
        for j in range(1, terms):
            coef[0] += (shift[j] - spare[j]) * coef[j]
        read(record.unit, place, targets, lanes, spare, 1)
        work[record.at_units + k] = 1.0 / spare[0]
    clear(root, terms * terms + 1)
    read(record.weight, first, 1, lanes, spare, 1)
    read(record.drift, first * features, features, lanes, spare + 1, features)
    root[0] = 1.0 / sqrt(spare[0]) if record.job.intercept else splat(0.0)
    for i in range(1, terms):
        row = root + i * terms
        read(record.inverse, (first * features + i - 1) * features, features * features, lanes, row + 1, features)
        for j in range(1, terms):
            root[j] -= spare[i] * row[j]
            triangular = triangular and (j >= i or not any_lane(row[j] != 0.0))
    return triangular


@stage
def whiten_tile(record: Scores, work: Vectors, rows: int, triangular: bool) -> None:
    """Multiply the tile by the root, for four rows and two columns at a time."""
    at = record.job.at
    step, terms = at.tile_step, at.terms
    for j in range(0, terms, 2):
        for n in range(0, rows, 4):
            u0 = u1 = u2 = u3 = v0 = v1 = v2 = v3 = splat(-0.0)
            for i in range(min(j + 2, terms) if triangular else terms):
                x, root = work + (at.tile + i * step + n), work + (record.at_root + i * terms + j)
                u0, u1, u2, u3 = u0 + x[0] * root[0], u1 + x[1] * root[0], u2 + x[2] * root[0], u3 + x[3] * root[0]
                v0, v1, v2, v3 = v0 + x[0] * root[1], v1 + x[1] * root[1], v2 + x[2] * root[1], v3 + x[3] * root[1]
            u, v = work + (record.at_whitened + j * step + n), work + (record.at_whitened + (j + 1) * step + n)
            u[0], u[1], u[2], u[3], v[0], v[1], v[2], v[3] = u0, u1, u2, u3, v0, v1, v2, v3


@stage
def weigh_leverages(record: Scores, work: Vectors, rows: int) -> bool:
    """Find what each residual is multiplied by, and after those a 1 for each row left out. Returns if any is."""
    at = record.job.at
    factors, unseen, found = work + record.at_factors, work + (record.at_factors + at.tile_step), splat(0.0)
    for n in range(rows):
        slack = splat(1.0)
        for j in range(at.terms):
            u = work[record.at_whitened + j * at.tile_step + n]
            slack -= u * u
        unseen[n] = where(slack < 1 - HIGH_LEVERAGE, 1.0, 0.0)
        factors[n] = where(slack < 1 - HIGH_LEVERAGE, 0.0, 1.0 / (sqrt(slack) if record.power == 1 else slack))
        found += unseen[n]
    return bool(any_lane(found != 0.0))


@stage
def multiply_rows(record: Scores, work: Vectors, rows: int, factors: Vectors) -> None:
    """Replace the tile's terms by the whitened ones, times a factor for each row."""
    at = record.job.at
    for j in range(at.terms):
        column, whitened = work + (at.tile + j * at.tile_step), work + (record.at_whitened + j * at.tile_step)
        for n in range(rows):
            column[n] = whitened[n] * factors[n]


@stage
def write_scores(record: Scores, work: Vectors, rows: int, target: int, first: int, spacing: int, lanes: int) -> None:
    """The tile's row n of each lane is row `first + lane * spacing + n` of all the problems' rows."""
    at = record.job.at
    table, width = integers(work + at.scratch), at.targets * at.terms
    for j in range(at.terms):
        table[j] = j * at.tile_step
    for n in range(rows):
        start, score = (first + n) * width + target * at.terms, work + (at.tile + n)
        if lanes == LANES:
            scatter(record.out_scores, DOUBLE, start, spacing * width, lanes, score, table, at.terms)
        else:
            for j in range(at.terms):
                write(record.out_scores, DOUBLE, start + j, spacing * width, lanes, score + table[j], 1)


@stage
def write_sums(record: Scores, work: Vectors, part: int, lanes: int) -> None:
    """With segments, the lanes are added up."""
    at = record.job.at
    terms, row = at.terms, work + at.scratch
    size, joins = at.targets + (at.targets + 1) * terms * terms, record.job.segments > 0
    for k in range(at.targets):
        row[0] = splat(sum_lanes(work[record.at_errors + k])) if joins else work[record.at_errors + k]
        write(record.out_sums, DOUBLE, part * size + k, size, lanes, row, 1)
    for k in range(at.targets + 1):
        meat = work + (record.at_meats + k * record.meat_size)
        for i in range(terms):
            for j in range(terms):
                total = meat[max(i, j) * at.gram_step + min(i, j)]
                row[j] = splat(sum_lanes(total)) if joins else total
            write(record.out_sums, DOUBLE, part * size + at.targets + (k * terms + i) * terms, size, lanes, row, terms)


@stage
def sum_group(record: Scores, work: Vectors, first: int, lanes: int, row: int, stop: int) -> None:
    """Rows row..stop of the `lanes` problems from `first` on. With segments, all lanes share the rows of one."""
    job, at = record.job, record.job.at
    shared, factors = job.segments > 0, work + record.at_factors
    locate(job, work, first, 0 if shared else 1)
    triangular = read_fit(record, work, first, lanes)
    clear(work + record.at_errors, record.size - record.at_errors)
    while row < stop:
        rows = max(1, min(at.tile_rows, (stop - row) // (LANES if shared else 1)))
        shift_tile(job, work, rows, load_tile(job, work, row, rows, rows if shared else 0, stop))
        subtract_fit(job, work, rows)
        whiten_tile(record, work, rows, triangular)
        if record.power and weigh_leverages(record, work, rows):
            multiply_rows(record, work, rows, factors + at.tile_step)
            add_gram(job, work, rows, 0, at.terms, work + (record.at_meats + at.targets * record.meat_size))
        for k in range(at.targets):
            residuals, errors = work + (at.tile + (at.terms + k) * at.tile_step), splat(0.0)
            for n in range(rows):
                residual = residuals[n] * work[record.at_units + k]
                residuals[n], errors = residual * factors[n] if record.power else residual, errors + residual * residual
            work[record.at_errors + k] += errors
            multiply_rows(record, work, rows, residuals)
            if record.out_scores:
                spacing, used = (rows, min(LANES, stop - row)) if shared else (job.rows, lanes)
                write_scores(record, work, rows, k, first * job.rows + row, spacing, used)
            else:
                add_gram(job, work, rows, 0, at.terms, work + (record.at_meats + k * record.meat_size))
        row += rows * (LANES if shared else 1)


@stage
def sum_scores(record: Scores, work: Vectors, task: int, fresh: bool) -> None:
    """A task is `task_size` consecutive problems, or segments of problems."""
    job, start = record.job, task * record.job.task_size
    if fresh:
        prepare(job, work)
    if job.segments:
        for part in range(start, min(start + job.task_size, job.count * job.segments)):
            problem, row = part // job.segments, part % job.segments * job.segment_rows
            sum_group(record, work, problem, 1, row, min(row + job.segment_rows, job.rows))
            write_sums(record, work, part, 1)
    else:
        for first in range(start, min(start + job.task_size, job.count), LANES):
            sum_group(record, work, first, min(LANES, job.count - first), 0, job.rows)
            write_sums(record, work, first, min(LANES, job.count - first))
