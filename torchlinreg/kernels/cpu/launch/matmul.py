"""Launch the kernel for a matrix product."""

import torch
from torch import Tensor

from ... import portable
from ..simd.copying import copy_for
from ..simd.job import OperandRecord
from ..simd.vector import LANES
from .schedule import new_doubles, run
from .sizes import vectors

# With fewer columns most lanes would be idle, and with fewer multiply-adds the kernel is not worth compiling.
MIN_COLUMNS, MIN_PRODUCTS = 2 * LANES, 2**22


def matmul(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """On some processors torch's BLAS has half this speed."""
    left = left.expand(len(right), -1, -1) if len(left) == 1 else left
    (count, rows, inner), columns = left.shape, right.shape[2]
    if columns < MIN_COLUMNS or not rows or count * (rows + LANES) * inner * columns < MIN_PRODUCTS or not inner:
        return portable.matmul(left, right, out)
    from ..targets.product import BLOCK_ROWS, BLOCK_VECTORS, DEPTH, STEP, ProductRecord

    row_blocks, column_blocks = -(-rows // BLOCK_ROWS), -(-vectors(columns) // BLOCK_VECTORS)
    job = ProductRecord(
        operand(right), left.data_ptr(), *left.stride(), rows, inner, columns, row_blocks, column_blocks
    )
    out = new_doubles(count, rows, columns) if out is None else out
    job.out, job.item, job.write = out.data_ptr(), out.itemsize, copy_for(torch.float64, out.dtype).address
    height = min(rows, BLOCK_ROWS)
    cost, work = (height + LANES) * inner * BLOCK_VECTORS, (DEPTH + height) * STEP
    run("targets.product.multiply_block", job, count * row_blocks * column_blocks, cost, work * LANES)
    return out


def operand(tensor: Tensor | None) -> OperandRecord:
    """A (b or 1, m, n) tensor with its stage from `copy_for`. It must outlive the record."""
    if tensor is None:
        return OperandRecord()
    steps = (step * tensor.itemsize * (size > 1) for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return OperandRecord(tensor.data_ptr(), copy_for(tensor.dtype).address, tensor.itemsize, *steps)
