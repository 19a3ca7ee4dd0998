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
from ...problem.triangle import Triangle, reduced, stacked, through_mean, triangulate
from ...problem.windows import NOT_FINITE, Level, WindowRule, plan_levels
from . import qr

# The rows of a block. With more features it has as many rows as those, so that its factor is no larger than it is.
MIN_BLOCK_ROWS = 16

FindTriangle = Callable[[Problem], Triangle]


def fit_windows(
    series: Problem, windows: WindowRule, out: Solution | Triangle, triangle: FindTriangle = qr.triangle
) -> bool:
    """`triangle` may be another back end's."""
    flat = out.flat() if isinstance(out, Solution) else out
    for place, part in series.chunks(WindowTriangles.numbers_kept(series)):
        entries = torch.arange(part.count * series.rows, device=series.device)
        for some, rows, settings in WindowTriangles(part, windows, triangle).in_runs(entries):
            found = _solve_full_rank(rows, settings, windows.min_rows) if isinstance(out, Solution) else rows
            for whole, values in zip(flat, found, strict=True):
                whole[place.start * series.rows :][some] = values
    return isinstance(out, Triangle)


class WindowTriangles:
    """Keeps the cores of some series, from which the `Triangle` of any of their windows takes one more merge."""

    def __init__(self, series: Problem, windows: WindowRule, triangle: FindTriangle) -> None:
        self.series, self.each_row, self.triangle, self.decay = series, series.segments(1), triangle, windows.decay
        self.levels = plan_levels(series.rows, windows, max(MIN_BLOCK_ROWS, series.features))
        self.cores = self._cores(None, self.levels)

    @staticmethod
    def numbers_kept(series: Problem) -> int:
        """For each series, about: the triangles of its blocks and of its cores, and the positions of its entries."""
        return series.rows * (3 * (series.features + series.targets) + 2)

    def in_runs(self, entries: Tensor) -> Iterator[tuple[Tensor, Triangle, Problem]]:
        """Runs of these positions in the flattened (series, N), their triangles, and a batch with their settings."""
        series = self.series
        for run in self._runs(len(entries), self.levels[0].merges + series.features):
            owners, numbers = entries[run] // series.rows, entries[run] % series.rows + 1
            found = self._windows(None, self.cores, self.levels[0], owners, numbers)
            square = pad(found.factor, (0, 0, 0, series.features - found.factor.shape[1]))
            penalty = series.penalty.map(series.select(owners).take)
            yield entries[run], found._replace(factor=square), replace(self._as_batch(square), penalty=penalty)

    def load(self, positions: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """`Problem.load` of the rows at these positions, shaped like `present`. The others get the weight 0."""
        loaded = self.each_row.select(positions.flatten()).load()
        data, weights = (t.view(*present.shape, t.shape[2]) for t in loaded)
        return data, weights.where(present[..., None], 0.0)

    def _cores(self, items: Triangle | None, levels: list[Level]) -> Triangle | None:
        """Those of the first of these levels, series after series. Its `items` are the rows if they are None."""
        level, *upper = levels
        if not upper:
            return None
        blocks = self._all_windows(items, None, *level.blocks_as_windows())
        return self._all_windows(blocks, self._cores(blocks, upper), upper[0], range(upper[0].windows))

    def _all_windows(self, items: Triangle | None, cores: Triangle | None, level: Level, numbers: range) -> Triangle:
        """The windows with these numbers, for each series."""
        found, rows_each = [], (level.merges + 1) * (1 if items is None else self.series.features + 3)
        for run in self._runs(self.series.count * len(numbers), rows_each):
            entries = torch.arange(run.start, run.stop, device=self.series.device)
            own = numbers.start + entries % len(numbers) * numbers.step
            found.append(self._windows(items, cores, level, entries // len(numbers), own))
        return Triangle(*map(torch.cat, zip(*found, strict=True)))

    def _windows(
        self, items: Triangle | None, cores: Triangle | None, level: Level, owners: Tensor, numbers: Tensor
    ) -> Triangle:
        """One window of each of the `owners`, which are series."""
        start, stop = level.ends(numbers)
        core, own = level.split(start, stop)
        positions, last_rows = (owners[:, None] * level.items + own.clamp(min=0)).flatten(), level.last_rows(stop)
        roots = self.decay and self.decay.roots(level.last_rows(own + 1), last_rows[:, None])
        if items is None:
            parts = [self._of_rows(positions, own >= 0, roots)]
        else:
            absent = (own < 0).flatten()
            found = Triangle(*(f[positions].masked_fill_(absent.view(-1, *[1] * (f.ndim - 1)), 0) for f in items))
            parts = [_faded(found, roots)]
        if cores is not None:
            positions = owners * (len(cores.rows) // self.series.count) + core
            roots = self.decay and self.decay.roots(level.last_rows(stop - stop % level.block), last_rows)
            parts.insert(0, _faded(Triangle(*(field[positions] for field in cores)), roots))
        return parts[0] if items is None and cores is None else self._merge(parts, len(owners))

    def _of_rows(self, positions: Tensor, present: Tensor, roots: Tensor | None) -> Triangle:
        data, weights = self.load(positions, present)
        if roots is None:
            return self.triangle(self._as_batch(data, weights))
        # A row whose weight has faded to 0 is still counted, and still spoils its window if it is not finite.
        found, used = self.triangle(self._as_batch(data, weights * roots[..., None].square())), weights != 0
        poison = (data * 0).where(used, 0.0).sum(1, keepdim=True)
        residual = found.residual + poison[:, 0, self.series.features :]
        return found._replace(factor=found.factor + poison, rows=used.sum((1, 2)), residual=residual)

    def _merge(self, parts: list[Triangle], count: int) -> Triangle:
        def factorise(data: Tensor, features: int) -> tuple[Tensor, Tensor]:
            found = self.triangle(replace(self._as_batch(data), intercept=False))
            return found.factor, found.residual

        return reduced(stacked(parts, count), self.series.features, factorise)

    def _as_batch(self, data: Tensor, weights: Tensor | None = None) -> Problem:
        (X, y), (count, rows, _) = data.tensor_split([self.series.features], 2), data.shape
        return replace(
            self.series, X=X, y=y, weights=weights, penalty=NO_PENALTY,
            batch=(count,), rows=rows, omit=Omit.NOWHERE, index=None,
        )  # fmt: skip

    def _runs(self, count: int, rows_each: int) -> Iterator[slice]:
        return spans(count, 2 * rows_each * (self.series.features + self.series.targets + 1), self.series.work_space)


def _faded(rows: Triangle, roots: Tensor | None) -> Triangle:
    """With the weights multiplied by the squares of these. Where none is left, the factor becomes 0 too."""
    if roots is None:
        return rows
    weight, pair_weight = (total * roots.flatten().square() for total in (rows.weight, rows.pair_weight))
    roots = roots.view(-1, 1) * (weight != 0)[:, None]
    factor, residual = rows.factor * roots[..., None], rows.residual * roots
    return rows._replace(factor=factor, weight=weight, pair_weight=pair_weight, residual=residual)


def substitute(rows: Triangle, settings: Problem) -> tuple[Tensor, Tensor, Callable[[Tensor | float], Tensor]]:
    """The square factor R with the ridge, the slopes (b, K, D), and a test that the rank rule cuts nothing.

    The test takes the weighted sums of squares (b, D) of any further rows, and then holds with those rows too.
    """
    features, factor = settings.features, rows.factor
    determined = rows.rows >= features + settings.intercept
    identity = torch.eye(*factor.shape[1:], dtype=factor.dtype, device=factor.device)
    if settings.penalty.has_ridge:
        ridges = settings.ridges()
        factor = triangulate(torch.cat([ridges.sqrt()[:, None, None] * identity, factor], 1), features)
        determined = determined | (ridges > 0)
    R, right = factor.tensor_split([features], 2)

    def is_full_rank(more_squares: Tensor | float) -> Tensor:
        inverse_diagonal = torch.linalg.solve_triangular(R, identity[:, :features], upper=True).square().sum(2)
        scales = R.square().sum(1) + rows.weight[:, None] * rows.origin[:, :features].square() + more_squares
        fragility, magnitude = (inverse_diagonal * scales).sqrt().sum(1), inverse_diagonal.sum(1) + 1 / rows.weight
        return judge_design(0.0, fragility, magnitude, features, 0.0, settings.cutoff)[1] & determined

    return R, torch.linalg.solve_triangular(R, right, upper=True).mT, is_full_rank


def _solve_full_rank(rows: Triangle, settings: Problem, min_rows: int) -> Solution:
    features, (_, coef, is_full_rank) = settings.features, substitute(rows, settings)
    finite = (rows.factor.sum(1) * 0 + rows.origin + rows.weight[:, None]).isfinite()
    if settings.penalty.has_ridge:
        finite &= settings.ridges().isfinite()[:, None]
    finite = finite[:, features:] & finite[:, :features].all(1, keepdim=True) & ~rows.residual.isnan()
    enough = rows.rows[:, None] >= min_rows
    rank = torch.where(is_full_rank(0.0)[:, None] & enough & finite, features, UNSETTLED)
    solution = through_mean(rows, settings, coef, rank)
    solution.rank.masked_fill_(~enough, 0).masked_fill_(~finite, NOT_FINITE)
    return solution
