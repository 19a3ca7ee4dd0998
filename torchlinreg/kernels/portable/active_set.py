"""Least squares under a lasso and bounds, by an active-set method after Lawson and Hanson.

Zero and the bounds cut each coefficient's range into pieces, on which the lasso is a plain slope. A coefficient is
either free within one piece, or held where it is. The tableau is Q^T [design, target - the held columns' part], with
the free columns first and Q such that they form a triangle R. One step does this:

1. Solve for the free coefficients: R^T pull = slopes, then R goal = target - pull.
2. If a goal lies outside its piece, go as far as all stay inside, and hold the coefficient that gets to its end.
3. Otherwise go there, and free the held coefficient along which the objective falls most steeply, or stop.

A column that depends on the free ones is freed only if the lasso gains by it. Its pivot is then of rounding size, so
the goal lies very far along the null direction, and step 2 exchanges it for another column.

Here all fits of a batch take each step together, whichever of 2 and 3 that is for them.
"""

import math
from dataclasses import dataclass, fields

import torch
from torch import Tensor
from torch.linalg import solve_triangular, vecdot, vector_norm
from torch.nn.functional import pad

from ...problem.formulas import power_of_two
from ...problem.penalty import Minimisers, PenalisedFits
from ...problem.tolerances import EPS64
from ...runtime.devices import is_gpu

# The relative rounding of the tableau. A gain, or a distance from the end of a piece, that is below it counts as none.
NOISE = 4 * EPS64
# Rounding could make ties go round in circles. So after PATIENCE rounds the noise doubles with each further one, until
# no gain is above it. A round has so many more steps than there are features, and few fits need three.
PATIENCE, SPARE_STEPS = 12, 8
# Numbers further than this from 1 have no say beside the tableau's, and their squares would leave the range.
HUGE = 1e100
# A GPU is asked only once in so many steps which fits have ended.
GPU_STEPS = 4


def active_set(fits: PenalisedFits) -> Minimisers:
    search, (count, each, length) = _Search.begin(fits), fits.lassos.shape
    # The place after the end of a path takes what is written for a fit that has no new answer.
    coef = fits.design.new_full((count * each, length + 1, fits.design.shape[2]), math.nan)
    ranks = torch.zeros_like(coef[..., 0], dtype=torch.int64)
    found = Minimisers(coef, ranks, torch.zeros_like(ranks))
    while len(search.places):
        for _ in range(GPU_STEPS if is_gpu(coef.device) else 1):
            search.step(fits.cutoff, found)
        going = (search.stage < length).nonzero()[:, 0]
        if len(going) < len(search.places):
            search = _Search(*(getattr(search, field.name)[going] for field in fields(search)))
    return Minimisers(*(part[:, :-1].unflatten(0, (count, each)) for part in found))


