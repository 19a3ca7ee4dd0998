"""Very many targets: find the design's pseudo-inverse once, by QR, and multiply all targets by it."""

from functools import partial

import torch

from ... import kernels
from ...kernels import Backend, portable
from ...problem import Problem
from ...problem.solution import UNSETTLED, Solution, solve_in_chunks
from ...problem.statistics import Projector
from .orthogonal import evened_rows, pseudo_inverse


def solve(problem: Problem, solver: str) -> Solution:
    """The solution, UNSETTLED only where the data is not finite."""
    project = partial(_solve, solver=solver, backend=kernels.backend_for(problem))
    return solve_in_chunks(problem, problem.rows * (problem.features + 2), project)


def _solve(problem: Problem, solver: str, backend: Backend) -> Solution:
    design = problem.with_targets(problem.y[..., :0])
    rows, weights = portable.centred_rows(design)
    nan_if_spoilt = rows.factor.sum((1, 2)) * 0
    Q, R = torch.linalg.qr(rows.factor.nan_to_num(0.0, 0.0, 0.0))
    rows = rows._replace(factor=R, weight=rows.weight + nan_if_spoilt)
    coef, rank = pseudo_inverse(rows, problem, solver, backend, evened_rows(design))

    # Each row of the matrix takes a target to one result: to a slope, or to the fitted value at the centre.
    slopes = backend.matmul(coef.mT, (Q * weights.sqrt()[..., None]).mT)
    centre = rows.origin.to(problem.dtype)[:, None]
    mean = (weights / rows.weight[:, None])[:, None] * problem.intercept
    # The slopes must ignore a constant. Where rounding or low rank has left one in Q, remove it.
    slopes -= slopes.sum(2, keepdim=True) * mean
    level = mean + (centre - rows.origin[:, None] - rows.drift[:, None]) @ slopes
    matrix = torch.cat([slopes, level], 1)
    matrix.masked_fill_((rank == UNSETTLED).any(1)[:, None, None], torch.nan)
    ranks = rank.amax(1) if problem.features else torch.zeros_like(rows.rows)
    return backend.project(problem, Projector(matrix, weights, weights.argmax(1), centre, ranks, rows.rows))
