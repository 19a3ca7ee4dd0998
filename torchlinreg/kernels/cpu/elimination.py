"""The kernel for `least_norm`, one problem at a time. `portable.elimination` explains the method."""

import ctypes
import math
from typing import Annotated, Any

from ...tolerances import DOUBLE_CUTOFF, EXCHANGE_ABOVE, TIE
from .job import integer_fields, record_type
from .simd import Doubles, doubles, integers
from .stage import stage

OPEN, BASIS, DEPENDENT = 0, 1, 2


class EliminationRecord(ctypes.Structure):
    """The addresses of an `Elimination`'s contiguous parts and of the results, and their sizes."""

    _fields_ = integer_fields(
        "task_size size count rows features targets slots "
        "factor floors cutoffs slacks max_ranks coef ranks "
        # The work space, counted in doubles: see `allot`.
        "scaled lines clean table gram scales spreads units variances status order vectors"
    )

    def allot(self) -> None:
        m, d, r = self.rows, self.features, self.slots
        p = d + self.targets
        sizes = dict(
            scaled=d * m,  # each column over its rounding scale
            lines=p * (m + r),  # each column's residual, then its coefficients on the basis
            clean=d * r,  # the coefficients of dependent columns, without those that are noise
            table=p * r,  # the same in the units of the norm, for the targets too
            gram=r * r,
            scales=p, spreads=d, units=d, variances=r, status=p,
            order=2 * d,  # the basis, then the dependent columns; twice, for the exchanges
            vectors=d + r + m,
        )  # fmt: skip
        for name, size in sizes.items():
            setattr(self, name, self.size)
            self.size += size


Job = Annotated[Any, record_type(EliminationRecord)]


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
def scale_columns(job: Job, work: Doubles, problem: int) -> None:
    m, features = job.rows, job.features
    columns = features + job.targets
    factor = doubles(job.factor) + problem * m * columns
    for c in range(columns):
        line, largest = work + (job.lines + c * (m + job.slots)), 1e-300
        for i in range(m):
            largest = max(largest, abs(factor[i * columns + c]))
        floor = doubles(job.floors)[problem * features + c] if c < features else 0.0
        largest = max(largest, floor)
        shrink = 1.0 / largest
        for i in range(m):
            line[i] = factor[i * columns + c] * shrink
        squares = dot(line, line, m)
        scale = math.sqrt(squares + (floor * shrink) ** 2)
        shrink = 1.0 / scale if scale else 0.0
        for i in range(m + job.slots):
            line[i] = line[i] * shrink if i < m else 0.0
        work[job.scales + c] = scale * largest if scale else 1.0
        integers(work + job.status)[c] = OPEN
        if c < features:
            work[job.spreads + c] = math.sqrt(squares) * shrink
            for i in range(m):
                work[job.scaled + c * m + i] = line[i]


@stage
def eliminate(job: Job, work: Doubles, cutoff: float, max_rank: int) -> int:
    """Sort the columns into a basis and those that depend on it. Returns the rank."""
    m, features, slots = job.rows, job.features, job.slots
    status, order, variances = (integers(work + job.status), integers(work + job.order), work + job.variances)
    rank, dependents = 0, 0
    while True:
        best, best_squares = -1, 0.0
        for c in range(features):
            if status[c] != OPEN:
                continue
            line, size = work + (job.lines + c * (m + slots)), 1.0
            squares = dot(line, line, m)
            for i in range(rank):
                size += abs(line[m + i])
            if squares <= (cutoff * size) ** 2 or rank >= min(max_rank, slots):
                dependents += 1
                status[c], order[features - dependents] = DEPENDENT, c
                noise = (2 * math.sqrt(squares) + DOUBLE_CUTOFF * size) ** 2
                for i in range(slots):
                    real = i < rank and line[m + i] ** 2 > noise * variances[i]
                    work[job.clean + c * slots + i] = line[m + i] if real else 0.0
            elif squares * (1 - TIE * c) > best_squares * (1 - TIE * best):
                best, best_squares = c, squares
        if best < 0:
            return rank
        pivot, inverse = work + (job.lines + best * (m + slots)), 1.0 / best_squares
        status[best], order[rank], pivot[m + rank], variances[rank] = BASIS, best, -1.0, 0.0
        rank += 1
        for i in range(rank):
            variances[i] += pivot[m + i] ** 2 * inverse
        for c in range(features + job.targets):
            if status[c] == OPEN:
                line = work + (job.lines + c * (m + slots))
                add_multiple(line, -dot(line, pivot, m) * inverse, pivot, m + rank)


@stage
def exchange(job: Job, work: Doubles, rank: int, noise: float) -> None:
    """Swap dependent columns into the basis until no entry of the table is large."""
    table, order, free = (work + job.table, integers(work + job.order) + job.features, job.features - rank)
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
        for g in range(free + job.targets):
            if g != f:
                line, limit = table + g * rank, noise if g < free else 0.0
                share, line[i] = line[i], 0.0
                for j in range(rank):
                    value = line[j] + share * pivot[j]
                    line[j] = 0.0 if abs(value) <= limit * abs(line[j]) else value


