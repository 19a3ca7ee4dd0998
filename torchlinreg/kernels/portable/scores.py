"""The weighted mean of the rows' losses, and R², in float64. A score that is not finite passes zero gradient back."""

import math
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from ...problem import Problem, spans
from ...problem.formulas import error_ratio, join_spreads
from ...problem.membership import Groups, Membership, Windows
from ...problem.solution import Predictor
from ...problem.weights import is_in_range, may_be_extreme, scale_for

# A run of rows holds about this many float64 numbers for each of its losses.
NUMBERS_A_LOSS = 4


class Sums(NamedTuple):
    """What a score needs of some rows, each (B, 1, K), or (G, K) for groups. `join_spreads` explains those of y."""

    errors: Tensor  # the weighted losses
    weight: Tensor
    anchor: Tensor | float = 0.0
    mean: Tensor | float = 0.0
    spread: Tensor | float = 0.0
    scale: Tensor | float = 1.0  # by which the weights have been multiplied

    def joined(self, other: "Sums") -> "Sums":
        a, b = self._scaled_like(other), other._scaled_like(self)
        if isinstance(a.spread, Tensor):
            return Sums._make((a.errors + b.errors, *join_spreads(a[1:5], b[1:5]), a.scale))
        return Sums(a.errors + b.errors, a.weight + b.weight, scale=a.scale)

    def _scaled_like(self, other: "Sums") -> "Sums":
        """With the scale of the heavier of the two."""
        if not (isinstance(self.scale, Tensor) or isinstance(other.scale, Tensor)):
            return self
        scale = (self.scale * torch.ones_like(self.weight)).minimum(other.scale * torch.ones_like(self.weight))
        ratio = scale / self.scale
        errors = (self.errors * ratio).where(self.errors.isfinite(), self.errors)
        spread = self.spread * ratio if isinstance(self.spread, Tensor) else self.spread
        return Sums(errors, self.weight * ratio, self.anchor, self.mean, spread, scale)

    def score(self) -> Tensor:
        if isinstance(self.spread, Tensor):
            return 1 - error_ratio(self.errors, self.spread)
        return error_ratio(self.errors, self.weight)


class Slots(NamedTuple):
    """Into which score each row goes. By default there is one for each problem."""

    fits: Tensor | None = None  # (N,), each row's
    groups: int | None = None  # how many there are, if each fit has a score
    windows: Windows | None = None

    @staticmethod
    def of(members: Membership | None, fits: Tensor | None, predictor: Predictor) -> "Slots":
        return Slots(fits, len(predictor.coef)) if isinstance(members, Groups) else Slots(fits, None, members)

    def row_range(self, rows: slice) -> "Slots":
        return self if self.fits is None else self._replace(fits=self.fits[rows])

    def total(self, values: Tensor) -> Tensor:
        """Each score's sum of `values` (B, N, K)."""
        if self.groups is None or self.fits is None:
            return values.sum(-2, keepdim=True)
        zeros = values.new_zeros(self.groups, values.shape[-1])
        if values.is_cpu:
            return zeros.index_add(0, self.fits, values)
        return zeros.index_put((self.fits,), values, accumulate=True)  # it sorts, where index_add's order varies

    def largest(self, values: Tensor) -> Tensor:
        if self.groups is None or self.fits is None:
            return values.amax(-2, keepdim=True)
        zeros = values.new_zeros(self.groups, values.shape[-1])
        return zeros.scatter_reduce(0, self.fits[:, None].expand_as(values), values, "amax", include_self=False)

    def by_row(self, totals: Tensor) -> Tensor:
        return totals if self.groups is None or self.fits is None else totals.index_select(0, self.fits)


BY_PROBLEM = Slots()


