"""The QR factor of any window of a series, merged as `problem.windows` explains, and the fits of full rank."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...problem import Omit, Problem, spans
from ...problem.penalty import NO_PENALTY
from ...problem.solution import UNSETTLED, Solution
from ...problem.tolerances import judge_design
from ...problem.triangle import Triangle, reduced, stacked, triangulate
from ...problem.windows import NOT_FINITE, Level, WindowRule, plan_levels
from . import qr

# The rows of a block. With more features it has as many rows as those, so that its factor is no larger than it is.
MIN_BLOCK_ROWS = 16

FindTriangle = Callable[[Problem], Triangle]


def fit_windows(series: Problem, windows: WindowRule, out: Solution, triangle: FindTriangle = qr.triangle) -> bool:
    """`triangle` may be another back end's."""
    by_series = out.reshaped(series.count, series.rows)
    for place, part in series.chunks(WindowTriangles.numbers_kept(series)):
        triangles, flat = WindowTriangles(part, windows, triangle), Solution(*(t[place] for t in by_series)).flat()
        for entries, rows, settings in triangles.in_runs(torch.arange(len(flat.coef), device=series.device)):
            flat.put(entries, _solve_full_rank(rows, settings, windows.min_rows))
    return False


class WindowTriangles:
    """Keeps the cores of some series, from which the `Triangle` of any of their windows takes one more merge."""

    def __init__(self, series: Problem, windows: WindowRule, triangle: FindTriangle) -> None:
        self.series, self.each_row, self.triangle = series, series.segments(1), triangle
        self.first, *upper = plan_levels(series.rows, windows, max(MIN_BLOCK_ROWS, series.features))
        self.cores = self._windows_of_blocks(self._blocks_of_rows(), upper) if upper else None

    @staticmethod
    def numbers_kept(series: Problem) -> int:
        """For each series, about: the triangles of its blocks and of its cores, and the positions of its entries."""
        return series.rows * (3 * (series.features + series.targets) + 2)

    def in_runs(self, entries: Tensor) -> Iterator[tuple[Tensor, Triangle, Problem]]:
        """Runs of these positions in the flattened (series, N), their triangles, and a batch with their settings."""
        series = self.series
        for run in self._runs(len(entries), self.first.merges + series.features):
            owners, stops = entries[run] // series.rows, entries[run] % series.rows + 1
            own = self._own_rows(owners, stops)
            found = self.triangle(own)
            if self.cores is not None:
                found = self._merge([_cores_of(self.cores, self.first, owners, stops), found], len(owners))
            square = pad(found.factor, (0, 0, 0, series.features - found.factor.shape[1]))
            settings = replace(own, penalty=series.penalty.map(series.select(owners).take))
            yield entries[run], found._replace(factor=square), settings

    def _own_rows(self, owners: Tensor, stops: Tensor) -> Problem:
        """The rows that these windows add to their cores, as a batch."""
        positions, present = _own_items(self.first, owners, stops)
        data, weights = (t.view(*present.shape, t.shape[2]) for t in self.each_row.select(positions).load())
        return self._as_batch(data, weights.where(present[..., None], 0.0), self.series.intercept)

    def _merge(self, parts: list[Triangle], count: int) -> Triangle:
        def factorise(data: Tensor, features: int) -> tuple[Tensor, Tensor]:
            found = self.triangle(self._as_batch(data, None, intercept=False))
            return found.factor, found.residual

        return reduced(stacked(parts, count), self.series.features, factorise)

    def _as_batch(self, data: Tensor, weights: Tensor | None, intercept: bool) -> Problem:
        (X, y), (count, rows, _) = data.tensor_split([self.series.features], 2), data.shape
        return replace(
            self.series, X=X, y=y, weights=weights, penalty=NO_PENALTY,
            batch=(count,), rows=rows, intercept=intercept, omit=Omit.NOWHERE, index=None,
        )  # fmt: skip

    def _blocks_of_rows(self) -> Triangle:
        blocks = self.series.segments(self.first.block)
        parts = (blocks.select(range(run.start, run.stop)) for run in self._runs(blocks.count, blocks.rows))
        return _concatenated([self.triangle(part) for part in parts])

    def _windows_of_blocks(self, blocks: Triangle, levels: list[Level]) -> Triangle:
        """For each series, the windows of the first of these levels that stop before block 0, 1, ..., `items`."""
        level, cores = levels[0], None
        if len(levels) > 1:
            cores = self._windows_of_blocks(self._merged(blocks, None, *level.blocks_as_windows()), levels[1:])
        return self._merged(blocks, cores, level, range(level.items + 1))

    def _merged(self, blocks: Triangle, cores: Triangle | None, level: Level, stops: range) -> Triangle:
        """The windows with these stops, for each series."""
        merged = []
        for run in self._runs(self.series.count * len(stops), (level.merges + 1) * (self.series.features + 3)):
            entries = torch.arange(run.start, run.stop, device=self.series.device)
            owners, own_stops = entries // len(stops), stops.start + entries % len(stops) * stops.step
            positions, present = _own_items(level, owners, own_stops)
            absent = ~present.flatten()
            own = Triangle(*(f[positions].masked_fill_(absent.view(-1, *[1] * (f.ndim - 1)), 0) for f in blocks))
            parts = [own] if cores is None else [_cores_of(cores, level, owners, own_stops), own]
            merged.append(self._merge(parts, len(owners)))
        return _concatenated(merged)

    def _runs(self, count: int, rows_each: int) -> Iterator[slice]:
        return spans(count, 2 * rows_each * (self.series.features + self.series.targets + 1), self.series.work_space)