@stage
def factor_table(job: Job, work: Doubles, rank: int) -> None:
    """The Cholesky factor of I + T^T T, with reciprocals on its diagonal."""
    for i in range(rank):
        line = work + (job.gram + i * rank)
        for j in range(i + 1):
            line[j] = 1.0 if i == j else 0.0
        for f in range(job.features - rank):
            row = work + (job.table + f * rank)
            add_multiple(line, row[i], row, i + 1)
        for j in range(i + 1):
            other = work + (job.gram + j * rank)
            value = line[j] - dot(line, other, j)
            line[j] = value * other[j] if j < i else 1.0 / math.sqrt(value)


@stage
def spread_over_columns(job: Job, work: Doubles, rank: int, target: int) -> None:
    """vectors[:D] = the x of least norm with x_basis + T^T x_free = the target's line of the table."""
    features, free, gram = job.features, job.features - rank, work + job.gram
    x, rest = work + job.vectors, work + (job.vectors + features)
    for j in range(features):
        x[j] = 0.0
    for _ in range(2):  # the second round makes up for the squared condition number
        for i in range(rank):
            rest[i] = work[job.table + (free + target) * rank + i] - x[i]
        for f in range(free):
            add_multiple(rest, -x[rank + f], work + (job.table + f * rank), rank)
        for i in range(rank):
            rest[i] = (rest[i] - dot(gram + i * rank, rest, i)) * gram[i * rank + i]
        for i in range(rank - 1, -1, -1):
            rest[i] *= gram[i * rank + i]
            add_multiple(rest, -rest[i], gram + i * rank, i)
            x[i] += rest[i]
        for f in range(free):
            x[rank + f] += dot(work + (job.table + f * rank), rest, rank)


@stage
def try_units(job: Job, work: Doubles, problem: int, rank: int, attempt: int) -> bool:
    """Give each open target its least-norm answer if that keeps the fit. Returns whether all did."""
    m, features, slots, cutoff = job.rows, job.features, job.slots, doubles(job.cutoffs)[problem]
    first, status, units = integers(work + job.order), integers(work + job.status), work + job.units
    order, x, change = first + features, work + job.vectors, work + (job.vectors + features + slots)
    for c in range(features):
        order[c], spread = first[c], work[job.spreads + c]
        units[c] = work[job.scales + c] if attempt < 2 else 1.0 / spread if spread else 1.0
    for f in range(features - rank + job.targets):
        c = order[rank + f] if rank + f < features else rank + f
        line = work + (job.lines + c * (m + slots) + m)
        if attempt == 0 and c < features:
            line = work + (job.clean + c * slots)
        for i in range(rank):
            work[job.table + f * rank + i] = line[i] * (units[c] if c < features else 1.0) / units[order[i]]
    exchange(job, work, rank, cutoff if attempt == 0 else 0.0)
    factor_table(job, work, rank)
    settled = True
    for k in range(job.targets):
        if status[features + k] != OPEN:
            continue
        spread_over_columns(job, work, rank, k)
        basic = work + (job.lines + (features + k) * (m + slots) + m)
        allowed = doubles(job.slacks)[problem]
        for i in range(m):
            change[i] = 0.0
        for j in range(features):
            x[j] *= units[order[j]]
            add_multiple(change, x[j], work + (job.scaled + order[j] * m), m)
            allowed -= cutoff / 4 * abs(x[j]) * work[job.spreads + order[j]]
            if j < rank:
                add_multiple(change, -basic[j], work + (job.scaled + first[j] * m), m)
                allowed += 4 * cutoff * abs(basic[j])
        if math.sqrt(dot(change, change, m)) <= allowed:
            status[features + k] = DEPENDENT
            coef = doubles(job.coef) + (problem * job.targets + k) * features
            for j in range(features):
                coef[order[j]] = x[j] * (work[job.scales + features + k] / work[job.scales + order[j]])
        else:
            settled = False
    return settled


@stage
def least_norm(job: Job, work: Doubles, task: int, fresh: bool) -> None:
    """A task is `task_size` consecutive problems."""
    m, features, order = job.rows, job.features, integers(work + job.order)
    for problem in range(task * job.task_size, min((task + 1) * job.task_size, job.count)):
        scale_columns(job, work, problem)
        rank = eliminate(job, work, doubles(job.cutoffs)[problem], integers(job.max_ranks)[problem])
        integers(job.ranks)[problem] = rank
        for k in range(job.targets):  # the answer on the basis alone, should no attempt hold
            coef = doubles(job.coef) + (problem * job.targets + k) * features
            basic = work + (job.lines + (features + k) * (m + job.slots) + m)
            for j in range(features):
                scale = work[job.scales + features + k] / work[job.scales + order[j]]
                coef[order[j]] = basic[j] * scale if j < rank else 0.0
        for attempt in range(3 if 0 < rank < features else 0):
            if try_units(job, work, problem, rank, attempt):
                break
