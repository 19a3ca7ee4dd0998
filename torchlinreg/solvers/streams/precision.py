"""What the dtypes of all the pieces of a stream have in common."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...inputs import origins
from ...problem import Problem
from ...problem.tolerances import DOUBLE_CUTOFF

Columns = tuple[bool, ...] | None


class Precision(NamedTuple):
    double: bool  # whether the results are float64
    cutoff: float
    coarse: Columns = None  # as in `Problem`
    exact: Columns = None  # the features that every piece held as large integers, which carry no rounding at all

    @staticmethod
    def of_piece(piece: Problem) -> "Precision":
        integers = origins.large_integers(piece, targets=False)[0]
        return Precision(piece.dtype is torch.float64, piece.cutoff, piece.coarse, integers and integers.columns)

    @staticmethod
    def from_state(state: dict[str, Any]) -> "Precision":
        """Formats before 3 knew only one precision for all the columns."""
        coarse, exact = (state.get(name) and tuple(state[name]) for name in ("coarse", "exact"))
        return Precision(state["double"], state["cutoff"], coarse, exact)

    def joined(self, other: "Precision") -> "Precision":
        """A column is as coarse as its coarsest piece."""
        masks = [each.coarse for each in (self, other) if each.cutoff > DOUBLE_CUTOFF]
        some = [mask for mask in masks if mask]
        coarse = tuple(map(any, zip(*some, strict=True))) if some and len(some) == len(masks) else None
        exact = tuple(map(all, zip(self.exact, other.exact, strict=True))) if self.exact and other.exact else None
        return Precision(self.double or other.double, max(self.cutoff, other.cutoff), coarse, exact)

    def in_order(self, features: Sequence[int]) -> "Precision":
        coarse, exact = (mask and tuple(mask[j] for j in features) for mask in (self.coarse, self.exact))
        return self._replace(coarse=coarse, exact=exact)
