"""Launch the kernels for cross-validation by Cholesky."""

import ctypes
from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor

from ....problem import CHUNK, Problem
from ....problem.tolerances import summation_noise
from ....runtime import threads
from ... import routing
from ..simd.job import LayoutRecord, round_up
from ..simd.vector import LANES
from .describe import describe
from .schedule import new_doubles, run, task_size
from .sizes import MANY_COLUMNS, layout_for, row_cost

# The products of all lanes may hold this many vectors (8 MB).
MAX_GRAM_VECTORS = 2**17
# Each piece is trained for anew, so a fold is shared out among threads only in pieces of this many rows a term.
MIN_PIECE_ROWS = 32
# A longer piece would round its sums too much.
MAX_PIECE_ROWS = 2**15
# With many targets a longer tile would leave the cache.
SHORT_TILE = 16


def fused_validation(
    problem: Problem, ridges: Tensor, edges: Sequence[int] | None, accuracy: float
) -> tuple[Tensor, bool] | None:
    if problem.is_wide and edges is None:  # every leverage would be close to 1
        return None
    count, one_out, groups = problem.count, edges is None, -(-len(ridges) // LANES)
    edges, group_size = edges or (0, problem.rows), round_up(-(-len(ridges) // groups), 2)
    fold_rows = -(-problem.rows // LANES // (len(edges) - 1))
    at = layout_for(
        problem, min(fold_rows, SHORT_TILE) if problem.targets > problem.features + MANY_COLUMNS else fold_rows
    )
    pieces, size = _pieces(edges, at.terms, -(-2 * threads.available() // count)), at.gram_rows * at.gram_step
    segments, piece_rows = len(pieces) // 3, problem.rows * 3 // len(pieces)
    training = at.terms**2 * (at.terms * (2 + one_out) // 6 + 2 * at.targets) + size * (2 + segments // LANES) + 2000
    each_ridge = at.terms * (at.terms // 2 + 4) * one_out + at.targets * (2 * at.terms + 10)
    cost = training + (piece_rows // LANES + 4) * (8 * at.columns + len(ridges) * each_ridge // groups)
    too_large = size > MAX_GRAM_VECTORS or count * segments * (size + len(ridges) * at.targets) > 4 * CHUNK
    if too_large or cost * count * segments * groups > _cost_by_spectrum(problem, len(ridges), len(edges) - 1):
        return None
    from ..folds import FoldRecord

    described, table, ridges = describe(problem, at), (ctypes.c_int64 * len(pieces))(*pieces), ridges.contiguous()
    shifts, sums = new_doubles(count, at.columns), new_doubles(count, segments, size)
    errors = new_doubles(count, segments, len(ridges), at.targets)
    record = FoldRecord(described, ctypes.addressof(table), one_out, ridges.data_ptr(), len(ridges), groups, group_size)
    job, record.errors = record.job, errors.data_ptr()
    job.segments, record.sums, record.shifts = segments, sums.data_ptr(), shifts.data_ptr()
    job.noise, job.first_accuracy = summation_noise(piece_rows / (at.tile_rows * LANES) + segments), accuracy

    def launch(name: str, items: int, cost_each: int, vectors: int) -> None:
        job.task_size = task_size(items, cost_each) if items * cost_each > 2 * routing.THREAD_COST else items
        run(name, record, -(-items // job.task_size), cost_each * job.task_size, vectors * LANES)

    launch("folds.find_shifts", count, 16 * job.shift_rows * at.columns, at.size)
    launch("folds.sum_pieces", count * segments, row_cost(at) * (piece_rows // LANES + 2 * LANES), at.size)
    launch("folds.validate", count * segments * groups, cost, _allot(record, at))
    return errors.sum(1) if segments > 1 else errors[:, 0], not job.unsettled


def _pieces(edges: Sequence[int], terms: int, wanted: int) -> list[int]:
    """The start, the stop and the fold of each piece, one after another."""
    longest = min(MAX_PIECE_ROWS, max(MIN_PIECE_ROWS * (terms + 8), -(-edges[-1] // wanted)))
    found: list[int] = []
    for fold, (start, stop) in enumerate(pairwise(edges)):
        parts = -(-(stop - start) // longest)
        for part in range(parts):
            found += start + (stop - start) * part // parts, start + (stop - start) * (part + 1) // parts, fold
    return found


def _allot(record: ctypes.Structure, at: LayoutRecord) -> int:
    record.totals, record.gains = at.size, at.size + at.targets
    record.inverses = record.gains + 2 * at.tile_rows
    return int(record.inverses + at.terms * (at.terms + 1) // 2 * record.one_out)


def _cost_by_spectrum(problem: Problem, ridges: int, folds: int) -> int:
    """About what the decompositions in torch would cost instead. Theirs grows little with the ridges or targets."""
    rows, features, targets = problem.rows, problem.features, problem.targets
    side, decompositions = min(rows, features), 1 if problem.is_wide else folds
    each_row = features * (side // 2 + 90) + targets * (ridges * (side // 14 + 2) + 20) + 20 * ridges
    each = decompositions * (2 * (side + 60) ** 3 + 100 * side * targets) + rows * each_row
    return 2 * decompositions * routing.TORCH_COST + problem.count * each
