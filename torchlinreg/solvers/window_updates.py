"""Windows with many features, as low-rank updates of a fit that their neighbours share.

A merge of QR factors costs some D³ for each window. But a run of consecutive windows has all but a few rows in common.
Let R be the factor of the common rows, A the other rows of one window, e their residuals under the common fit, and
U = A R⁻¹. By the Woodbury identity, the window's slopes are the common ones plus R⁻¹ Uᵀ (I + U Uᵀ)⁻¹ e. Rows are only
ever added, and the small system is well conditioned unless U is large, so this keeps the accuracy of QR.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import kernels
from ..kernels.portable.windows import WindowTriangles, substitute
from ..problem import Problem
from ..problem.solution import UNSETTLED, Solution
from ..problem.triangle import Triangle, through_mean
from ..problem.windows import WindowRule

# With fewer features, merging the factors is quicker.
MIN_FEATURES = 96
# The sum of U's squares may be this much. It bounds the condition number of the small system.
MAX_LEVERAGE = 64
# A longer run's small systems cost more than its common factor. A shorter one saves too little.
MIN_RUN, MAX_RUN = 4, 32
# In a span of time, the windows of a run may start so many times further apart than they end.
MAX_SPREAD = 3


def _run_length(series: Problem, windows: WindowRule) -> int:
    """How many windows share a fit, or 0 if this method does not serve. A row's leverage is about D / (rows - D)."""
    if windows.decay and series.penalty.has_ridge:  # which does not decay
        return 0
    spare = windows.length - series.features
    length = min(MAX_RUN, spare // 2, MAX_LEVERAGE * spare // (4 * series.features))
    return length if length >= MIN_RUN else 0


def solve(series: Problem, windows: WindowRule, out: Solution) -> None:
    """Fill `out` (series, N). A window is UNSETTLED unless its common rows have full rank and the others are modest."""
    length, rows = _run_length(series, windows), series.rows
    runs = _Runs(windows, rows, length, series.device) if length else None
    for place, part in series.chunks(WindowTriangles.numbers_kept(series)):
        own = Solution(*(t[place] for t in out))
        wanted = _start_without_fits(part, windows, own)
        if runs is None:
            own.rank.masked_fill_(wanted, UNSETTLED)
            continue
        chosen = pad(wanted.any(2), (0, -rows % runs.length)).view(part.count, -1, runs.length).any(2).nonzero()
        if not len(chosen):
            continue
        merged = WindowTriangles(part, runs.common, kernels.backend_for(series).triangle)
        for firsts, common, settings in merged.in_runs(chosen[:, 0] * rows + chosen[:, 1] * runs.length):
            owners, entries = firsts[:, None] // rows, firsts[:, None] % rows + runs.offsets
            found = _fit_runs(merged, runs, common, settings, owners, entries)
            inside = (entries < rows).flatten().nonzero()[:, 0]
            places, found = (owners * rows + entries).flatten()[inside], Solution(*(t[inside] for t in found))
            unwanted = ~wanted.flatten(0, 1)[places]
            found.rank.masked_fill_(unwanted, 0)
            found.counts[..., 1] = own.flat().counts[places, :, 1]
            for values in found.coef, found.intercept[..., None], found.level:
                values.masked_fill_(unwanted[..., None], math.nan)
            own.flat().put(places, found)


def _fit_runs(
    merged: WindowTriangles, runs: "_Runs", common: Triangle, settings: Problem, owners: Tensor, entries: Tensor
) -> Solution:
    """The flat solution of the `entries` (runs, length) of the series `owners` (runs, 1)."""
    others, members, complete = runs.others(entries)
    data, weights = merged.load(owners * merged.series.rows + others, members.any(1))
    if decay := merged.decay:  # without a ridge, a fit stays the same if all its weights grow alike
        roots = decay.roots(others, entries[:, :1]) / decay.roots(entries[:, :1], others)
        weights = weights * roots[..., None].square()
    found = _update(common, settings, data, weights, members)
    found.rank.masked_fill_(~complete.view(-1, 1), UNSETTLED)
    return found


class _Runs:
    """Runs of `length` windows. The window of the rule `common` at a run's first entry has the rows that all share."""

    def __init__(self, windows: WindowRule, rows: int, length: int, device: torch.device) -> None:
        self.length, self.offsets = length, torch.arange(length, device=device)
        self.starts, places = windows.all_starts(rows, device), torch.arange(rows, device=device)
        if windows.starts is not None:
            last_starts = self.starts[(places + length - 1).clamp(max=rows - 1)]
            self.common = windows._replace(starts=last_starts.minimum(places))
        else:
            self.common = windows._replace(length=windows.length - (length - 1) * (windows.length < rows))
        self.common_starts = self.common.all_starts(rows, device)
        before = min(int((self.common_starts - self.starts)[::length].max()), MAX_SPREAD * length)
        self.before = torch.arange(-before, 0, device=device)

    def others(self, entries: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For (runs, length) entries: the rows (runs, n) on either side of the common ones, which of those each window
        has (runs, length, n), and whether that makes up the window.
        """
        last, common = len(self.starts) - 1, self.common_starts[entries[:, :1]]
        others = torch.cat([common + self.before, entries[:, 1:]], 1)
        entries = entries.clamp(max=last)
        starts = self.starts[entries]
        members = (others[:, None] >= starts[..., None]) & (others[:, None] <= entries[..., None])
        return others.clamp(0, last), members, (starts <= common) & (starts >= common - len(self.before))


def _start_without_fits(series: Problem, windows: WindowRule, out: Solution) -> Tensor:
    """Make all fits NaN and count their rows. Returns (series, N, K): which have enough rows, all of them finite."""
    flags = []
    for data, weights in map(Problem.load, series.row_chunks()):
        in_x, in_y = (~data.isfinite()).tensor_split([series.features], 2)
        flags.append(torch.cat([weights != 0, in_y | in_x.any(2, keepdim=True) | weights.isnan()], 2))
    sums = pad(torch.cat(flags, 1).cumsum(1), (0, 0, 1, 0))
    used, bad = (sums[:, 1:] - sums[:, windows.all_starts(series.rows, series.device)]).tensor_split([1], 2)
    for part in out:
        part.fill_(math.nan if part.is_floating_point() else 0)
    out.counts[..., 1] = used
    return (used >= windows.min_rows) & (bad == 0)


def _update(common: Triangle, settings: Problem, data: Tensor, weights: Tensor, members: Tensor) -> Solution:
    """The fits of the `common` rows of each run with the `members` (runs, length, n) of its `data` (runs, n, D + K)."""
    features, length = settings.features, members.shape[1]
    data = data.nan_to_num(0.0, 0.0, 0.0)  # a window that has such a row is not wanted
    R, coef, is_full_rank = substitute(common, settings)
    gaps = (data - common.origin[:, None]) - common.drift[:, None]
    A, b = (gaps * weights.sqrt()).tensor_split([features], 2)
    U = torch.linalg.solve_triangular(R, A, upper=True, left=False)
    of_mean = (weights / common.weight[:, None, None]).sqrt() * settings.intercept
    leverages = U.square().sum(2, keepdim=True) + of_mean.square()
    modest = leverages <= MAX_LEVERAGE
    U, of_mean, weights, gaps = (t.where(modest, 0.0) for t in (U, of_mean, weights, gaps))

    system = (U @ U.mT + of_mean @ of_mean.mT)[:, None] * (members[..., None] & members[..., None, :])
    system.diagonal(0, 2, 3).add_(1)
    residuals = (b - A @ coef.mT)[:, None].where(members[..., None], 0.0)
    shares = torch.cholesky_solve(residuals, torch.linalg.cholesky_ex(system).L)
    steps = torch.linalg.solve_triangular(R.mT, shares.mT.flatten(1, 2) @ U, upper=False, left=False)
    coef = coef[:, None] + steps.unflatten(1, (length, -1))

    added = members * weights.mT
    total = common.weight[:, None, None] + added.sum(2, keepdim=True)
    drift = common.drift[:, None] + (added / total) @ gaps * settings.intercept
    origin = common.origin[:, None] + drift
    each = common._replace(
        origin=origin.flatten(0, 1), drift=((common.origin[:, None] - origin) + drift).flatten(0, 1),
        rows=common.rows.repeat_interleave(length),
    )  # fmt: skip
    # More rows only make the inverse smaller, so that of the common rows serves for the test of the rank.
    settled = is_full_rank((weights * data[..., :features].where(modest, 0.0).square()).sum(1))[:, None]
    settled = settled & (leverages.mT.where(members, 0.0).sum(2) <= MAX_LEVERAGE)
    rank = torch.where(settled.view(-1, 1), features, UNSETTLED).expand(-1, settings.targets)
    found = through_mean(each, settings, coef.flatten(0, 1), rank)
    found.rank.masked_fill_(~settled.view(-1, 1), UNSETTLED)  # also where the common rows are none
    return found
