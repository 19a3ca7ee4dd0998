"""The tile that suits a problem, and what the work on it costs."""

from ...problem import Problem
from .job import LayoutRecord, layout, round_up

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
