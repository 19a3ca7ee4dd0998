"""Launch and check the first rung for all groups of a table: sort, sum the pieces, add those up, solve and refine."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...problem import Omit, Problem
from ...problem.penalty import NO_PENALTY
from ...problem.solution import UNSETTLED, Solution, solve_in_chunks
from ...problem.tolerances import summation_noise
from ...problem.triangle import Triangle
from ...runtime import devices
from ..portable.groups import sort_rows
from . import comparisons, guard, shapes
from .device.groups import sum_groups
from .device.tiles import solve_sums
from .fitting import Launch
from .operands import Totals, describe_data
from .sampling import choose, is_informative


def fused_groups(table: Problem, codes: Tensor, groups: int, out: Triangle | None = None) -> Solution | None:
    most = shapes.max_features(devices.capability(table.device))
    if out or table.penalty.per_target or not shapes.has_kernel(table, most):
        return None
    if table.omit and table.targets > 1:  # a target with gaps stays unsettled
        table = replace(table, omit=Omit.IN_X)
    order, edges = sort_rows(codes.where(_present(table), groups) if table.is_weighted else codes, groups)
    # The solve reads no rows. To it, each group is the whole table with the other groups' rows absent.
    each = replace(table, X=table.X[None], y=table.y[None], batch=(groups,), omit=Omit.IN_X)
    each.weights = None if table.weights is None else table.weights[None]

    def solve(part: Problem) -> Solution:
        first = part.index.start if isinstance(part.index, range) else 0
        return _Pieces(table, order, edges[first : first + part.count + 1]).solution(part)

    try:
        return solve_in_chunks(each, 3 * (table.features + 2) * (table.features + table.targets + 1), solve)
    except guard.Unusable:
        return None


def _present(table: Problem) -> Tensor:
    """(N,): the rows that are not absent. One with a bad weight stays, to spoil its group."""
    weights = (part.fetch()[2] if table.omit else part.weights for part in table.row_chunks())
    return torch.cat([part.flatten() != 0 for part in weights if part is not None])


class _Pieces:
    """Some consecutive groups, cut as `device.groups` explains."""

    def __init__(self, table: Problem, order: Tensor, edges: Tensor) -> None:
        self.table, self.order, self.edges, self.groups = table, order, edges, len(edges) - 1
        self.block = 1 + table.features + table.targets, table.features + 2
        self.sizes = shapes.for_solve(table.features, table.targets)
        self.step = shapes.TILES[self.sizes["P"]][0]
        most = min(shapes.ENOUGH_WARPS, table.work_space // (3 * self.block[0] * self.block[1]))
        self.run, runs = shapes.split_rows(table.rows, table.features, self.sizes["num_warps"], self.step, 1, most)
        cuts = torch.arange(self.run, (runs + 1) * self.run, self.run, device=table.device)
        self.owners = torch.searchsorted(edges[1:-1], cuts)
        # The rows of a piece are added one by one, and so are the pieces. All may round the same way.
        self.noise = summation_noise((min(self.run, table.rows) + runs) ** 2 / 64)

    def solution(self, groups: Problem) -> Solution:
        solution, shifts = Solution.empty(groups), self._new(self.groups, self.table.features + self.table.targets)
        ridges = groups.ridges().contiguous() if groups.penalty.has_ridge else None
        totals = self._totals(None, shifts), shifts

        def solve(
            launch: Launch, totals: Totals, ridges: Tensor | None, products: Tensor | None, out: Solution
        ) -> None:
            launch(
                solve_sums, len(totals[0]), groups.device, *totals, ridges, products, tuple(out),
                groups.features, groups.targets, self.noise, groups.cutoff, INTERCEPT=groups.intercept,
                FINAL=groups.dtype is torch.float32 or products is not None, **self.sizes,
            )  # fmt: skip

        def refine_some(chosen: Tensor, products: Tensor, out: Solution) -> None:
            own_ridges = None if ridges is None else ridges[chosen]
            solve(guard.launch_unchecked, (totals[0][chosen], shifts[chosen]), own_ridges, products, out)

        compare = partial(comparisons.solutions, groups, solution, self.noise, totals)
        solve(partial(guard.launch, compare), totals, ridges, None, solution)
        if groups.dtype is torch.float64:
            products = self._totals(solution, shifts)[:, 1 + groups.features :, :-1].contiguous()
            compare = partial(comparisons.refinements, groups, solution, self.noise, totals, refine_some)
            solve(partial(guard.launch, compare), totals, ridges, products, solution)
        return solution

    def _totals(self, fit: Solution | None, shifts: Tensor) -> Tensor:
        """Each group's block of sums, with the residuals of `fit` in the place of y."""
        blocks = self._new(self.groups + len(self.owners), *self.block)
        self._sums(partial(guard.launch, partial(self._compare, blocks, fit, shifts)), blocks, fit, shifts)
        totals, later = blocks.tensor_split([self.groups])
        # A group's last cut gets the sum of its later pieces, and its other cuts get 0. So the order of the
        # additions to its total, which a GPU leaves to chance, does not matter.
        starts = torch.nn.functional.pad(torch.searchsorted(self.owners, self.owners), (0, 1), value=len(later))
        return totals.index_add_(0, self.owners, torch.segment_reduce(later, "sum", offsets=starts, unsafe=True))

    def _sums(self, launch: Launch, blocks: Tensor, fit: Solution | None, shifts: Tensor) -> None:
        table, (data, width) = self.table, describe_data(self.table)
        launch(
            sum_groups, len(blocks), table.device, *data, self.order, self.edges, self.owners, fit and tuple(fit),
            blocks, shifts, self.groups, self.run, table.features // width, table.targets,
            V=width, INTERCEPT=table.intercept, T=self.step, STAGES=shapes.STAGES,
            SHORT=any(t and t[0].element_size() < 4 for t in data), **self.sizes,
        )  # fmt: skip

    def _new(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float64, device=self.table.device)

    def _compare(self, blocks: Tensor, fit: Solution | None, shifts: Tensor) -> Iterator[guard.Comparison]:
        """At the solution the products with the residuals are all but 0, which would show nothing. So try others."""
        table, features = self.table, self.table.features
        if fit is not None:
            coef = fit.coef * torch.linspace(0.25, 0.75, features, dtype=torch.float64, device=table.device)
            fit, blocks = (
                fit._replace(coef=coef, counts=torch.full_like(fit.counts, UNSETTLED)),
                torch.empty_like(blocks),
            )
            self._sums(guard.launch_unchecked, blocks, fit, shifts)
        for piece in choose(is_informative(blocks[:, 1 + features :, -1]).any(1)):
            group = piece if piece < self.groups else int(self.owners[piece - self.groups])
            first, end = self.edges[group : group + 2].tolist()
            start = first if piece < self.groups else (piece - self.groups + 1) * self.run
            if not first + (piece >= self.groups) <= start < end:
                continue
            rows = self.order[start : min(end, (start // self.run + 1) * self.run)]
            X, y, shift = table.X[rows][None], table.y[rows][None], shifts[group : group + 1]
            if fit is not None:
                base, offset = fit.level[group].unbind(1)
                y = y.double() - base - offset - (X.double() - fit.centre[group]) @ fit.coef[group].T
                shift = torch.cat([fit.centre[group], torch.zeros_like(base)[None]], 1)
            weights = None if table.weights is None else table.weights[rows][None]
            part = replace(
                table, X=X, y=y, weights=weights, penalty=NO_PENALTY, batch=(1,), rows=len(rows), omit=Omit.NOWHERE
            )
            yield from comparisons.partial_moments(part, blocks[piece][None, None], shift, len(rows), self.noise)
