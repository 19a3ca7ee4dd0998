"""The rows that `sum_scores` leaves out under HC2 and HC3, as their residual and 1 - leverage are mostly rounding.

Such a row's term in HC3 is the square of how far the parameters move when it is dropped. So it is dropped, and the
problem is fitted again. If that lowers the rank, its leverage is exactly 1.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm
from torch.nn.functional import pad

from .. import kernels
from ..problem import Omit, Problem, spans
from ..problem.solution import Predictor, Solution
from ..problem.statistics import HIGH_LEVERAGE
from ..solvers.closed_form import ladder
from ..solvers.whitening import Whitening, whiten


def whitened_runs(part: Problem, design: Whitening) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
    """Runs of rows: where each starts, its `Problem.load`, and its whitened terms (b, n, P)."""
    for rows in spans(part.rows, 4 * part.count * (part.features + part.targets), part.work_space):
        data, weights = part.row_range(rows).load()
        yield rows.start, data, weights, _whitened(part, design, data[..., : part.features], weights)


def _whitened(part: Problem, design: Whitening, X: Tensor, weights: Tensor) -> Tensor:
    origin, drift, weight, inverse = map(part.take, (design.origin, design.drift, design.weight, design.inverse))
    u = kernels.backend_for(part).matmul((X - origin).sub_(drift), inverse.expand(len(X), -1, -1))
    return torch.cat([weight.rsqrt().expand(*X.shape[:2], 1)] * part.intercept + [u], -1).mul_(weights.sqrt())


def refit(
    problem: Problem, once: Problem, solution: Solution, design: Whitening, which: Tensor, power: int
) -> tuple[Tensor, Tensor]:
    """`blind` and `influence` of `Estimates`, before the division by the scale. `which` (B) have such rows.

    `once` has a single copy of each row. One that has several has a leverage of at most a half.
    """
    problems, rows, u, is_blind = _high_rows(once, design, which.flatten().nonzero()[:, 0])
    slots = torch.arange(len(problems), device=u.device) - torch.searchsorted(problems, problems)
    size, terms = int(slots.max()) + 1 if len(slots) else 0, u.shape[1]
    moves, pending = u.new_zeros(len(u), problem.targets, terms), (~is_blind).nonzero()[:, 0]
    numbers_each = (problem.rows + 8 * terms) * (terms + problem.targets + 1)
    for place, part in problem.select(problems[pending]).chunks(numbers_each):
        some = pending[place]
        moves[some], is_blind[some] = _without_row(part, solution, rows[some], power)
    unseen, influence = u.new_zeros(problem.count, size, terms), u.new_zeros(problem.count, size, *moves.shape[1:])
    unseen[problems, slots], influence[problems, slots] = (
        u * is_blind[:, None],
        moves.masked_fill_(is_blind[:, None, None], 0.0),
    )
    blind, influence = (unseen.mT @ unseen)[:, None], influence.movedim(1, -1)
    return blind.reshape(*problem.batch, *blind.shape[1:]), influence.reshape(*problem.batch, *influence.shape[1:])


def _high_rows(problem: Problem, design: Whitening, positions: Tensor) -> tuple[Tensor, ...]:
    """For each such row, by problem: that problem, the row, its whitened terms, and whether it has a column to itself.

    That spares the refit for the dummies of single rows, of which there may be many.
    """
    found = []
    numbers_each = (problem.features + problem.targets) * (problem.features + 4 * problem.rows)
    for place, part in problem.select(positions).chunks(numbers_each):
        runs, entries = [], positions.new_zeros(part.count, part.features)
        for start, data, _, u in whitened_runs(part, design):
            filled, (b, n) = data[..., : part.features] != 0, (vecdot(u, u) > HIGH_LEVERAGE).nonzero().unbind(1)
            entries += filled.sum(1)
            runs.append((b, start + n, u[b, n], filled[b, n]))
        b, n, u, filled = map(torch.cat, zip(*runs, strict=True))
        found.append((positions[place][b], n, u, (filled & (entries[b] == 1)).any(1)))
    fields = [torch.cat(field) for field in zip(*found, strict=True)]
    order = fields[0].argsort(stable=True)
    return tuple(field[order] for field in fields)


def _without_row(part: Problem, solution: Solution, rows: Tensor, power: int) -> tuple[Tensor, Tensor]:
    """How far (b, K, P) the row of each problem moves its parameters, and whether (b,) it changes the rank.

    For HC2 the move is multiplied by the root of 1 - leverage.
    """
    (X, y, given), at = part.fetch(), (torch.arange(part.count, device=rows.device), rows)
    weights = X.new_ones(part.count, part.rows, 1, dtype=torch.float64) if given is None else given.clone()
    own_weight, weights[at] = weights[at], 0.0
    rest = replace(
        part, X=X, y=y, weights=weights, batch=(part.count,), index=None, omit=Omit.NOWHERE, dtype=torch.float64
    )
    other = ladder.solve(rest, "auto", "propagate")
    own = Predictor(*map(part.take, (solution.coef, solution.centre, solution.level)))
    move = own.coef - other.coef
    if part.intercept:  # the levels are compared among the other rows, where they do not cancel
        rise = (own.level - other.level).sum(-1) + vecdot(other.centre - own.centre, own.coef)
        move = torch.cat([(rise - vecdot(other.centre, move))[..., None], move], -1)
    if power == 1:
        design = whiten(rest.with_targets(y.new_zeros(part.count, part.rows, 1)), full_rank=not rest.is_wide)
        u = _whitened(rest, design, X[at][:, None].double(), own_weight[:, None])
        move /= vector_norm(pad(u, (0, 1), value=1.0), dim=-1, keepdim=True)
    return move, (other.rank != part.take(solution.counts)[..., 0]).any(1)
