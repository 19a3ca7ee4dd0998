"""The careful rung: reduce the rows to a triangle by QR, decide its rank, and take the answer of least norm."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from ...kernels import Backend, portable, routing
from ...problem import Problem, rank_rule
from ...problem.penalty import NO_PENALTY
from ...problem.rank_rule import RowSpace, under_rank_rule
from ...problem.solution import UNSETTLED, Solution, solve_in_chunks
from ...problem.statistics import Elimination, column_norms
from ...problem.tolerances import DOUBLE_CUTOFF, RANGE, judge_rows, summation_noise
from ...problem.triangle import Triangle, through_mean
from .. import triangles
from ..eigen import eigvalsh

LeastNorm = Callable[[Elimination], tuple[Tensor, Tensor]]
# Gives the triangles of the same rows with their weights evened out to a mask, and is only asked where a rank is low.
# A problem that needs no such second opinion has no rows there, and if none does there are no triangles.
Evened = Callable[[], Triangle | None]


def solve(problem: Problem, solver: str, backend: Backend) -> tuple[Solution, bool]:
    """The solution, UNSETTLED only where the data is not finite, and whether all of it is known to be settled."""

    def solve_chunk(part: Problem) -> Solution:
        rows = portable.centred_rows(part)[0] if routing.is_wide(part) else backend.triangle(part)
        return solution_of(rows, part, backend, solver, evened_rows(part))

    side = min(problem.features, problem.rows) if routing.is_wide(problem) else problem.features
    numbers_each = (problem.features + problem.targets) * max(problem.rows, 8 * side + 8)
    if solver != "auto" or rank_rule.is_mixed(problem) or not (fused := backend.fused_fit(problem, "qr")):
        return solve_in_chunks(problem, numbers_each, solve_chunk), False
    if not rank_rule.has_real_weights(problem):
        return fused
    flat = fused[0].flat()
    low = rank_rule.is_low(flat.rank, flat.counts[..., 1], problem).any(1).nonzero()[:, 0].to(problem.device)
    if len(low):
        doubtful = low[rank_rule.uneven(problem.select(low))]
        for place, part in problem.select(doubtful).chunks(numbers_each):
            flat.put(doubtful[place].to(flat.coef.device), solve_in_chunks(part, numbers_each, solve_chunk))
    return flat.reshaped(*problem.shape), fused[1]


def evened_rows(problem: Problem, find: Callable[[], Triangle] | None = None) -> Evened | None:
    """For the problems whose weights are uneven. `find` makes the triangles, if they are not of all the rows."""

    @cache
    def evened() -> Triangle | None:
        if not (uneven := rank_rule.uneven(problem)).any():
            return None
        rows = find() if find else triangles.shortest(problem.evened())
        return rows._replace(rows=rows.rows * uneven)

    return evened if rank_rule.has_real_weights(problem) else None


def second_opinion(
    rank: Tensor, rows: Triangle, problem: Problem, backend: Backend, evened: Evened | None
) -> RowSpace | None:
    """What the evened rows determine, if any `rank` (b,) is low. Its own rank is -1 for a problem to leave as it is."""
    if not (evened and (low := rank_rule.is_low(rank, rows.rows, problem)).any() and (even := evened())):
        return None
    even = even._replace(factor=even.factor[..., : problem.features].nan_to_num(0.0, 0.0, 0.0))
    inverse, ranks = pseudo_inverse(even, replace(problem, penalty=NO_PENALTY), "auto", backend)
    return RowSpace(even.factor, inverse, ranks.amax(1).where(low & (even.rows > 0), -1))


def solution_of(
    rows: Triangle, problem: Problem, backend: Backend, solver: str = "auto", evened: Evened | None = None
) -> Solution:
    """The solution from the problems' triangles. `problem` gives the settings, and its data is not read."""
    return through_mean(rows, problem, *solve_triangle(rows, problem, solver, backend, evened))


def inverse_root(problem: Problem, backend: Backend) -> tuple[Triangle, Tensor, Tensor]:
    """The triangle R of the Gram matrix R^T R, pinv(R)^T (b, m, D) under the rank rule, and the rank (b,).

    A wide problem's ridge is left out, as it would make m as large as D.
    """
    features = problem.features
    rows = portable.centred_rows(problem)[0] if problem.is_wide else backend.triangle(problem)

    def design(rows: Triangle) -> Triangle:
        rows = rows._replace(factor=rows.factor[..., :features])
        return (
            penalised(rows, problem.ridges(), features) if problem.penalty.has_ridge and not problem.is_wide else rows
        )

    counted, evened = design(rows), evened_rows(problem, lambda: design(triangles.shortest(problem.evened())))
    root, rank = pseudo_inverse(counted, replace(problem, penalty=NO_PENALTY), "auto", backend, evened)
    return rows._replace(factor=counted.factor), root, rank.amax(1) if rank.shape[1] else torch.zeros_like(rows.rows)


def penalised(rows: Triangle, ridges: Tensor, features: int) -> Triangle:
    """With a row for each feature's ridge, which counts as one if the ridge is above 0."""
    return rows._replace(factor=_with_penalty(rows.factor, ridges, features), rows=rows.rows + features * (ridges > 0))


def pseudo_inverse(
    rows: Triangle, problem: Problem, solver: str, backend: Backend, evened: Evened | None = None
) -> tuple[Tensor, Tensor]:
    """`solve_triangle` for a factor (b, m, D) without targets, which gets the m unit vectors as its targets."""
    R = rows.factor
    identity = torch.eye(R.shape[1], dtype=R.dtype, device=R.device).expand(len(R), -1, -1)
    return solve_triangle(rows._replace(factor=torch.cat([R, identity], 2)), problem, solver, backend, evened)


