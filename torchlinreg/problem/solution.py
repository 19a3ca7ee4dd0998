"""What every solver returns."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..runtime.pages import on_huge_pages
from . import Problem
from .statistics import plus_dots

# The rank of a target that has no answer yet. After the last rung it marks non-finite data.
UNSETTLED = -1
# The normal equations of the columns, those of the rows, or QR.
Method = Literal["cholesky", "dual", "qr"]


class Predictor(NamedTuple):
    """The parts of a `Solution` that a prediction needs."""

    coef: Tensor  # (B, K, D)
    centre: Tensor  # (B, 1 or K, D)
    level: Tensor  # (B, K, 2)


class Solution(NamedTuple):
    """A prediction is `level[0] + (level[1] + (x - centre) @ coef)`.

    `centre` and `level[0]` are the means of X and y, rounded; `level[1]` makes up for the rounding.
    Unlike `x @ coef + intercept`, this loses no digits where the data lies far from zero.
    """

    coef: Tensor  # (B, K, D)
    intercept: Tensor  # (B, K)
    centre: Tensor  # (B, 1, D), or (B, K, D) where the targets were fitted apart
    level: Tensor  # (B, K, 2)
    counts: Tensor  # (B, K, 2): the rank, and the number of rows used

    @staticmethod
    def empty(problem: Problem, centres: int = 1) -> "Solution":
        return Solution.of_shapes(Solution.shapes(problem, centres), problem.dtype, problem.X.device).on_huge_pages()

    @staticmethod
    def shapes(problem: Problem, centres: int = 1) -> tuple[tuple[int, ...], ...]:
        by_target = *problem.shape, problem.targets
        return (*by_target, problem.features), by_target, (*problem.shape, centres, problem.features), (*by_target, 2)

    @staticmethod
    def of_shapes(shapes: tuple[tuple[int, ...], ...], dtype: torch.dtype, device: torch.device) -> "Solution":
        return Solution(
            torch.empty(size=shapes[0], dtype=dtype, device=device),
            torch.empty(size=shapes[1], dtype=dtype, device=device),
            torch.empty(size=shapes[2], dtype=dtype, device=device),
            torch.empty(size=shapes[3], dtype=dtype, device=device),
            torch.empty(size=shapes[3], dtype=torch.int64, device=device),
        )

    def on_huge_pages(self) -> "Solution":
        return Solution._make(map(on_huge_pages, self))

    @staticmethod
    def through(
        problem: Problem, coef: Tensor, origin: Tensor, offset: Tensor, rank: Tensor, rows: Tensor
    ) -> "Solution":
        """The planes with slopes `coef` that pass `offset` (b, K) above `origin` (b, D + K).

        A target of rank UNSETTLED becomes NaN, and so does a problem with no rows, with rank 0.
        """
        centre = origin.to(problem.dtype)
        x_rest, y_rest = (origin - centre).tensor_split([problem.features], 1)
        offset = offset + y_rest - (x_rest[:, None] * coef).sum(-1)
        return Solution.at_centre(problem, coef, centre.double(), offset, rank, rows)

    @staticmethod
    def at_centre(
        problem: Problem, coef: Tensor, centre: Tensor, offset: Tensor, rank: Tensor, rows: Tensor | int
    ) -> "Solution":
        """`through` for a float64 origin that the results' dtype holds exactly. It overwrites `offset`.

        `rows` may be one number for all problems, if that is above 0.
        """
        shapes = coef.shape, offset.shape, (len(coef), 1, problem.features), (*offset.shape, 2)
        found = Solution.of_shapes(shapes, problem.dtype, coef.device)
        x_centre, y_centre = centre.tensor_split([problem.features], 1)
        found.counts[..., 0], found.counts[..., 1] = rank, rows if isinstance(rows, int) else rows[:, None]
        missing = found.rank == UNSETTLED
        if isinstance(rows, Tensor):
            found.rank.masked_fill_(empty := rows[:, None] == 0, 0)
            missing |= empty
        found.coef.copy_(coef).masked_fill_(missing[..., None], math.nan)
        offset.masked_fill_(missing, math.nan)
        found.centre[:, 0], found.level[..., 0], found.level[..., 1] = x_centre, y_centre, offset
        torch.add(plus_dots(y_centre, coef, x_centre, -1), offset, out=found.intercept)
        return Solution(*(part.to(problem.X.device) for part in found))

    @property
    def rank(self) -> Tensor:
        return self.counts[..., 0]

    def reshaped(self, *batch: int) -> "Solution":
        """With other batch dimensions: a view, where the parts are contiguous."""
        dims = self.intercept.ndim - 1
        return Solution(*(part.reshape(*batch, *part.shape[dims:]) for part in self))

    def flat(self) -> "Solution":
        return self.reshaped(math.prod(self.intercept.shape[:-1]))

    def put(self, where: slice | Tensor | tuple[slice, ...], other: "Solution") -> None:
        for mine, theirs in zip(self, other, strict=True):
            mine[where] = theirs

    def put_targets(self, where: slice | Tensor, other: "Solution") -> None:
        """Fill in some targets from a solution whose centre differs from ours by rounding."""
        self.coef[..., where, :] = other.coef
        self.intercept[..., where] = other.intercept
        self.counts[..., where, :] = other.counts
        other.level[..., 1] += ((self.centre - other.centre) * other.coef).sum(-1)
        self.level[..., where, :] = other.level

    def filled(self, which: Tensor, value: float) -> "Solution":
        """A copy in which `which` targets (B, K) have this value for all their numbers, and the rank 0."""
        coef, level = (part.masked_fill(which[..., None], value) for part in (self.coef, self.level))
        counts = torch.stack([self.rank.masked_fill(which, 0), self.counts[..., 1]], -1)
        return Solution(coef, self.intercept.masked_fill(which, value), self.centre, level, counts)

    def targets_apart(self) -> "Solution":
        """As a solution of `Problem.target_by_target`."""
        axis = self.intercept.ndim
        each = self._replace(centre=self.centre.expand_as(self.coef))
        return Solution(*(part.unsqueeze(axis) for part in each))

    def targets_rejoined(self) -> "Solution":
        """Undo `targets_apart`."""
        axis = self.intercept.ndim - 1
        return Solution(*(part.squeeze(axis) for part in self))


class Fitted(NamedTuple):
    """A solution and the gradients of its results, each (B, K or 1, n)."""

    coef: Tensor
    centre: Tensor
    level: Tensor
    counts: Tensor
    d_coef: Tensor
    d_intercept: Tensor
    d_level: Tensor


def solve_in_chunks(problem: Problem, numbers_each: int, solve: Callable[[Problem], Solution]) -> Solution:
    """Give `solve` as many problems at a time as fit into the work space."""
    if problem.count == 1 or problem.count * numbers_each <= problem.work_space:
        return solve(problem).reshaped(*problem.shape)
    solution = Solution.empty(problem)
    flat = solution.flat()
    for place, part in problem.chunks(numbers_each):
        flat.put(place, solve(part))
    return solution


def solve_uploaded(problem: Problem, numbers_each: int, solve: Callable[[Problem], Solution]) -> Solution:
    """The same for host data and a GPU: while it solves one chunk, the next is on its way there."""
    solution = Solution.empty(problem)
    flat, returning = solution.flat(), None
    for place, part in problem.chunks(numbers_each):
        uploaded = part.uploaded()
        if returning:  # the upload has waited for these results
            flat.put(*returning)
        returning = place, Solution(*(t.to("cpu", non_blocking=True) for t in solve(uploaded)))
    torch.cuda.current_stream(problem.device).synchronize()
    if returning:
        flat.put(*returning)
    return solution