def summed(
    problem: Problem, losses_of: Callable[[Problem, slice], Tensor], r2: bool, whole: bool,
    slots: Slots = BY_PROBLEM, more_numbers: int = 0,
) -> Tensor:  # fmt: skip
    """The scores (B, K) or (G, K), from the float64 losses (b, n, K) of a run of rows and its place in the problem.

    The runs fit into the work space with `more_numbers` for each row, unless autograd needs the rows `whole`.
    """
    width = NUMBERS_A_LOSS * problem.targets + problem.features * bool(problem.omit) + more_numbers
    room = max(problem.work_space, (slots.groups or 0) * width)  # each run has sums for all groups

    def scores_of(part: Problem, runs: list[slice]) -> Tensor:
        pieces = ((part.row_range(rows), rows) for rows in runs)
        sums = (sums_of(run, losses_of(run, rows), r2, whole, slots.row_range(rows)) for run, rows in pieces)
        scores = reduce(Sums.joined, sums).score()
        return scores.squeeze(-2) if slots.groups is None else scores

    if whole or problem.count * problem.rows * width <= room:
        return scores_of(problem, [slice(None)])
    if slots.fits is not None:
        return scores_of(problem, list(spans(problem.rows, problem.count * width, room)))
    runs = list(spans(problem.rows, width, room))
    parts = [scores_of(part, runs) for _, part in problem.chunks(problem.rows * width)]
    return torch.cat(parts).reshape(*problem.shape, problem.targets)


def sums_of(problem: Problem, losses: Tensor, r2: bool, masked: bool, slots: Slots) -> Sums:
    """`losses` (B, N, K) are at least 0, and not finite in a row that is not.

    Such rows spoil the errors. If they are `masked`, as a gradient needs, they add nothing else but their weight.
    """

    def take(tensor: Tensor) -> Tensor:
        return tensor.double() if problem.index is None else problem.take(tensor)

    given = None if problem.weights is None else take(problem.weights)
    weights, r2 = losses.new_ones(()) if given is None else given, r2 and problem.rows > 0
    # On the CPU it costs nothing to wait and see whether anything has to be masked.
    if not (masked or problem.omit or slots.windows) and (given is None or (given.is_cpu and given.numel())):
        weights = weights.expand_as(losses)
        errors, total = slots.total(losses if given is None else losses * given), slots.total(weights)
        if given is None or (math.isfinite(errors.sum()) and given.amin() >= 0 and is_in_range(total).all()):
            return Sums(errors, total, *(_spread(take(problem.y), weights, total, slots) if r2 else ()))

    valid = (weights >= 0) & (weights < math.inf)
    weights = weights.where(valid, 0.0).expand_as(losses)
    if problem.omit:
        weights = weights.where(~(take(problem.y).isnan() | take(problem.X).isnan().any(-1, keepdim=True)), 0.0)
    if (windows := slots.windows) and slots.fits is not None:
        counted = windows.counts[..., 1].index_select(-2, slots.fits.clamp(min=0)) >= windows.min_rows
        counted = counted & (slots.fits[:, None] >= 0)
        if windows.strict:
            counted = counted | ~(problem.y.isfinite() & problem.X.isfinite().all(-1, keepdim=True))
        weights = weights.where(counted, 0.0)
    finite = losses < math.inf
    spoilt = slots.total(losses.detach().where(~finite & (weights != 0), 0.0).where(valid, math.nan))
    weights = weights.where(finite, weights.detach()) if masked else weights
    scale: Tensor | float = 1.0
    if may_be_extreme(problem.weights):
        scale = scale_for(slots.total(weights))
        weights = weights * slots.by_row(scale)
    errors, total = slots.total(losses.where(finite, 0.0) * weights).where(spoilt == 0, spoilt), slots.total(weights)
    spread = _spread(take(problem.y).where(finite, 0.0), weights, total, slots) if r2 else ()
    return Sums(errors, total, *spread)._replace(scale=scale)


def _spread(y: Tensor, weights: Tensor, total: Tensor, slots: Slots) -> tuple[Tensor, Tensor, Tensor]:
    """The anchor, which is y in a heaviest row, the mean less that, and the squares about the mean."""
    heaviest = weights.detach() == slots.by_row(slots.largest(weights.detach()))
    anchor = slots.largest(y.detach().where(heaviest, -math.inf))
    y = y - slots.by_row(anchor)
    mean = slots.total(weights * y) / total.where(total != 0, 1.0)
    return anchor, mean, slots.total(weights * (y - slots.by_row(mean)).square())
