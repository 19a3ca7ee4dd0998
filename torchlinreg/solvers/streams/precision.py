"""What the dtypes of all the pieces of a stream have in common."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...inputs import columns, origins
from ...inputs.containers import ArrayLike
from ...problem import Problem
from ...problem.tolerances import DOUBLE_CUTOFF, EPS32, EPS64

Columns = tuple[bool, ...] | None
_EPS = {dtype: torch.finfo(dtype).eps for dtype in (torch.float16, torch.bfloat16, torch.float32)}


def eps_of_columns(problem: Problem, y: ArrayLike) -> tuple[float, ...]:
    """That of the dtype of each of the D + K columns. `y` is the caller's, whose columns may have their own."""
    return _eps(problem.X, problem.coarse) + _eps(problem.y, columns.describe("y", y, problem.y)[0])


def _eps(data: Tensor, coarse: Columns) -> tuple[float, ...]:
    own = _EPS.get(data.dtype, EPS64)
    return tuple(EPS32 if single else own for single in coarse) if coarse else (own,) * data.shape[-1]


class Precision(NamedTuple):
    double: bool  # whether the results are float64
    cutoff: float
    coarse: Columns  # as in `Problem`
    exact: Columns  # the features that every piece held as large integers, which carry no rounding at all
    exact_targets: Columns
    eps: tuple[float, ...]  # see `eps_of_columns`

    @staticmethod
    def of_piece(piece: Problem, y: ArrayLike) -> "Precision":
        in_x, in_y = origins.large_integers(piece)
        exact = in_x and in_x.columns, in_y and in_y.columns
        return Precision(piece.dtype is torch.float64, piece.cutoff, piece.coarse, *exact, eps_of_columns(piece, y))

    @staticmethod
    def from_state(state: dict[str, Any], targets: int) -> "Precision":
        """Older states knew only one precision for all the columns."""
        masks = (state.get(name) and tuple(state[name]) for name in ("coarse", "exact", "exact_targets"))
        of_x, of_y = EPS32 if state["cutoff"] > DOUBLE_CUTOFF else EPS64, EPS64 if state["double"] else EPS32
        eps = tuple(state.get("eps", [of_x] * state["features"] + [of_y] * targets))
        return Precision._make((state["double"], state["cutoff"], *masks, eps))

    def joined(self, other: "Precision") -> "Precision":
        """A column is as coarse as its coarsest piece."""
        if self == other:
            return self
        masks = [each.coarse for each in (self, other) if each.cutoff > DOUBLE_CUTOFF]
        some = [mask for mask in masks if mask]
        coarse = tuple(map(any, zip(*some, strict=True))) if some and len(some) == len(masks) else None
        exact = _in_both(self.exact, other.exact), _in_both(self.exact_targets, other.exact_targets)
        eps = tuple(map(max, self.eps, other.eps))
        return Precision(self.double or other.double, max(self.cutoff, other.cutoff), coarse, *exact, eps)

    def in_order(self, features: Sequence[int], targets: Sequence[int]) -> "Precision":
        coarse, exact = (mask and tuple(mask[j] for j in features) for mask in (self.coarse, self.exact))
        exact_targets = self.exact_targets and tuple(self.exact_targets[k] for k in targets)
        eps = *(self.eps[j] for j in features), *(self.eps[len(features) + k] for k in targets)
        return self._replace(coarse=coarse, exact=exact, exact_targets=exact_targets, eps=eps)


def _in_both(first: Columns, second: Columns) -> Columns:
    return tuple(map(all, zip(first, second, strict=True))) if first and second else None
