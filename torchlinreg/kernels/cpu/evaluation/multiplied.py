"""The stage of `evaluation` that finds a tile's `rise` as a matrix product, for lines that share X and its centre."""

from ..simd.job import VECTOR_BYTES
from ..simd.matmul import multiply
from ..simd.stage import call_at, stage
from ..simd.vector import LANES, Vectors, address_of, doubles, integers
from .record import CENTRE, COEF, Evaluation, X


@stage
def multiply_tile(job: Evaluation, work: Vectors, row: int, rows: int, lines: int) -> None:
    """X has any strides. It is taken `depth` columns at a time."""
    bases, step, item, width = integers(work), job.step, job.model_item, (rows + LANES - 1) // LANES
    tile, coef, centre = work + job.at_x, doubles(work + job.at_coef), doubles(work + job.at_centre)
    for first in range(0, job.features, job.depth):
        depth, x = min(job.depth, job.features - first), bases[X] + row * job.x_row + first * job.x_column
        call_at(job.copy_x, (x, job.x_column, job.x_row, address_of(tile), step * VECTOR_BYTES, depth, rows))
        call_at(job.copy_model, (bases[CENTRE] + first * item, 0, item, address_of(centre), 0, 1, depth))
        for c in range(depth):
            column, origin = tile + c * step, centre[c]
            for v in range(width):
                column[v] -= origin
        if depth < job.features or row % job.segment_rows == 0:
            slopes = bases[COEF] + first * item
            call_at(job.copy_model, (slopes, job.coef_line, item, address_of(coef), 8 * job.depth, lines, depth))
        multiply(coef, job.depth, 1, tile, step, work + job.at_rise, step, lines, depth, width, 1.0, first > 0)
