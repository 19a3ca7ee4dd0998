"""From the triangles of problems to their fits under any `Penalty`."""

from dataclasses import replace

import torch
from torch import Tensor

from ...kernels import Backend, routing
from ...problem import Problem
from ...problem.penalty import NO_PENALTY, Minimisers, PenalisedFits, Penalty
from ...problem.rank_rule import is_mixed, under_rank_rule
from ...problem.solution import Solution
from ...problem.statistics import Elimination
from ...problem.tolerances import DOUBLE_CUTOFF
from ...problem.triangle import Triangle, through_mean
from .. import triangles
from ..closed_form import orthogonal
from ..closed_form.orthogonal import Evened
from . import working_set


def solution_of(
    rows: Triangle, problem: Problem, backend: Backend, solver: str = "auto", evened: Evened | None = None,
    start: Tensor | None = None, is_path: bool = False,
) -> Solution:  # fmt: skip
    """`orthogonal.solution_of` for any penalty.

    `start` is (b, D, K). `is_path` says that the K fits differ in nothing but their lasso.
    """
    if problem.penalty.is_plain or not problem.features:
        return orthogonal.solution_of(
            rows, replace(problem, penalty=Penalty(problem.penalty.ridge)), backend, solver, evened
        )
    penalty = problem.penalty.map(problem.take)
    if penalty.is_smooth:
        return through_mean(rows, problem, *_weighted_ridge(rows, problem, penalty, backend, solver, evened))
    if is_path and not problem.on_gpu:  # a GPU takes the lassos side by side
        first = rows._replace(factor=rows.factor[..., : problem.features + 1])
        coef, ranks, _ = minimise(first, problem, penalty._replace(lasso=None), backend, evened, penalty.lasso)
    else:
        coef, ranks, _ = minimise(rows, problem, penalty, backend, evened, start=start)
    return through_mean(rows, problem, coef.flatten(1, 2), ranks.flatten(1))


def minimise(
    rows: Triangle, problem: Problem, penalty: Penalty, backend: Backend, evened: Evened | None = None,
    lassos: Tensor | None = None, start: Tensor | None = None,
) -> Minimisers:  # fmt: skip
    """The `penalty` has a flat batch. Paths of `lassos` (b, K, A) take the place of its own."""

    def solve(factor: Tensor, floors: Tensor, cutoff: float) -> Minimisers:
        return working_set.minimise(PenalisedFits.of(factor, floors, cutoff, penalty, lassos, start), backend)

    mixed = is_mixed(problem)
    # Neither columns that are not centred nor those of a certified triangle have a floor. A GPU is not asked.
    has_floors = (problem.intercept or mixed) and (problem.on_gpu or rows.pair_weight.any())
    floors = under_rank_rule(rows, problem).floors if has_floors else rows.weight.new_zeros(1, 1)
    floors = floors.expand(len(rows.weight), problem.features)
    found = solve(rows.factor, floors, DOUBLE_CUTOFF if mixed else problem.cutoff)
    if not evened or not (is_doubtful := found.refused.flatten(1).any(1)).any():
        return found
    ranks = torch.where(is_doubtful, 0, problem.features)
    if not (space := orthogonal.second_opinion(ranks, rows, replace(problem, penalty=NO_PENALTY), backend, evened)):
        return found
    confined: Elimination = space.confine(under_rank_rule(rows, problem))
    other, is_better = solve(confined.factor, confined.floors, DOUBLE_CUTOFF), (space.rank >= 0)[:, None, None]
    return Minimisers(
        other.coef.where(is_better[..., None], found.coef), other.ranks.where(is_better, found.ranks), found.refused
    )


def rows_of_factor(problem: Problem) -> int:
    return problem.rows if routing.is_wide(problem) else problem.features


def numbers_of_fit(problem: Problem) -> int:
    """The work space for one target. Only the CPU's active set takes the fits one after another."""
    features, rows = problem.features, rows_of_factor(problem)
    if problem.penalty.is_smooth:
        return 4 * features * (rows if problem.penalty.per_target else 1)
    width = working_set.WIDE_RATIO * rows if working_set.is_very_wide(rows, features) else features
    has_tableau = problem.device.type != "cpu" or width < features
    return 4 * features + has_tableau * (rows + width * problem.penalty.has_ridge + 1) * (width + 1)


def _weighted_ridge(
    rows: Triangle, problem: Problem, penalty: Penalty, backend: Backend, solver: str, evened: Evened | None
) -> tuple[Tensor, Tensor]:
    """coef (b, K, D) and rank (b, K) of least norm, under a ridge for each feature.

    The unpenalised columns are projected out of all others. In units of their own those then have a plain ridge.
    """
    (count, _, columns), features = rows.factor.shape, problem.features
    roots, targets = penalty.by_feature(penalty.ridge, rows.factor).sqrt().mT, columns - features
    if roots.shape[1] > 1:
        positions = torch.arange(count * targets, device=problem.device)
        each = Penalty(1.0, weights=roots.square().expand(count, -1, -1).flatten(0, 1)[..., None])
        repeated = evened and (lambda: (even := evened()) and triangles.pick(even, positions // targets))
        rows = triangles.target_by_target(rows._replace(residual=roots.new_zeros(count, targets)), features, positions)
        coef, rank = _weighted_ridge(rows, problem, each, backend, solver, repeated)
        return coef.view(count, targets, features), rank.view(count, targets)
    (design, y), is_bare = rows.factor.tensor_split([features], 2), (roots == 0).expand(count, 1, features)
    flat = replace(problem, penalty=NO_PENALTY, batch=(count,), index=None)

    def bare(rows: Triangle) -> Triangle:
        return rows._replace(factor=rows.factor[..., :features] * is_bare)

    bare_evened = evened and (lambda: (even := evened()) and bare(even))
    inverse, rank = orthogonal.pseudo_inverse(bare(rows), flat, solver, backend, bare_evened)
    inverse, units = inverse * is_bare, roots.reciprocal().masked_fill(roots == 0, 0.0)
    scaled = torch.cat([design * units, y], 2)
    scaled -= (design @ inverse.mT) @ scaled
    centred = rows._replace(
        factor=triangles.triangulate(scaled, features) if scaled.shape[1] == features else scaled,
        origin=torch.zeros_like(rows.origin),
    )
    ridge = replace(flat, penalty=Penalty(1.0), cutoff=DOUBLE_CUTOFF, coarse=None)
    coef = orthogonal.solve_triangle(centred, ridge, solver, backend)[0] * units
    coef = coef + (y - design @ coef.mT).mT @ inverse + (y * 0).sum(1)[..., None]
    return coef, (rank.amax(1, keepdim=True) + (~is_bare).sum(2)).expand(-1, targets)
