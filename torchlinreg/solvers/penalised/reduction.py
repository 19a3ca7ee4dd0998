"""Reduce the rows to their triangle: by Cholesky from the moments where that is accurate enough, and else by QR."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ... import kernels
from ...kernels import portable, routing
from ...kernels.portable.cholesky import NormalEquations
from ...problem import Problem
from ...problem.penalty import NO_PENALTY
from ...problem.tolerances import RANGE
from ...problem.triangle import MIN_CENTRED_SHARE, Triangle
from .. import triangles
from . import working_set

# The largest estimated error of a solve with a Cholesky factor. It is a tenth of what is promised, and any subset of
# the columns is at least as well conditioned as all of them.
ACCURACY = {torch.float32: 1e-7, torch.float64: 1e-10}
# Cholesky finds a residual as a difference of squares. Below this ratio to the fitted part, it has too few digits.
MIN_RESIDUAL_RATIO = 1e-3
# With fewer multiply-adds than this, the CPU's QR takes less time than the torch operations around Cholesky.
MIN_PRODUCTS = 3 * 10**6
# With up to so many rows for each feature, a copy of them takes no more memory than factoring their moments.
MAX_KEPT_RATIO = 4


def triangle(problem: Problem, is_sparse: bool = False, needs_residual: bool = False) -> Triangle:
    """`triangles.shortest`, but a certified one has no `log_weight`, and a `pair_weight` of 0: its rank is full.

    The centred rows stay as they are if they are wide, or if one lasso (`is_sparse`) will need few of their columns.
    """
    problem = replace(problem, penalty=NO_PENALTY)
    is_squat = problem.features >= working_set.MANY_FEATURES and problem.rows <= MAX_KEPT_RATIO * problem.features
    if routing.is_wide(problem) or (is_sparse and is_squat and not problem.on_gpu):
        return portable.centred_rows(problem)[0]
    products = problem.count * problem.rows * problem.features * (problem.features + problem.targets)
    if problem.is_wide or not products or (products < MIN_PRODUCTS and not problem.on_gpu):
        return triangles.shortest(problem)
    accuracy = ACCURACY[problem.dtype]
    rows, certified = kernels.backend_for(problem).fused_triangle(problem, accuracy) or _from_moments(problem, accuracy)
    if needs_residual:
        explained = torch.linalg.vector_norm(rows.factor[..., problem.features :], dim=1)
        certified &= (rows.residual > MIN_RESIDUAL_RATIO * explained).all(1)
    pending = (~certified).nonzero()[:, 0]
    if len(pending) == problem.count:
        return triangles.shortest(problem)
    if len(pending):
        for whole, some in zip(rows, triangles.shortest(problem.select(pending)), strict=True):
            whole[pending] = some
    return rows


def _from_moments(problem: Problem, accuracy: float) -> tuple[Triangle, Tensor]:
    """The triangles, and which (b,) are certified."""
    moments = kernels.backend_for(problem).moments(problem)
    normal = NormalEquations(problem, moments)
    R, weight = normal.factor.lower.mT, normal.weight[:, 0].clone()
    z = torch.linalg.solve_triangular(R, normal.right, upper=True, left=False)
    residual = (normal.centred[1] - torch.linalg.vecdot(z, z)).clamp_(min=0).sqrt_()
    totals = weight, torch.zeros_like(weight), moments.rows, residual, torch.full_like(weight, math.nan)
    raw, centred = moments.squares, normal.centred[1]
    is_sound = (raw > 1 / RANGE) & (raw < RANGE) & (centred > MIN_CENTRED_SHARE * raw)
    certified = (normal.usable & (normal.contraction < accuracy))[:, 0] & is_sound.all(1)
    return Triangle(torch.cat([R, z.mT], 2), normal.origin, torch.cat(normal.drift, 1), *totals), certified
