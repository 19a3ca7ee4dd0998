"""The tile that suits a problem, and what the work on it costs."""

import math

from .... import threads
from ....problem import Problem
from ... import routing
from ..job import LayoutRecord, layout, round_up
from ..simd import LANES

# A tile this large (16 KB with 8 lanes) shares the first-level cache with the data on its way in.
TILE_VECTORS = 256
# With many columns no tile does; then long tiles make up for loading and storing the sums.
MANY_COLUMNS = 16
LONG_TILE = 64


def layout_for(problem: Problem, rows: int) -> LayoutRecord:
    """The work space for `rows` rows in each lane."""
    columns = problem.features + 1 + problem.targets
    longest = min(TILE_VECTORS // columns // 8 * 8, LONG_TILE) if columns <= MANY_COLUMNS else LONG_TILE
    return layout(problem.features, problem.targets, max(8, min(longest, round_up(rows, 8))))


def row_cost(at: LayoutRecord) -> int:
    """The work on one row in every lane, in the units of `routing`."""
    return int((at.terms // 2 + at.targets) * at.terms + 8 * at.columns)


def fit_cost(at: LayoutRecord, rows: int) -> int:
    """The same for `rows` rows and the solve."""
    return row_cost(at) * int(rows + at.terms + 16)


def fills_lanes(problem: Problem, at: LayoutRecord, cost: int, overhead: int = routing.LAUNCH_COST) -> bool:
    """Whether a problem in each lane, at `cost` for all lanes, beats each problem's rows in the lanes.

    `overhead` is what that other way costs before it reads a row.
    """
    if problem.rows > routing.MAX_LANE_ROWS or problem.features > routing.MAX_LANE_FEATURES:
        return False
    if cost <= overhead:
        return True
    # Idle lanes and threads cost as much as busy ones; each problem apart has its lanes to add up.
    rounds = problem.count / LANES / threads.available()
    apart = 1.15 * cost + routing.LAUNCH_COST + 8 * LANES * at.gram_rows * at.gram_step
    return bool(math.ceil(rounds) * cost <= rounds * apart + overhead)
