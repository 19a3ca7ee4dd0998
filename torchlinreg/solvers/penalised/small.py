"""From the triangles of problems to their fits under any `Penalty`."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ...kernels import Backend, routing
from ...problem import Problem
from ...problem.penalty import NO_PENALTY, Minimisers, PenalisedFits, Penalty
from ...problem.rank_rule import is_mixed, under_rank_rule
from ...problem.solution import Solution
from ...problem.statistics import Elimination, column_norms
from ...problem.tolerances import DOUBLE_CUTOFF, EPS64
from ...problem.triangle import Triangle, through_mean
from .. import triangles
from ..closed_form import orthogonal
from ..closed_form.orthogonal import Evened

# A design with more than WIDE_RATIO columns for each row, and more than MIN_WORKING_SET, is solved on a part of them.
WIDE_RATIO, MIN_WORKING_SET = 4, 128


def solution_of(
    rows: Triangle, problem: Problem, backend: Backend, solver: str = "auto", evened: Evened | None = None,
    start: Tensor | None = None,
) -> Solution:  # fmt: skip
    """`orthogonal.solution_of` for any penalty. `start` is (b, D, K)."""
    if problem.penalty.is_plain or not problem.features:
        return orthogonal.solution_of(
            rows, replace(problem, penalty=Penalty(problem.penalty.ridge)), backend, solver, evened
        )
    penalty = problem.penalty.map(problem.take)
    if penalty.is_smooth:
        return through_mean(rows, problem, *_weighted_ridge(rows, problem, penalty, backend, solver, evened))
    coef, ranks, _ = minimise(rows, problem, penalty, backend, evened, start=start)
    return through_mean(rows, problem, coef.flatten(1, 2), ranks.flatten(1))


def minimise(
    rows: Triangle, problem: Problem, penalty: Penalty, backend: Backend, evened: Evened | None = None,
    lassos: Tensor | None = None, start: Tensor | None = None,
) -> Minimisers:  # fmt: skip
    """The `penalty` has a flat batch. Paths of `lassos` (b, K, A) take the place of its own."""

    def solve(factor: Tensor, floors: Tensor, cutoff: float) -> Minimisers:
        return _on_working_sets(PenalisedFits.of(factor, floors, cutoff, penalty, lassos, start), backend)

    mixed = is_mixed(problem)
    floors = under_rank_rule(rows, problem).floors if problem.intercept or mixed else rows.origin[:, : problem.features]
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
    if problem.device.type == "cpu" and not _is_very_wide(rows, features):
        return 4 * features
    return (rows + min(features, WIDE_RATIO * rows) * problem.penalty.has_ridge + 1) * (features + 1)


def _is_very_wide(rows: int, features: int) -> bool:
    return features > max(WIDE_RATIO * rows, MIN_WORKING_SET)


def _on_working_sets(fits: PenalisedFits, backend: Backend) -> Minimisers:
    """`Backend.active_set`, but for a very wide design only on the columns that have the most to gain.

    The others stay at their allowed values nearest 0. The working set doubles until none of them would gain.
    """
    (count, rows, features), (_, each, length) = fits.design.shape, fits.lassos.shape
    if not _is_very_wide(rows, features):
        return backend.active_set(fits)
    rest = torch.zeros_like(fits.lower).clamp(fits.lower, fits.upper)
    norms, coef = column_norms(fits.design)[:, None], rest[:, :, None].expand(-1, -1, length, -1)
    noise = EPS64 * column_norms(fits.targets.mT)[..., None]
    is_member, found, size = torch.zeros_like(rest, dtype=torch.bool), None, 2 * rows
    while True:
        gains = (_gains(fits, coef) / norms).nan_to_num_(-math.inf).masked_fill_(is_member, -math.inf)
        if found and not (gains > noise).any():
            return Minimisers(coef, *(part.unflatten(0, (count, each))[:, :, 0] for part in found[1:]))
        members = gains.masked_fill_(is_member, math.inf).topk(min(size, features), 2).indices.sort(2).values
        is_member, size = is_member.scatter(2, members, True), 2 * size

        def own(lines: Tensor, members: Tensor = members) -> Tensor:
            return lines.expand(-1, each, -1).gather(2, members).flatten(0, 1)[:, None]

        targets = fits.targets - rest.masked_fill(is_member, 0.0) @ fits.design.mT  # NaN if any column is not finite
        part = PenalisedFits(
            design=fits.design[:, None].take_along_dim(members[:, :, None], 3).flatten(0, 1),
            floors=own(fits.floors[:, None])[:, 0],
            targets=targets.flatten(0, 1)[:, None],
            lassos=fits.lassos.flatten(0, 1)[:, None],
            weights=own(fits.weights),
            lower=own(fits.lower),
            upper=own(fits.upper),
            start=own(coef[:, :, 0].nan_to_num(0.0, 0.0, 0.0)),
            ridges=None if fits.ridges is None else own(fits.ridges),
            cutoff=fits.cutoff,
        )
        found = backend.active_set(part)
        coef = coef.scatter(3, members[:, :, None].expand(-1, -1, length, -1), found.coef.view(count, each, length, -1))


def _gains(fits: PenalisedFits, coef: Tensor) -> Tensor:
    """(b, J, D): how steeply the objective falls along each column, at most, at `coef` (b, J, A, D)."""
    fitted = (coef.flatten(1, 2) @ fits.design.mT).unflatten(1, coef.shape[1:3])
    descent = ((fits.targets[:, :, None] - fitted).flatten(1, 2) @ fits.design).view(coef.shape)
    if fits.ridges is not None:
        descent -= fits.ridges[:, :, None] * coef
    kinks = fits.lassos[..., None] * fits.weights[:, :, None]
    rising = (descent - kinks.where(coef >= 0, -kinks)).where(coef < fits.upper[:, :, None], -math.inf)
    falling = (-descent - kinks.where(coef <= 0, -kinks)).where(coef > fits.lower[:, :, None], -math.inf)
    return rising.maximum(falling).amax(2)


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