def _cores_of(cores: Triangle, level: Level, owners: Tensor, stops: Tensor) -> Triangle:
    positions = owners * (level.items // level.block + 1) + stops // level.block
    return Triangle(*(field[positions] for field in cores))


def _own_items(level: Level, owners: Tensor, stops: Tensor) -> tuple[Tensor, Tensor]:
    """What these windows add to their cores: positions in the flattened (series, items), and which (b, n) exist."""
    steps, within = torch.arange(level.merges, device=stops.device), stops[:, None] % level.block
    items = stops[:, None] - within + steps - level.width * (steps >= within)
    return (owners[:, None] * level.items + items.clamp(min=0)).flatten(), items >= 0


def _concatenated(parts: list[Triangle]) -> Triangle:
    return Triangle(*map(torch.cat, zip(*parts, strict=True)))


def _solve_full_rank(rows: Triangle, settings: Problem, min_rows: int) -> Solution:
    """Back substitution, where the inverse of the factor shows that the rank rule cuts nothing."""
    features, factor = settings.features, rows.factor
    determined = rows.rows >= features + settings.intercept
    identity = torch.eye(*factor.shape[1:], dtype=factor.dtype, device=factor.device)
    finite = (factor.sum(1) * 0 + rows.origin + rows.weight[:, None]).isfinite()
    if settings.penalty.has_ridge:
        ridges = settings.ridges()
        factor = triangulate(torch.cat([ridges.sqrt()[:, None, None] * identity, factor], 1), features)
        determined, finite = determined | (ridges > 0), finite & ridges.isfinite()[:, None]
    (R, right), (x_drift, y_drift) = factor.tensor_split([features], 2), rows.drift.tensor_split([features], 1)
    coef = torch.linalg.solve_triangular(R, right, upper=True).mT
    offset = y_drift - (coef * x_drift[:, None]).sum(-1)

    inverse_diagonal = torch.linalg.solve_triangular(R, identity[:, :features], upper=True).square().sum(2)
    scales = R.square().sum(1) + rows.weight[:, None] * rows.origin[:, :features].square()
    fragility, magnitude = (inverse_diagonal * scales).sqrt().sum(1), inverse_diagonal.sum(1) + 1 / rows.weight
    full_rank = judge_design(0.0, fragility, magnitude, features, 0.0, settings.cutoff)[1] & determined
    finite = finite[:, features:] & finite[:, :features].all(1, keepdim=True) & ~rows.residual.isnan()
    enough = rows.rows[:, None] >= min_rows
    rank = torch.where(full_rank[:, None] & offset.isfinite() & enough & finite, features, UNSETTLED)
    solution = Solution.through(settings, coef, rows.origin, offset, rank, rows.rows)
    solution.rank.masked_fill_(~enough, 0).masked_fill_(~finite, NOT_FINITE)
    return solution
