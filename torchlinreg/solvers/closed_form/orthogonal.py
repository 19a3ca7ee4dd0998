"""The careful rungs: reduce the rows to a triangle, decide the rank, then `lstsq` or `pinv`."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...kernels import Backend, load, portable, routing
from ...problem import Problem
from ...problem.penalty import NO_PENALTY
from ...problem.solution import UNSETTLED, Solution, solve_in_chunks
from ...problem.statistics import Elimination, column_norms
from ...problem.tolerances import DOUBLE_CUTOFF, RANGE, RANK_MARGIN, fit_slack, judge_rows, summation_noise
from ...problem.triangle import Triangle, triangulate
from ...runtime import threads
from ...runtime.devices import is_gpu
from ..eigen import eigvalsh


def solve(problem: Problem, solver: str, backend: Backend) -> tuple[Solution, bool]:
    """The solution, UNSETTLED only where the data is not finite, and a promise that it nowhere is."""
    if solver == "auto" and (fused := backend.fused_orthogonal(problem)):
        return fused

    def solve_chunk(part: Problem) -> Solution:
        rows = portable.centred_rows(part)[0] if routing.is_wide(part) else backend.triangle(part)
        return solution_of(rows, part, backend, solver)

    side = min(problem.features, problem.rows) if routing.is_wide(problem) else problem.features
    numbers_each = (problem.features + problem.targets) * max(problem.rows, 8 * side + 8)
    return solve_in_chunks(problem, numbers_each, solve_chunk), False


def solution_of(rows: Triangle, problem: Problem, backend: Backend, solver: str = "auto") -> Solution:
    """The same from a triangle. `problem` gives all but the data."""
    coef, rank = solve_triangle(rows, problem, solver, backend)
    x_drift, y_drift = rows.drift.tensor_split([problem.features], 1)
    offset = y_drift - (coef * x_drift[:, None]).sum(-1)
    return Solution.through(problem, coef, rows.origin, offset, rank.where(offset.isfinite(), UNSETTLED), rows.rows)


def inverse_root(problem: Problem, backend: Backend) -> tuple[Triangle, Tensor, Tensor]:
    """The triangle R of the Gram matrix R^T R, pinv(R)^T (b, m, D) under the rank rule, and the rank (b,).

    A wide problem's ridge is left out, as it would make m as large as D.
    """
    features = problem.features
    rows = portable.centred_rows(problem)[0] if problem.is_wide else backend.triangle(problem)
    rows = counted = rows._replace(factor=rows.factor[..., :features])
    if problem.penalty.has_ridge and not problem.is_wide:
        ridges = problem.ridges()
        rows = rows._replace(factor=_with_penalty(rows.factor, ridges, features))
        counted = rows._replace(rows=rows.rows + features * (ridges > 0))
    root, rank = pseudo_inverse(counted, replace(problem, penalty=NO_PENALTY), "auto", backend)
    return rows, root, rank.amax(1) if rank.shape[1] else torch.zeros_like(rows.rows)


def pseudo_inverse(rows: Triangle, problem: Problem, solver: str, backend: Backend) -> tuple[Tensor, Tensor]:
    """`solve_triangle` for a factor (b, m, D) without targets, which gets the m unit vectors as its targets."""
    R = rows.factor
    identity = torch.eye(R.shape[1], dtype=R.dtype, device=R.device).expand(len(R), -1, -1)
    return solve_triangle(rows._replace(factor=torch.cat([R, identity], 2)), problem, solver, backend)


def solve_triangle(rows: Triangle, problem: Problem, solver: str, backend: Backend) -> tuple[Tensor, Tensor]:
    """coef (b, K, D) and rank (b, K) for the factor's own targets, UNSETTLED where not finite."""
    features, factor = problem.features, rows.factor
    floors = rows.origin[:, :features].abs() * rows.pair_weight.sqrt()[:, None]
    finite = (factor.sum(1) * 0 + rows.weight[:, None]).isfinite()
    finite = finite[:, features:] & finite[:, :features].all(1, keepdim=True)
    if not finite.all():  # LAPACK would fail for the whole batch
        factor, floors = factor.nan_to_num(0.0, 0.0, 0.0), floors.nan_to_num(0.0, 0.0, 0.0)
    small = Elimination(
        factor,
        floors,
        torch.full_like(rows.weight, problem.cutoff),
        torch.full_like(rows.weight, fit_slack(problem.cutoff)),
        rows.rows - int(problem.intercept),
    )
    independent = _has_independent_rows(small) if features and (small.max_ranks < features).any() else None
    if independent is not None:  # then a column that lies near some others does so by chance, and counts as it is
        cutoffs = small.cutoffs.masked_fill(independent, DOUBLE_CUTOFF).minimum(small.cutoffs)
        small = small._replace(floors=floors * ~independent[:, None], cutoffs=cutoffs)
    # The default may take the back end's short cut; `lstsq` and `pinv` stay on torch.linalg.
    backend = backend if solver == "auto" else load("portable")
    if features == 0:
        coef, rank = factor.new_empty(*finite.shape, 0), torch.zeros_like(rows.rows)
    elif factor.shape[1] < features:
        coef, rank = (
            _solve_wide(small, problem.ridges(), backend) if problem.penalty.has_ridge else backend.least_norm(small)
        )
    else:
        if problem.penalty.has_ridge:
            ridges = problem.ridges()
            most = small.max_ranks.masked_fill(ridges > 0, features)
            small = small._replace(factor=_with_penalty(factor, ridges, features), max_ranks=most)
        coef, rank = _solve_square(small, solver, backend)
    if independent is not None and problem.penalty.has_ridge:
        rank = rank.masked_fill(independent & (problem.ridges() > 0), features)
    return coef, rank[:, None].where(finite, UNSETTLED)


