"""Launch the kernel for a matrix product."""

import torch
from torch import Tensor

from ...portable.matmul import matmul as portable_matmul
from ..simd.copying import copy_for
from ..simd.job import OperandRecord, round_up
from ..simd.matmul import WIDTH
from ..simd.vector import LANES
from .schedule import new_doubles, run
from .sizes import vectors

# With fewer columns most lanes would be idle, and with fewer multiply-adds the kernel is not worth compiling.
MIN_COLUMNS, MIN_PRODUCTS = 2 * LANES, 2**22
# A block of the result has so many rows and vectors, and takes so many rows of `right` at a time. Their copy stays in
# the first-level cache.
HEIGHT, WIDTH_COPIED, DEPTH_COPIED = 256, 2 * WIDTH, 64
# With few rows in `left`, a large `right` is streamed: in long pieces of a few rows, as memory delivers those fastest.
MAX_STREAMED_ROWS, MIN_STREAMED_COLUMNS, MIN_STREAMED_NUMBERS = 64, 256, 2**20
MAX_WIDTH_STREAMED, DEPTH_STREAMED_DOUBLES, DEPTH_STREAMED = 128, 8, 20
# The pieces are shorter if there would not be this many for the threads to share.
MIN_STREAMED_BLOCKS = 8


def matmul(left: Tensor, right: Tensor, shift: Tensor | None = None, present: Tensor | None = None) -> Tensor:
    """On some processors torch's BLAS has half this speed, and it needs a float64 copy of `right`."""
    left = left.expand(len(right), -1, -1) if len(left) == 1 else left
    (count, rows, inner), columns = left.shape, right.shape[2]
    if columns < MIN_COLUMNS or not rows or count * (rows + LANES) * inner * columns < MIN_PRODUCTS or not inner:
        return portable_matmul(left, right, shift, present)
    from ..product import STREAMED_HEIGHT, ProductRecord, stream_for

    job = ProductRecord(operand(right), rows=rows, inner=inner, columns=columns)
    job.height, job.width, job.depth = min(HEIGHT, rows), WIDTH_COPIED, DEPTH_COPIED
    is_large = count * inner * columns >= MIN_STREAMED_NUMBERS and columns >= MIN_STREAMED_COLUMNS
    if is_large and rows <= MAX_STREAMED_ROWS and right.stride(2) == 1:
        passes = -(-rows // STREAMED_HEIGHT)
        job.stream_height = -(-rows // passes)
        job.stream, job.height = stream_for(right.dtype, job.stream_height).address, passes * job.stream_height
        job.width = min(MAX_WIDTH_STREAMED, round_up(-(-vectors(columns) // MIN_STREAMED_BLOCKS), 2))
        job.depth = DEPTH_STREAMED_DOUBLES if right.itemsize == 8 else DEPTH_STREAMED
        left = torch.nn.functional.pad(left.mT, (0, job.height - rows)).contiguous().mT
        present = left.new_ones(count, inner) if present is None else present
    job.left, (job.batch_step, job.row_step, job.inner_step) = left.data_ptr(), left.stride()
    job.row_blocks, job.column_blocks = -(-rows // job.height), -(-vectors(columns) // job.width)

    out = new_doubles(count, rows, columns)
    given = dict(shift=shift, present=present, out=out)
    arrays = {name: t.double().expand(count, *t.shape[1:]).contiguous() for name, t in given.items() if t is not None}
    for name, array in arrays.items():
        setattr(job, name, array.data_ptr())
    cost, work = (job.height + LANES) * inner * job.width, (1 + job.height + job.depth) * (job.width | 1)
    run("product.multiply_block", job, count * job.row_blocks * job.column_blocks, cost, work * LANES)
    return out


def operand(tensor: Tensor | None) -> OperandRecord:
    """A (b or 1, m, n) tensor with its stage from `copy_for`. It must outlive the record."""
    if tensor is None:
        return OperandRecord()
    steps = (step * tensor.itemsize * (size > 1) for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return OperandRecord(tensor.data_ptr(), copy_for(tensor.dtype).address, tensor.itemsize, *steps)
