"""Under nan_policy="omit", a target that holds a NaN has rows of its own. The other targets still share theirs."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...inputs import origins
from ...problem import Omit, Problem
from ...problem.solution import Solution
from ...problem.triangle import Triangle, reduced
from .. import triangles
from ..closed_form.regrouping import find_gaps
from .precision import Columns
from .stream import Stream, solve_totals, with_mean_weight_one

# With gaps in more than one of so many targets, it is about as quick to take all targets apart.
FEW = 4


def of_targets(problem: Problem) -> Tensor:
    """(K,): whether the target holds a NaN, in any problem."""
    if not problem.y.numel():
        return problem.y.new_zeros(problem.targets, dtype=torch.bool)
    return find_gaps(problem.y).reshape(-1, problem.targets).any(0)


def in_few_targets(problem: Problem) -> Tensor | None:
    """The targets that omit rows of their own, if there are some, but only few."""
    if not problem.omit or problem.targets < FEW or problem.penalty.per_target:
        return None
    found = of_targets(problem).nonzero()[:, 0]
    return found if 0 < FEW * len(found) <= problem.targets else None


def apart(rows: Triangle, features: int, which: Tensor | None = None) -> Triangle:
    """A triangle for each problem and each of its targets, or of `which`."""
    positions = torch.arange(rows.residual.numel(), device=rows.weight.device).view_as(rows.residual)
    return triangles.target_by_target(rows, features, (positions if which is None else positions[:, which]).flatten())


class FewGaps(NamedTuple):
    """A `Stream` whose targets are apart, but are only taken apart when their triangles are asked for."""

    shared: Stream  # of all targets, with zeros in the gaps
    own: Stream | None = None  # of the `targets`, apart
    targets: Tensor | None = None  # those that have had a gap

    @property
    def apart(self) -> bool:
        return True

    def with_rows(self, piece: Problem, nan_policy: str) -> "FewGaps | Stream":
        features, is_new = piece.features, of_targets(piece)
        y = piece.y.nan_to_num(0.0, torch.inf, -torch.inf) if is_new.any() else piece.y
        own, targets = self.own or Stream(features, True), self.targets
        new = (is_new if targets is None else is_new.index_fill_(0, targets, False)).nonzero()[:, 0]
        targets = new if targets is None else torch.cat([targets, new])
        if FEW * len(targets) > piece.targets or origins.large_integers(piece)[1]:
            return self._all_apart().with_rows(piece, nan_policy)
        if len(new) and not self.shared.is_empty:
            parts = [[apart(rows, features, new) for rows in self.shared.totals()]]
            parts = [own.totals(), *parts] if self.own else parts
            own = Stream(features, True).with_totals(*_side_by_side(parts, piece.count, features))
        shared = self.shared.with_rows(replace(piece, y=y, omit=Omit.IN_X), nan_policy)
        some = replace(piece.some_targets(targets), integers=(piece.integers[0], None))
        return FewGaps(shared, own.with_rows(some, nan_policy), targets)

    def with_totals(self, rows: Triangle, even: Triangle | None = None) -> Stream:
        return self._all_apart().with_totals(rows, even)

    def decayed(self, factor: float) -> "FewGaps":
        return FewGaps(self.shared.decayed(factor), self.own and self.own.decayed(factor), self.targets)

    def totals(self) -> list[Triangle]:
        features, shared = self.shared.features, self.shared.totals()
        whole = [apart(rows, features) for rows in shared]
        if self.own is None or self.targets is None:
            return whole
        count, targets = shared[0].residual.shape
        places = (torch.arange(count, device=self.targets.device)[:, None] * targets + self.targets).flatten()
        return [
            triangles.each(lambda field, values: field.index_copy(0, places, values), *pair)
            for pair in zip(*_alike([whole, self.own.totals()], features), strict=True)
        ]

    def solve(self, problem: Problem, batch: tuple[int, ...], exact: Columns) -> Solution:
        """As `solve_totals` would, but with one solve for all the targets that share their rows."""
        assert self.own is not None and self.targets is not None
        whole = solve_totals(problem, self.shared.totals(), False, batch, exact)
        own = solve_totals(problem.some_targets(self.targets), self.own.totals(), True, batch, exact)
        pairs = zip(whole._replace(centre=whole.centre.expand_as(whole.coef)), own, strict=True)
        return Solution(*(part.index_copy(len(problem.batch), self.targets, values) for part, values in pairs))

    def _all_apart(self) -> Stream:
        stream = Stream(self.shared.features, True)
        return stream if self.shared.is_empty else stream.with_totals(*self.totals())


def _side_by_side(parts: list[list[Triangle]], count: int, features: int) -> list[Triangle]:
    """The totals of the first part's targets and then of the next one's, for each of `count` problems."""

    def joined(*fields: Tensor) -> Tensor:
        return torch.cat([field.unflatten(0, (count, -1)) for field in fields], 1).flatten(0, 1)

    return [triangles.each(joined, *same) for same in zip(*_alike(parts, features), strict=True)]


def _alike(parts: list[list[Triangle]], features: int) -> list[list[Triangle]]:
    """Several `Stream.totals`, with evened rows in all or in none, and with factors of one height."""
    if max(map(len, parts)) > 1:
        parts = [part if part[1:] else [*part, with_mean_weight_one(part[0])] for part in parts]
    if len({rows.factor.shape[1] for part in parts for rows in part}) == 1:
        return parts
    return [
        [rows if rows.factor.shape[1] == features else reduced(rows, features, triangles.factorise) for rows in part]
        for part in parts
    ]