def _has_independent_rows(small: Elimination) -> Tensor:
    """(b,): whether the rows are fewer than the features, and pass the test of `tolerances.judge_rows`."""
    features, most = small.floors.shape[1], small.max_ranks
    largest = small.factor[..., :features].abs().amax((1, 2)).maximum(small.floors.amax(1)).clamp(min=1 / RANGE)
    design, floors = small.factor[..., :features] / largest[:, None, None], small.floors / largest[:, None]
    values = eigvalsh(design @ design.mT).flip(1)
    kept = torch.arange(values.shape[1], device=values.device) < most[:, None]
    reach, trace = values.clamp(min=0).reciprocal().where(kept, 0.0).sum(1), values.sum(1)
    scales = trace + floors.square().sum(1)
    noise = summation_noise(features / 64)
    return judge_rows(trace * reach, reach, scales, 0.0, 0.0, noise, small.cutoffs)[1] & (most < features)


def _with_penalty(factor: Tensor, ridges: Tensor, features: int) -> Tensor:
    """With the penalty on top, a ridge that dwarfs the data still leaves coef all its digits."""
    penalty = factor.new_zeros(len(factor), features, factor.shape[2])
    penalty.diagonal(0, 1, 2).copy_(ridges.sqrt()[:, None])
    return triangulate(torch.cat([penalty, factor], 1), features)


def _solve_wide(small: Elimination, ridges: Tensor, backend: Backend) -> tuple[Tensor, Tensor]:
    """Ridge regression is the least-norm solution of [Z, sqrt(ridge) I] x = y, which has N rows."""
    (_, rows, _), features = small.factor.shape, small.floors.shape[1]
    design, targets = small.factor.tensor_split([features], 2)
    # A ridge that is lost in the rounding of every column holds nothing up, and counts as none.
    scales = column_norms(design).hypot(small.floors)
    held = ridges.sqrt() > small.cutoffs * scales.where(scales > 0, math.inf).amin(1).nan_to_num(posinf=0.0)
    penalty = torch.diag_embed((ridges.sqrt() * held)[:, None].expand(-1, rows))
    coef, rank = backend.least_norm(
        Elimination(
            torch.cat([design, penalty, targets], 2),
            torch.nn.functional.pad(small.floors * ~held[:, None], (0, rows)),
            small.cutoffs.masked_fill(held, DOUBLE_CUTOFF),
            small.slacks.masked_fill(held, math.inf),
            small.max_ranks.masked_fill(held, rows),
        )
    )
    return coef[..., :features], rank.masked_fill(held, features)


def _solve_square(small: Elimination, solver: str, backend: Backend) -> tuple[Tensor, Tensor]:
    (count, features, columns), factor = small.factor.shape, small.factor
    coef, rank = (factor.new_empty(count, columns - features, features), torch.full_like(small.max_ranks, features))
    # Most low-rank problems show it on the diagonal; the others are told by the inverse.
    lost = small.floors.maximum(factor[..., :features].abs().amax(1)) * small.cutoffs[:, None]
    clear = (factor.diagonal(0, 1, 2).abs() > lost).all(1) & (small.max_ranks >= features)
    if clear.any():
        clear[clear.clone()] = _is_full_rank(_some(small, clear))
    if not clear.all():
        coef[~clear], rank[~clear] = backend.least_norm(_some(small, ~clear))
    full = rank == features
    if full.any():
        coef[full] = _solve_full_rank(_some(small, full).factor, solver)
    return coef, rank


def _some(small: Elimination, chosen: Tensor) -> Elimination:
    return small if chosen.all() else Elimination(*(part[chosen] for part in small))


def _is_full_rank(small: Elimination) -> Tensor:
    """A sufficient test: the rank rule compares the 1-norms of inv(R)'s columns with 1 / cutoff."""
    features = small.floors.shape[1]
    R = small.factor[..., :features]
    identity = torch.eye(features, dtype=R.dtype, device=R.device)
    inverse = torch.linalg.solve_triangular(R / column_norms(R).hypot(small.floors)[:, None], identity, upper=True)
    return inverse.square_().sum(2).sqrt_().sum(1) * small.cutoffs < RANK_MARGIN


def _solve_full_rank(factor: Tensor, solver: str) -> Tensor:
    features = factor.shape[1]
    # Powers of two even out the columns without rounding them.
    largest = factor.abs().amax(1, keepdim=True)
    scales = (largest / (2 * largest.frexp().mantissa)).where(largest > 0, 1.0)
    R, z = (factor / scales).tensor_split([features], 2)
    if solver == "pinv":
        inverse = threads.map_batch(partial(torch.linalg.pinv, rtol=0.0), R)
        x = inverse @ z
        x += inverse @ (z - R @ x)  # an explicit inverse leaves a residual of eps times kappa
    elif solver == "auto" and is_gpu(R.device):  # where lstsq loops over large triangles
        x = torch.linalg.solve_triangular(R, z, upper=True)
    else:
        x = torch.linalg.lstsq(R, z, driver="gels").solution
    return x.mT * (scales[..., features:].mT / scales[..., :features])
