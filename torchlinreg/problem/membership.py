"""How the rows of one table or series belong to many fits, as the back ends are told."""

from typing import NamedTuple

from torch import Tensor

Padded = tuple[Tensor, Tensor, Tensor | None]  # X (b, n, D), y (b, n, K) and the weights (b, n, 1)


class Sorted(NamedTuple):
    order: Tensor  # (N,), the rows group after group, and in order within each
    edges: Tensor  # (G + 1,), where each group starts in `order`


class Pairing(NamedTuple):
    """Which of a model's fits each row takes. Its planes are (B, F, K, ...); a table of groups has no batch."""

    counts: Tensor  # (B, F, K, 2), as in `Solution`
    many_targets: bool  # whether the results have the axis K
    lowest: int | None = None  # for groups: a row's fit is `table[label - lowest]`, and unknown if that is negative
    lag: int = 0  # for windows: row t takes fit t - lag
    min_rows: int = 0  # a score leaves out the rows whose fit had fewer
