"""The sizes of tiles and work spaces, and what the work on them costs."""

import ctypes
import math

from ....problem import Problem
from ....runtime import threads
from ... import routing
from ..simd.job import LayoutRecord, layout, round_up
from ..simd.vector import LANES

# A tile this large (16 KB with 8 lanes) shares the first-level cache with the data on its way in.
TILE_VECTORS = 256
# With many columns no tile does; then long tiles make up for loading and storing the sums.
MANY_COLUMNS = 16
LONG_TILE = 64
# A vector's two products in double-double arithmetic take as long as so many plain ones.
COMPENSATED_COST = 24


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


def vectors(numbers: int) -> int:
    return -(-numbers // LANES)


def dense_cost(problem: Problem, solving: bool = True, narrow: bool = False) -> int:
    """The work of a dense kernel on one problem: its products, and if `solving` the rest."""
    wide = solving and routing.is_dual(problem)
    length, order = (problem.features, problem.rows) if wide else (problem.rows, problem.features)
    width, targets = vectors(order), problem.targets
    each = (order + LANES) * width // 2 + targets * (width + 1) + 8 * (width + 2)
    if narrow:
        each = row_cost(layout_for(problem, LONG_TILE)) // LANES
    solve = order * width * (order // 3 + 20 + targets) + 100 * (order + targets)
    return 2500 + length * each + solving * solve


def residuals_cost(problem: Problem, compensated: bool = False) -> int:
    """The work of `residual_products` on one problem."""
    each = 8 + problem.targets * (COMPENSATED_COST if compensated else 2)
    return 2500 + problem.rows * (vectors(problem.features) + 2) * each


def fills_lanes(problem: Problem, cost: int) -> bool:
    """Whether a problem in each lane, at `cost` for all lanes, beats one problem at a time."""
    if (
        routing.shares_design(problem)
        or problem.targets > routing.MAX_LANE_TARGETS
        or problem.count < routing.MIN_LANE_PROBLEMS
    ):
        return False
    # Idle lanes and threads cost as much as busy ones, but lanes waste less than their cost says.
    team = max(1, min(threads.available(), problem.count * cost // (LANES * routing.THREAD_COST)))
    rounds = math.ceil(problem.count / LANES / team)
    return bool(0.8 * rounds * cost <= problem.count * dense_cost(problem) / team)


def place(record: ctypes.Structure, start: int, sizes: dict[str, int]) -> int:
    """Set the named fields to where parts of these sizes start, one after another. Returns their end."""
    for name, size in sizes.items():
        setattr(record, name, start)
        start += size
    return start
