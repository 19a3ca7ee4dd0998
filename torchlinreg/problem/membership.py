"""How the rows of one table or series belong to many fits, as the back ends are told."""

from typing import NamedTuple

import torch
from torch import Tensor


class Groups(NamedTuple):
    """Row n of a table takes the fit `table[labels[n] - lowest]`. Each fit gets a score of its own."""

    labels: Tensor  # (N,), contiguous int64
    lowest: int
    table: Tensor  # contiguous int64; -1 where a label has no fit

    def fits(self) -> Tensor:
        """(N,), each row's fit. A label without one is an IndexError."""
        known = self.labels.clamp(self.lowest, self.lowest + (len(self.table) - 1))
        fits = self.table.index_select(0, known - self.lowest)
        if ((known != self.labels) | (fits < 0)).any():
            raise IndexError("a label has no fit")
        return fits


class Windows(NamedTuple):
    """Row t of a series takes fit t - `lag`, and is NaN if there is none. Each series gets one score.

    That leaves out the rows without a fit, and those whose fit had fewer than `min_rows` rows.
    """

    counts: Tensor  # (B, N, K, 2), as in `Solution`
    lag: int  # at most N
    min_rows: int  # at least 1
    strict: bool  # whether data that is not finite spoils the score even in a row that is left out

    def fits(self) -> Tensor:
        """(N,), each row's fit, or a negative number."""
        return torch.arange(-self.lag, self.counts.shape[-3] - self.lag, device=self.counts.device)


# With one of these, each part of a `Predictor` has an axis of F fits after the batch, as in (B, F, K, D).
Membership = Groups | Windows
