"""Give the float64 solutions of QR their last digits, by refinement with double-double residuals.

Each step solves R^T R step = X^T W r, with QR's factor R. It shrinks the error in the fitted values by about
eps * kappa, until only the rounding of the slopes is left of that. Theirs is then (eps * kappa)².
"""

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ... import kernels
from ...kernels import routing
from ...problem import Omit, Problem
from ...problem import double_double as dd
from ...problem.solution import Solution, solve_in_chunks
from ...problem.statistics import column_norms, dots
from ...problem.tolerances import ACCURACY, EPS64, RANGE
from ...problem.triangle import Triangle
from ...problem.weights import rescaled, scale_of
from .. import triangles
from . import orthogonal

# These reach the floor up to a condition number of about 1e11. Past the limit a step might not shrink the error.
MAX_STEPS, MAX_KAPPA = 4, 1e13


def solve(problem: Problem, solver: str) -> tuple[Solution, bool]:
    """`orthogonal.solve` and then `refine`. A large problem is factored only once for both."""
    backend = kernels.backend_for(problem)
    if not routing.keeps_triangle(problem):
        solution, settled = orthogonal.solve(problem, solver, backend)
        return refine(problem, solution), settled

    def solve_chunk(part: Problem) -> Solution:
        rows = backend.triangle(part)
        return refine(part, orthogonal.solution_of(rows, part, backend, solver, orthogonal.evened_rows(part)), rows)

    numbers_each = (problem.features + problem.targets) * max(problem.rows, 8 * problem.features)
    return solve_in_chunks(problem, numbers_each, solve_chunk), False


def refine(problem: Problem, solution: Solution, rows: Triangle | None = None) -> Solution:
    """Improve, in place, the targets that have full rank and are not accurate enough as they are.

    rows: the problems' triangles, if they are at hand.
    """
    if not problem.compensated or problem.is_wide or not problem.features:
        return solution
    flat, problem = solution.flat(), rescaled(problem, scale := scale_of(problem))
    full_rank = (flat.rank == problem.features).any(1).nonzero()[:, 0]
    numbers_each = 8 * (problem.features + 1) * (problem.features + problem.targets)
    for place, part in problem.select(full_rank).chunks(numbers_each):
        index = full_rank[place].to(flat.coef.device)
        if rows is None or scale is not None:
            design = part.with_targets(part.y[..., : part.omit is Omit.IN_X_OR_Y])
            own_rows = triangles.of_rows(design, kernels.backend_for(part))
        else:
            own_rows = Triangle(*(t[index] for t in rows))
        if refined := _refined(part, flat, index, own_rows):
            for whole, some in zip((flat.coef, flat.intercept, flat.level[..., 1]), refined, strict=True):
                whole[index] = some.to(whole.device)
    return flat.reshaped(*problem.shape)


def _refined(problem: Problem, flat: Solution, index: Tensor, rows: Triangle) -> tuple[Tensor, Tensor, Tensor] | None:
    """The slopes, intercepts and offsets at these positions of `flat`, or None if all are accurate already."""
    features, backend, ridges = problem.features, kernels.backend_for(problem), problem.ridges()[:, None, None]
    R, identity = rows.factor[..., :features], torch.eye(features, dtype=torch.float64, device=problem.device)
    if problem.penalty.has_ridge:
        R = triangles.triangulate(torch.cat([identity * ridges.sqrt(), R], 1), features)
    norms = column_norms(R)[:, None]
    inverse = torch.linalg.solve_triangular(R / norms, identity, upper=True)
    kappa = (inverse.square().sum((1, 2)) - (features - math.sqrt(features))).sqrt()[:, None]  # see `judge_design`
    if (2 * EPS64 * kappa.square() <= ACCURACY[torch.float64]).all():
        return None

    start = Solution(*(t[index].to(problem.device) for t in flat))
    coef, centre, base, offset = start.coef, start.centre[:, 0], start.level[..., 0], start.level[..., 1]
    origin, drift = torch.cat([centre, base], 1), (rows.origin[:, :features] - centre) + rows.drift[:, :features]
    size = vector_norm(coef * norms, dim=2)
    # Outside this range the products' low parts underflow, or their high parts overflow.
    least, most = (extreme * size for extreme in norms.aminmax(dim=2))
    usable = (kappa < MAX_KAPPA) & (least > 1 / RANGE) & (most < RANGE)
    for _ in range(MAX_STEPS):
        products = backend.residual_products(problem, origin, torch.cat([offset[..., None], coef], 2), True)
        gradient = (products[..., 1:] - products[..., :1] * drift[:, None]).addcmul_(ridges, coef, value=-1)
        effects = (gradient / norms) @ inverse  # its norm is how far the fitted values move
        step = effects @ inverse.mT / norms
        offset = offset + products[..., 0] / rows.weight[:, None] * problem.intercept - dots(step, drift)
        coef, coef_low = dd.two_sum(coef, step)
        enough = (ACCURACY[torch.float64] / (10 * EPS64 * kappa.square())).clamp(min=4 * EPS64)
        if not (usable & (vector_norm(effects, dim=2) > enough * size)).any():
            break
    rise = dd.total(*dd.multiply((coef, coef_low), (-centre[:, None], 0.0)), 2)
    intercept = torch.add(*dd.add(dd.two_sum(base, offset), rise))
    usable &= intercept.isfinite()
    return (
        coef.where(usable[..., None], start.coef),
        intercept.where(usable, start.intercept),
        offset.where(usable, start.level[..., 1]),
    )
