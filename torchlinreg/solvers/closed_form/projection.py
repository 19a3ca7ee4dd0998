"""Very many targets: find the design's pseudo-inverse once, by QR, and multiply all targets by it."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ... import kernels
from ...kernels import portable
from ...problem import Omit, Problem, spans
from ...problem.solution import UNSETTLED, Solution, solve_in_chunks
from ...problem.triangle import Triangle
from .orthogonal import pseudo_inverse

# On a CPU the results for a run of targets take one part in so many of the work space, which keeps them in the cache.
CACHED_SHARE = 8


def solve(problem: Problem, solver: str) -> Solution:
    """The solution, UNSETTLED only where the data is not finite."""
    return solve_in_chunks(problem, problem.rows * (problem.features + 2), partial(_solve, solver=solver))


def _solve(problem: Problem, solver: str) -> Solution:
    rows, weights = portable.centred_rows(problem.with_targets(problem.y[..., :0]))
    centre = rows.origin.to(problem.dtype).double()[:, None]
    matrix, rank = _solving_matrix(rows, weights, centre, problem, solver)
    solution, heaviest, is_single = Solution.empty(problem), weights.argmax(1), problem.count == 1
    flat, present = solution.flat(), weights != 0 if problem.is_weighted else None
    flat.centre.copy_(centre)
    flat.counts[..., 0], flat.counts[..., 1] = rank[:, None], rows.rows[:, None]
    results_each = (problem.features + 1) * (1 if problem.on_gpu else CACHED_SHARE)
    copied_each = (
        0 if is_single or (len(problem.batch) == 1 and not isinstance(problem.index, Tensor)) else problem.rows
    )
    for run in spans(problem.targets, problem.count * max(results_each, copied_each), problem.work_space):
        part = problem.some_targets(run)
        y = part.only(part.y) if is_single else replace(part, weights=None, omit=Omit.NOWHERE).fetch()[1]
        # Each target is taken about its heaviest row, so that one far from zero loses no digits.
        shift = (
            y[torch.arange(len(y), device=y.device), heaviest.to(y.device), None].to(centre)
            if problem.intercept
            else None
        )
        _store(flat, run, kernels.backend_for(problem).matmul(matrix, y, shift, present), centre, shift)
    return solution


def _solving_matrix(
    rows: Triangle, weights: Tensor, centre: Tensor, problem: Problem, solver: str
) -> tuple[Tensor, Tensor]:
    """The matrix (b, D + 1, N) that takes a target to its slopes and to its fitted value at `centre`, and the rank."""
    backend, nan_if_spoilt = kernels.backend_for(problem), rows.factor.sum((1, 2)) * 0
    Q, R = torch.linalg.qr(rows.factor.nan_to_num(0.0, 0.0, 0.0))
    coef, rank = pseudo_inverse(rows._replace(factor=R, weight=rows.weight + nan_if_spoilt), problem, solver, backend)
    slopes = backend.matmul(coef.mT, (Q * weights.sqrt()[..., None]).mT)
    mean = (weights / rows.weight[:, None])[:, None] * problem.intercept
    # The slopes must ignore a constant. Where rounding or low rank has left one in Q, remove it.
    slopes -= slopes.sum(2, keepdim=True) * mean
    matrix = torch.cat([slopes, mean + (centre - rows.origin[:, None] - rows.drift[:, None]) @ slopes], 1)
    matrix.masked_fill_((rank == UNSETTLED).any(1)[:, None, None], torch.nan)
    return matrix, rank.amax(1) if problem.features else torch.zeros_like(rows.rows)


def _store(out: Solution, run: slice, results: Tensor, centre: Tensor, shift: Tensor | None) -> None:
    """`Solution.at_centre` for a run of targets, in fewer passes. `results` are those of y - shift."""
    slopes, offset = results[:, :-1], results[:, -1:]
    level = (offset if shift is None else shift + offset).to(out.level.dtype).double()
    offset = offset - level if shift is None else (shift - level).add_(offset)
    intercept = torch.baddbmm(offset, centre, slopes, alpha=-1).add_(level)[:, 0]
    out.coef[:, run], out.intercept[:, run] = slopes.mT, intercept
    out.level[:, run, 0], out.level[:, run, 1] = level[:, 0], offset[:, 0]
    has_rows = out.counts[:, :1, 1] != 0
    if intercept.is_cpu and intercept.sum().isfinite() and has_rows.all():  # a GPU is not worth waiting for
        return
    missing = ~(intercept.isfinite().to(has_rows.device) & has_rows)
    for part in out.coef, out.intercept[..., None], out.level[..., 1:]:
        part[:, run].masked_fill_(missing[..., None], torch.nan)
    out.rank[:, run].masked_fill_(missing, UNSETTLED).mul_(has_rows)