def solve_triangle(
    rows: Triangle, problem: Problem, solver: str, backend: Backend, evened: Evened | None = None
) -> tuple[Tensor, Tensor]:
    """coef (b, K, D) and rank (b, K) for the factor's own targets, UNSETTLED where not finite."""
    features, small = problem.features, under_rank_rule(rows, problem)
    finite = (rows.factor.sum(1) * 0 + rows.weight[:, None]).isfinite()
    finite = finite[:, features:] & finite[:, :features].all(1, keepdim=True)
    if features == 0:
        return rows.factor.new_empty(*finite.shape, 0), torch.where(finite, 0, UNSETTLED)
    if problem.on_gpu or not finite.all():  # LAPACK would fail for the whole batch
        factor, floors = (t.nan_to_num(0.0, 0.0, 0.0) for t in (small.factor, small.floors))
        small = small._replace(factor=factor, floors=floors)
    # "lstsq" and "pinv" stay on torch.linalg.
    least_norm: LeastNorm = backend.least_norm if solver == "auto" else partial(portable.least_norm, solver=solver)
    coef, rank = _solve_with_ridge(small, problem, least_norm)
    if space := second_opinion(rank, rows, problem, backend, evened):
        other, other_rank = _solve_with_ridge(space.confine(small), problem, least_norm)
        # At equal ranks too, coarse heavy rows blur which columns depend on which.
        better = (other_rank >= rank + (problem.cutoff <= DOUBLE_CUTOFF)) & (space.rank >= rank)
        coef, rank = space.project(other).where(better[:, None, None], coef), other_rank.where(better, rank)
    return coef, rank[:, None].where(finite, UNSETTLED)


def _solve_with_ridge(small: Elimination, problem: Problem, least_norm: LeastNorm) -> tuple[Tensor, Tensor]:
    """coef (b, K, D) and rank (b,)."""
    features, independent = problem.features, _has_independent_rows(small)
    if independent is not None:  # then a column that lies near some others does so by chance, and counts as it is
        cutoffs = small.cutoffs.masked_fill(independent, DOUBLE_CUTOFF).minimum(small.cutoffs)
        small = small._replace(floors=small.floors * ~independent[:, None], cutoffs=cutoffs)
    if not problem.penalty.has_ridge:
        return least_norm(small)
    ridges = problem.ridges()
    if small.factor.shape[1] < features:
        coef, rank = _solve_wide_ridge(small, ridges, least_norm)
    else:
        factor, most = _with_penalty(small.factor, ridges, features), small.max_ranks.masked_fill(ridges > 0, features)
        coef, rank = least_norm(small._replace(factor=factor, max_ranks=most))
    if independent is not None:
        rank = rank.masked_fill(independent & (ridges > 0), features)
    return coef, rank


def _has_independent_rows(batch: Elimination) -> Tensor | None:
    """(b,): whether the rows are fewer than the features, and pass the test of `tolerances.judge_rows`.

    None if no problem has so few.
    """
    features = batch.floors.shape[1]
    few = (batch.max_ranks < features).nonzero()[:, 0]
    if not len(few):
        return None
    small = batch if len(few) == len(batch.max_ranks) else Elimination(*(part[few] for part in batch))
    largest = small.factor[..., :features].abs().amax((1, 2)).maximum(small.floors.amax(1)).clamp(min=1 / RANGE)
    design, floors = small.factor[..., :features] / largest[:, None, None], small.floors / largest[:, None]
    values = eigvalsh(design @ design.mT).flip(1)
    kept = torch.arange(values.shape[1], device=values.device) < small.max_ranks[:, None]
    reach, trace = values.clamp(min=0).reciprocal().where(kept, 0.0).sum(1), values.sum(1)
    scales = trace + floors.square().sum(1)
    noise = summation_noise(features / 64)
    passed = judge_rows(trace * reach, reach, scales, 0.0, 0.0, noise, small.cutoffs)[1]
    return passed.new_zeros(len(batch.max_ranks)).index_copy_(0, few, passed)


def _with_penalty(factor: Tensor, ridges: Tensor, features: int) -> Tensor:
    """With the penalty on top, a ridge that dwarfs the data still leaves coef all its digits."""
    penalty = factor.new_zeros(len(factor), features, factor.shape[2])
    penalty.diagonal(0, 1, 2).copy_(ridges.sqrt()[:, None])
    return triangles.triangulate(torch.cat([penalty, factor], 1), features)


def _solve_wide_ridge(small: Elimination, ridges: Tensor, least_norm: LeastNorm) -> tuple[Tensor, Tensor]:
    """Ridge regression is the least-norm solution of [Z, sqrt(ridge) I] x = y, which has N rows."""
    (_, rows, _), features = small.factor.shape, small.floors.shape[1]
    design, targets = small.factor.tensor_split([features], 2)
    # A ridge that is lost in the rounding of every column holds nothing up, and counts as none.
    scales = column_norms(design).hypot(small.floors)
    held = ridges.sqrt() > small.cutoffs * scales.where(scales > 0, math.inf).amin(1).nan_to_num(posinf=0.0)
    penalty = torch.diag_embed((ridges.sqrt() * held)[:, None].expand(-1, rows))
    coef, rank = least_norm(
        Elimination(
            torch.cat([design, penalty, targets], 2),
            torch.nn.functional.pad(small.floors * ~held[:, None], (0, rows)),
            small.cutoffs.masked_fill(held, DOUBLE_CUTOFF),
            small.slacks.masked_fill(held, math.inf),
            small.max_ranks.masked_fill(held, rows),
        )
    )
    return coef[..., :features], rank.masked_fill(held, features)
