"""How the models of groups and of windows give each row a fit of its own."""

from typing import NamedTuple

from torch import Tensor


class Pairing(NamedTuple):
    """The model's planes are (B, F, K, ...), with F fits for each series; a table of groups has no batch."""

    counts: Tensor  # (B, F, K, 2), as in `Solution`
    many_targets: bool  # whether the results have the axis K
    lowest: int | None = None  # for groups: a row's fit is `table[label - lowest]`, and unknown if that is negative
    lag: int = 0  # for windows: row t takes fit t - lag
    min_rows: int = 0  # a score leaves out the rows whose fit had fewer
