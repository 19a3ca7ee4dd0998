"""Launch the kernels that sum the rows of each group, or that sort them and pad the groups."""

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ....inputs.containers import HALF_OR_SINGLE
from ....problem import Omit, Problem
from ....problem.groups import Batch, Sorted, plan_batches
from ....problem.solution import Solution
from ....problem.tolerances import summation_noise
from ....problem.triangle import Triangle
from ....runtime import threads
from ....runtime.devices import CPU
from ....runtime.pages import on_huge_pages
from ... import routing
from ...portable import groups as portable
from ..simd.copying import copy_for
from ..simd.job import layout
from .describe import describe, direct_output
from .schedule import new_doubles, run, run_groups, task_size

# What one row costs the sort, and one number the padding, in the units of `routing`.
SORT_COST, PAD_COST = 10, 3
# Rows are added to their groups' sums where they lie if they have at most this many columns, which take 8 cache lines,
# and are enough to be worth compiling for.
MAX_SCATTERED_COLUMNS, MIN_SCATTERED_ROWS = 9, 2**15
# Fewer rows lie in the cache, where torch takes them as quickly.
MIN_TAKEN_ROWS = 2**16


def fused_groups(table: Problem, codes: Tensor, groups: int, out: Triangle | None = None) -> Solution | None:
    """The sums go row by row, so like those of `lanes` they round too much for a group of many rows."""
    from ..groups.scatter import SIFTED_ROWS, ScatterRecord, Shape, passes_for

    rows, features, targets, most = table.rows, table.features, table.targets, routing.MAX_LANE_ROWS
    omit = Omit.IN_X if table.omit and targets > 1 else table.omit  # a target with gaps stays unsettled
    shape = Shape(tuple(t.dtype for t in (table.X, table.y, table.weights) if t is not None), features, targets, omit)
    narrow = 0 < features <= MAX_SCATTERED_COLUMNS - targets and targets and not table.penalty.per_target
    if not (narrow and MIN_SCATTERED_ROWS <= rows <= most * groups):
        return None
    # The sums take no more memory than the sorted order and the batches would.
    if not (runs := min(threads.available(), max(rows, table.work_space) // (groups * shape.size))):
        return None
    weights = None if table.weights is None else table.weights[None]
    each = replace(table, X=table.X[None], y=table.y[None], weights=weights, batch=(groups,))
    solution, codes = Solution.empty(each), codes.contiguous()
    at, passes = layout(features, targets, 8), passes_for(shape)
    described, products = describe(each, at), targets * (features + 1)
    record = ScatterRecord(described, codes.data_ptr(), -(-rows // runs), runs, shape.size, max_rows=most)
    direct_output(record.job, solution)
    arrays = dict(
        sums=new_doubles(runs, groups, shape.size), products=new_doubles(runs, groups, products),
        shifts=new_doubles(groups, features + targets).zero_(), fits=new_doubles(groups, features + targets + products),
        pending=torch.zeros(groups, dtype=torch.float32, device=CPU),
    )  # fmt: skip
    for name in ("factor", "origin", "drift", "weight", "rows", "residual") if out else ():
        arrays[name] = getattr(out, name)
    for name, array in arrays.items():
        setattr(record, name, array.data_ptr())
    if table.intercept:
        record.row_pass = passes.find_shifts
        run("groups.scatter.go_through_rows", record, 1, 0, 0)
    for record.refining, record.row_pass in enumerate((passes.sum_rows, passes.sum_residuals)):
        run("groups.scatter.go_through_rows", record, runs, record.run * shape.size, SIFTED_ROWS)
        longest = min(int(arrays["sums"][..., len(shape.pairs)].sum(0).max()), most)
        record.job.noise = summation_noise(longest**2 / 64)  # all may round the same way
        run_groups("groups.solve.solve_groups", record, record.job, 50 * shape.size, at.size + 2 * shape.size)
        if not arrays["pending"].any():
            break
    return solution


def gather(table: Problem, codes: Tensor, groups: int, chosen: np.ndarray | None) -> Iterator[tuple[Tensor, Problem]]:
    rows = _sort_rows(codes, groups)
    return ((batch.members, _pad(table, rows, batch)) for batch in plan_batches(table, rows.edges.numpy(), chosen))


def _sort_rows(codes: Tensor, groups: int) -> Sorted:
    from ..groups.counting import CountingRecord

    rows, codes = codes.shape[0], codes.contiguous()
    runs = max(1, min(threads.available(), rows // (4 * groups + 1), rows * SORT_COST // (4 * routing.THREAD_COST)))
    order, edges, counters = (torch.empty(n, dtype=torch.int64, device=CPU) for n in (rows, groups + 1, runs * groups))
    arrays = codes.data_ptr(), counters.data_ptr(), order.data_ptr(), edges.data_ptr()
    job = CountingRecord(rows, -(-rows // runs), runs, groups, *arrays)
    if runs == 1:
        run("groups.counting.sort_rows", job, 1, 1, 0)
    else:
        for name, tasks in ("count_rows", runs), ("add_counts", 1), ("place_rows", runs):
            run(f"groups.counting.{name}", job, tasks, SORT_COST * job.run, 0)
    return Sorted(order, edges)


def take(tensor: Tensor, axis: int, positions: Tensor) -> Tensor:
    """torch waits for each row in turn, where the kernel has many on their way from memory."""
    count, width = len(positions), tensor.shape[axis + 1 :].numel()
    is_one_table = tensor.shape[:axis].numel() == 1 and tensor.dtype in (torch.float32, torch.float64, torch.int64)
    if not (is_one_table and width and count >= MIN_TAKEN_ROWS):
        return portable.take(tensor, axis, positions)
    rows = tensor.reshape(-1, width)
    rows = rows.view(torch.float64) if rows.dtype is torch.int64 else rows  # which are copied bit for bit
    (out, record), (edges, members) = _columns(rows, 1, count), torch.tensor([0, count, 0], device=CPU).split(2)
    _copy_rows([record], Sorted(positions.contiguous(), edges), members, count)
    return out.view(tensor.dtype).view(*tensor.shape[:axis], count, *tensor.shape[axis + 1 :])


def _pad(table: Problem, rows: Sorted, batch: Batch) -> Problem:
    sources = table.X, table.y, *([table.weights] if batch.padded or table.weights is not None else [])
    (X, y, *weights), records = zip(*(_columns(t, len(batch.members), batch.length) for t in sources), strict=True)
    _copy_rows(records, rows, batch.members, batch.length)
    return batch.problem(table, X, y, weights[0] if weights else None)


def _columns(source: Tensor | None, count: int, length: int) -> tuple[Tensor, ctypes.Structure]:
    """A new batch of floats for the rows of `source`, or for ones, and the record of the two."""
    from ..groups.padding import ColumnsRecord

    single = source is None or source.dtype in HALF_OR_SINGLE or source.dtype is torch.bool
    dtype, width = torch.float32 if single else torch.float64, 1 if source is None else source.shape[1]
    out = on_huge_pages(torch.empty(count, length, width, dtype=dtype, device=CPU))
    if source is None:
        return out, ColumnsRecord(0, 0, 0, 1, 0, 0, out.data_ptr(), dtype.itemsize)
    steps, copy = (step * source.itemsize for step in source.stride()), copy_for(source.dtype, dtype).address
    same = source.dtype is dtype
    return out, ColumnsRecord(source.data_ptr(), *steps, width, copy, same, out.data_ptr(), dtype.itemsize)


def _copy_rows(records: Sequence[ctypes.Structure], rows: Sorted, members: Tensor, length: int) -> None:
    from ..groups.padding import PaddingRecord

    total, cost = len(members) * length, PAD_COST * (sum(record.columns for record in records) + 4)
    step = task_size(total, cost) if cost * total > 2 * routing.THREAD_COST else total + 1
    job = PaddingRecord(*records, members=members.data_ptr(), count=len(members), length=length, run=step)
    job.order, job.edges = rows.order.data_ptr(), rows.edges.data_ptr()
    run("groups.padding.pad_groups", job, max(1, -(-total // step)), cost * step, 0)
