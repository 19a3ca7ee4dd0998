"""What the rule needs for a penalty that is more than a plain ridge.

A face is the set of slopes that have the same coefficients at zero and at their bounds, and the same signs. Near given
data the answer stays on its face. There the lasso is linear, so the free coefficients solve normal equations like
those of a ridge, with A restricted to them. With u and g as in `rule`, and u = 0 for the held coefficients:

    d(ridge of feature j) = -u[j] coef[j],   d(lasso of feature j) = -u[j] sign(coef[j]),   d(bound j) = (g - A u)[j]
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..kernels import Backend
from ..kernels.portable.inverse import eliminate_constant, restore_constant
from ..problem import Problem, spans
from ..problem.penalty import NO_PENALTY, Penalty
from ..problem.rank_rule import under_rank_rule
from ..problem.statistics import Elimination, RightSides
from ..problem.tolerances import EPS64
from ..problem.triangle import Triangle
from ..solvers import triangles
from .inverse import Inverted


class Face(NamedTuple):
    """Each is (B, K, D)."""

    is_free: Tensor
    on_lower: Tensor  # 1 at that bound and else 0, but a half where the two bounds are equal
    on_upper: Tensor

    @staticmethod
    def of(penalty: Penalty, coef: Tensor, rank: Tensor) -> "Face":
        """Of the slopes (B, K, D) of a `Solution`, in its dtype, and its `rank` (B, K)."""
        never = torch.zeros_like(coef, dtype=torch.bool)
        lower, upper = (never if t is None else coef == t.mT.to(coef.dtype) for t in (penalty.lower, penalty.upper))
        is_free = ~lower & ~upper
        if penalty.lasso is not None:
            is_free = is_free & ((coef != 0) | (penalty.by_feature(penalty.lasso, coef).mT == 0))
        if not penalty.is_smooth:  # the active set leaves a column that depends on the others at 0
            is_free = is_free & ((coef != 0) | (is_free.sum(-1) == rank)[..., None])
        share = 1 - (lower & upper).double() / 2
        return Face(is_free, lower * share, upper * share)


def work_space(problem: Problem) -> int:
    """The numbers that one problem needs for its triangle and one face."""
    most = problem.features if problem.penalty.has_ridge else min(problem.rows, problem.features)
    return problem.features * (problem.rows + 8 * most)


def triangle_of_design(problem: Problem) -> Triangle:
    rows = triangles.shortest(replace(problem.with_targets(problem.y[..., :1]), penalty=NO_PENALTY))
    return rows._replace(factor=rows.factor[..., : problem.features].nan_to_num(0.0, 0.0, 0.0))


def inverse_roots(
    rows: Triangle, problem: Problem, is_free: Tensor, rank: Tensor, backend: Backend
) -> tuple[Tensor, Tensor]:
    """For each of the J faces `is_free` (b, J, D): a factor R (b, J, F, D) of its Gram matrix, and pinv(R)^T.

    The Gram matrix has the ridge, and is zero outside the free columns, which are at most F. `rank` is (b, J).
    """
    (count, faces, features), penalty = is_free.shape, problem.penalty.map(problem.take)
    small, most = under_rank_rule(rows, problem), max(1, int(is_free.sum(2).amax()))
    order = is_free.to(torch.uint8).argsort(dim=2, descending=True, stable=True)[..., :most]
    is_used = is_free.gather(2, order)
    # A face with fewer columns is filled up with some that have nothing but a ridge of 1.
    ridges = penalty.by_feature(penalty.ridge, rows.factor).mT.expand_as(is_free).gather(2, order).where(is_used, 1.0)
    design = rows.factor[:, None].take_along_dim(order[:, :, None], 3) * is_used[:, :, None]
    R = triangles.triangulate(torch.cat([torch.diag_embed(ridges.sqrt()), design], 2).flatten(0, 1), most)
    ranks = (rank + (~is_used).sum(2)).flatten()
    is_regular = ranks == most  # the fit has already applied the rank rule
    floors = small.floors[:, None].take_along_dim(order, 2).nan_to_num(0.0, 0.0, 0.0).flatten(0, 1)
    cutoffs, slacks = (part.repeat_interleave(faces) for part in (small.cutoffs, small.slacks))
    identity = torch.eye(most, dtype=R.dtype, device=R.device).expand_as(R)
    floors, cutoffs = floors * (is_used.flatten(0, 1) & ~is_regular[:, None]), cutoffs.masked_fill(is_regular, EPS64)
    root = backend.least_norm(Elimination(torch.cat([R, identity], 2), floors, cutoffs, slacks, ranks))[0]

    def spread(lines: Tensor) -> Tensor:
        lines = lines.reshape(count, faces, most, most) * is_used[:, :, None]
        return lines.new_zeros(count, faces, most, features).scatter_(3, order[:, :, None].expand_as(lines), lines)

    return spread(R), spread(root)


def apply_inverse(
    problem: Problem, right: RightSides, coef: Tensor, rank: Tensor, backend: Backend
) -> tuple[Inverted, Tensor]:
    """`inverse.apply_inverse` on each target's face, and g - A u (b, K, D). `coef` and `rank` are as for `Face.of`."""
    (centre, vectors), features, rows = right, problem.features, triangle_of_design(problem)
    mean, weight = rows.origin[:, :features] - centre + rows.drift[:, :features], rows.weight[:, None]
    centred = eliminate_constant(problem, vectors, mean)
    is_free = Face.of(problem.penalty.map(problem.take), coef, rank).is_free

    def restored(slopes: Tensor, vectors: Tensor) -> Tensor:
        return restore_constant(problem, slopes, vectors, mean, weight)

    if problem.penalty.is_smooth:  # all targets have the same face, and at low rank the answer of least norm
        rank = rank.amax(1, keepdim=True)
        R, root = (part[:, 0] for part in inverse_roots(rows, problem, is_free[:, :1], rank, backend))
        half, is_low = centred @ root.mT, (rank < features)[..., None]
        solved_slopes = restored(coef.double() @ root.mT @ root, torch.zeros_like(vectors))
        null_part = pad(centred - half @ R, (1, 0))
        return Inverted(restored(half @ root, vectors), null_part * is_low, solved_slopes * is_low), centred
    u, most = torch.empty_like(centred), int(is_free.sum(2).amax())
    for run in spans(problem.targets, problem.count * 4 * (most + rows.factor.shape[1]) * features, problem.work_space):
        root = inverse_roots(rows, problem, is_free[:, run], rank[:, run], backend)[1]
        u[:, run] = (centred[:, run, None] @ root.mT @ root)[:, :, 0]
    return Inverted(restored(u, vectors)), centred - u @ rows.factor.mT @ rows.factor


def fill_penalty_gradients(
    problem: Problem, coef: Tensor, rank: Tensor, u: Tensor, rest: Tensor, out: Sequence[Tensor | None]
) -> None:
    """Fill the gradients (b, 1 or D, 1) of the terms of the `Penalty`, where they are not None. `rest` is g - A u."""
    penalty = problem.penalty.map(problem.take)
    face, coef = Face.of(penalty, coef, rank), coef.double().nan_to_num(0.0)
    of_ridges, of_lassos = (-(u * term).sum(1)[..., None] for term in (coef, coef.sign()))
    weights, lasso = (default if t is None else t for t, default in ((penalty.weights, 1.0), (penalty.lasso, 0.0)))
    found = of_ridges * weights, of_lassos * weights, of_ridges * penalty.ridge + of_lassos * lasso
    of_bounds = ((rest.nan_to_num(0.0, 0.0, 0.0) * share).sum(1)[..., None] for share in face[1:])
    for whole, values in zip(out, (*found, *of_bounds), strict=True):
        if whole is not None:
            whole.copy_(values.sum_to_size(whole.shape))