@dataclass
class _Search:
    """n fits on their way, in units that bring each column and the target near 1."""

    tableau: Tensor  # (n, M, D + 1)
    columns: Tensor  # (n, 11, D): what `step` unpacks, in the order of the tableau's columns
    free: Tensor  # (n, 1), how many columns are
    size: Tensor  # (n, 1), the norm of the target at the start
    lassos: Tensor  # (n, A)
    stage: Tensor  # (n, 1), which of them is next; A at the end
    steps: Tensor  # (n, 1), taken for it
    places: Tensor  # (n,), in the results

    @staticmethod
    def begin(fits: PenalisedFits) -> "_Search":
        (_, each, length), (rows, features) = fits.lassos.shape, fits.design.shape[1:]
        lower, upper, weights, lassos = (t.flatten(0, 1) for t in (fits.lower, fits.upper, fits.weights, fits.lassos))
        tableau = lower.new_zeros(len(lower), fits.height, features + 1)
        design, target = tableau.tensor_split([features], 2)
        design.unflatten(0, (-1, each))[:, :, :rows], target[:, :rows, 0] = (
            fits.design[:, None],
            fits.targets.flatten(0, 1),
        )
        if fits.ridges is not None:
            design[:, rows:].diagonal(0, 1, 2).copy_(fits.ridges.flatten(0, 1).sqrt())
        x = fits.start.flatten(0, 1).clamp(lower, upper)
        reach = target.abs().amax(1, keepdim=True)
        target.baddbmm_(design, x[..., None], alpha=-1)
        spoilt = ~(tableau * 0).sum((1, 2)).isfinite()[:, None]
        units = tableau.abs().amax(1)
        units[:, features:].clamp_(min=reach[:, 0])
        units = power_of_two(units)
        units.masked_fill_(units == 0, 1.0)
        tableau /= units[:, None]
        (x_units, y_unit), (norms, size) = (t.tensor_split([features], 1) for t in (units, vector_norm(tableau, dim=1)))
        scales = norms.hypot(fits.floors.repeat_interleave(each, 0) / x_units)
        back, zeros = y_unit / x_units, torch.zeros_like(x)
        weights, lassos = weights / x_units, lassos / y_unit  # the product of the two units may be out of range
        is_inside = (lower < x) & (x < upper) & ((x != 0) | (weights * lassos.amax(1, keepdim=True) == 0))
        feature = torch.arange(features, device=x.device).expand_as(x)
        columns = x / back, lower / back, upper / back, zeros, weights, norms, scales, back, feature
        return _Search(
            tableau, torch.stack([*columns, is_inside, zeros], 1), torch.zeros_like(spoilt, dtype=torch.int64),
            size.maximum(reach[:, 0] / y_unit), lassos, spoilt * length, torch.zeros_like(size),
            torch.arange(len(x), device=x.device),
        )  # fmt: skip

    def step(self, cutoff: float, found: Minimisers) -> None:
        """It writes the answers that it reaches into `found`."""
        height, features, length = self.tableau.shape[1], self.columns.shape[2], self.lassos.shape[1]
        x, lower, upper, sign, weights, norms, scales, back, feature, urgent, refused = self.columns.unbind(1)
        design, target, side = self.tableau[..., :features], self.tableau[..., features], min(height, features)
        row, column = (torch.arange(count, device=x.device) for count in (height, features))
        is_top, is_free = row < self.free, column < self.free
        lassos = self.lassos.gather(1, self.stage.clamp(max=length - 1))
        kinks = (weights * lassos).nan_to_num_(0.0).clamp_(max=HUGE)
        noise = NOISE * torch.exp2((self.steps / (features + SPARE_STEPS) - PATIENCE).clamp(min=0))
        R = design[:, :side, :side].where(is_free[:, None, :side], (row[:side, None] == row[:side]).double())

        def solve(right: Tensor, transposed: bool = False) -> Tensor:
            right = right[:, :side].where(is_free[:, :side], 0.0)[..., None]
            return solve_triangular(R.mT if transposed else R, right, upper=not transposed)[..., 0]

        pull = pad(solve(sign * kinks, transposed=True), (0, height - side))
        goal = pad(solve(target - pull), (0, features - side)).where(is_free, x)
        low, high = lower.where(sign <= 0, lower.clamp(min=0)), upper.where(sign >= 0, upper.clamp(max=0))
        below, above = goal - low, high - goal
        end, room = low.where(below < above, high), below.minimum(above)
        shares = ((end - x) / (goal - x)).where(room < 0, 1.0).where(is_free & (room * norms <= noise * self.size), 2.0)
        share, leaving = shares.min(1, keepdim=True)
        holds = share <= 1
        x.copy_(x.addcmul(share, goal - x).clamp(low, high).where(holds & is_free, goal))

        residual = pull.where(is_top, target)
        outside = design.masked_fill(is_top[..., None], 0.0)
        descent, pivots = (residual[:, None] @ design)[:, 0], vector_norm(outside, dim=1)
        rising = (descent - kinks.where(x >= 0, -kinks)).where(x < upper, -math.inf)
        falling = (-descent - kinks.where(x <= 0, -kinks)).where(x > lower, -math.inf)
        gains, distance = rising.maximum(falling), vector_norm(residual, dim=1, keepdim=True)
        is_candidate = (gains > noise * (norms * distance + pivots * self.size)) & (refused == 0)
        scores = (gains / norms).where(is_candidate, 0.0).masked_fill_(urgent != 0, math.inf).masked_fill_(is_free, 0.0)
        score, entering = scores.max(1, keepdim=True)
        chosen = leaving.where(holds, entering)
        is_chosen, line = column == chosen, design.take_along_dim(chosen[:, None], 2)[..., 0]
        pivot, gain, scale, norm, direction = (
            t.gather(1, chosen) for t in (pivots, gains, scales, norms, rising - falling)
        )
        # How far the rounding of this column and of those that it depends on may have moved it from their span.
        blur = scale + vecdot(solve(line).abs(), scales[:, :side])[:, None]
        is_worthwhile = (pivot > cutoff * blur) | (gain > (2 * pivot + noise * blur) * distance)
        examines = ~holds & (score > 0)
        frees = examines & is_worthwhile & (self.free < height) & (norm > 0)

        ends = ~holds & ~examines & (self.stage < length)
        places = self.places[:, None], self.stage.where(ends, length)
        found.coef[(*places, feature.long())], found.ranks[places] = x * back, self.free
        found.refused[places] = refused.sum(1, keepdim=True).long()
        self.stage, self.steps = self.stage + ends, (self.steps + 1).masked_fill_(ends, 0.0)

        x.copy_(end.where(is_chosen & holds, x))
        target.addcmul_(line, x.gather(1, chosen) * (frees.double() - holds.double()))
        sign.copy_(torch.ones_like(x).copysign_(x.where(x != 0, direction)).where(is_chosen & frees, sign))
        sign.masked_fill_(weights * self.lassos.amax(1, keepdim=True) == 0, 0.0)
        urgent.masked_fill_(is_chosen & examines, 0.0)
        refused.masked_fill_(is_chosen & examines, 1.0).masked_fill_(holds | frees | ends, 0.0)
        # What only the chosen column has of the span of the free ones, or what it adds to that span.
        own = pad(solve(is_chosen.double(), transposed=True), (0, height - side)).where(holds, line * (~is_top & frees))
        self._exchange(own, chosen, frees.long() - holds.long(), EPS64 * norm * frees)

    def _exchange(self, own: Tensor, chosen: Tensor, change: Tensor, least_pivot: Tensor) -> None:
        """Rotate the direction `own` (n, M) into one row, and move that and the `chosen` column to the triangle's edge.

        The rotations are those of Givens, each of one row with all before it. Their product has a closed form, and
        keeps the other free columns triangular.
        """
        tableau, (_, height, width) = self.tableau, self.tableau.shape
        own = own / own.abs().amax(1, keepdim=True)
        own = own.where(own.abs() > 1 / HUGE, 0.0)[..., None]
        lengths, sums = own.square().cumsum(1).sqrt_(), (own * tableau).cumsum(1)
        before, after = lengths[:, :-1], lengths[:, 1:]
        is_turned, is_moved = before > 0, lengths[:, -1] > 0
        tableau[:, 1:].mul_((before / after).where(is_turned, 1.0))
        tableau[:, 1:].addcmul_(sums[:, :-1], (own[:, 1:] / (before * after)).where(is_turned, 0.0), value=-1)
        first, each = (lengths == 0).sum(1).clamp_(max=height - 1), torch.arange(len(own), device=own.device)[:, None]
        tableau[each, first] = (sums[:, -1] / lengths[:, -1])[:, None].where(is_moved[..., None], tableau[each, first])
        row, column, edge = *(torch.arange(count, device=own.device) for count in (height, width)), self.free - 0.5
        rows = torch.where((row == first) & is_moved, edge, row).argsort(1)
        columns = torch.where((column == chosen) & (change != 0), edge, column).argsort(1)
        tableau = tableau[each[..., None], rows[..., None], columns[:, None]]
        self.columns, self.free = self.columns.take_along_dim(columns[:, None, :-1], 2), self.free + change
        self.tableau = tableau.masked_fill_((row[:, None] > column) & (column < self.free[..., None]), 0.0)
        diagonal = self.tableau.diagonal(0, 1, 2)
        is_new = (column[: diagonal.shape[1]] == self.free - 1) & (change > 0)
        diagonal.copy_(least_pivot.where(is_new & (diagonal.abs() < least_pivot), diagonal))
