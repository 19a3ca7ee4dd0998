"""The pass of a refinement in double-double arithmetic, with a problem in each lane."""

from ..simd.double_double import add, multiply, two_sum
from ..simd.job import Job
from ..simd.places import clear
from ..simd.stage import stage
from ..simd.vector import Vectors, splat, where
from .tile import load_rows


@stage
def weigh_residuals(job: Job, work: Vectors, rows: int, target: int, out: Vectors) -> None:
    """Row n's weight times its residual goes to out[2 n] and out[2 n + 1]."""
    at, zero = job.at, splat(0.0)
    tile, step, shift, coef = work + at.tile, at.tile_step, work + at.shift, work + (at.coef + target * at.terms)
    for n in range(rows):
        column = at.terms + target
        residual = add(two_sum(tile[column * step + n], zero - shift[column]), (zero - coef[0], zero))
        for j in range(1, at.terms):
            residual = add(residual, multiply(two_sum(tile[j * step + n], zero - shift[j]), (zero - coef[j], zero)))
        high, low = multiply(two_sum(*residual), (tile[n], zero))
        out[2 * n], out[2 * n + 1] = where(tile[n] != 0.0, high, 0.0), where(tile[n] != 0.0, low, 0.0)


@stage
def sum_compensated(job: Job, work: Vectors) -> None:
    """The targets' rows of `gram` become the products of their residuals with the terms."""
    at, zero = job.at, splat(0.0)
    tile, residuals, lows = work + at.tile, work + at.compensated, work + (at.compensated + 2 * at.tile_rows)
    clear(work + (at.gram + at.terms * at.gram_step), at.targets * at.gram_step)
    clear(lows, at.targets * at.terms)
    for row in range(0, job.rows, at.tile_rows):
        rows = min(at.tile_rows, job.rows - row)
        load_rows(job, work, row, rows, 0, job.rows)
        for k in range(at.targets):
            weigh_residuals(job, work, rows, k, residuals)
            highs = work + (at.gram + (at.terms + k) * at.gram_step)
            for j in range(at.terms):
                total, column, shift = (zero, zero), tile + j * at.tile_step, work[at.shift + j]
                for n in range(rows):
                    residual = residuals[2 * n], residuals[2 * n + 1]
                    if j:
                        residual = multiply(residual, two_sum(where(tile[n] != 0.0, column[n], shift), zero - shift))
                    total = add(total, residual)
                highs[j], lows[k * at.terms + j] = two_sum(*add(total, (highs[j], lows[k * at.terms + j])))
