"""Launch the kernels that sort rows by group and pad the groups."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ....inputs.containers import HALF_OR_SINGLE
from ....problem import Problem
from ....problem.groups import Batch, Sorted, plan_batches
from ....runtime import threads
from ....runtime.devices import CPU
from ....runtime.pages import on_huge_pages
from ... import routing
from ..simd.copying import copy_for
from .schedule import run, task_size

# What one row costs the sort, and one number the padding, in the units of `routing`.
SORT_COST, PAD_COST = 10, 3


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


def _pad(table: Problem, rows: Sorted, batch: Batch) -> Problem:
    from ..groups.padding import ColumnsRecord, PaddingRecord

    members, length, count = batch.members, batch.length, batch.members.shape[0]

    def columns(source: Tensor | None) -> tuple[Tensor, ColumnsRecord]:
        single = source is None or source.dtype in HALF_OR_SINGLE or source.dtype is torch.bool
        dtype, width = torch.float32 if single else torch.float64, 1 if source is None else source.shape[1]
        out = on_huge_pages(torch.empty(count, length, width, dtype=dtype, device=CPU))
        if source is None:
            return out, ColumnsRecord(0, 0, 0, 1, 0, 0, out.data_ptr(), dtype.itemsize)
        (row_step, column_step), item, copy = source.stride(), source.itemsize, copy_for(source.dtype, dtype).address
        steps = row_step * item, column_step * item
        return out, ColumnsRecord(
            source.data_ptr(), *steps, width, copy, source.dtype is dtype, out.data_ptr(), dtype.itemsize
        )

    (X, x_record), (y, y_record) = columns(table.X), columns(table.y)
    weights, record = columns(table.weights) if batch.padded or table.weights is not None else (None, ColumnsRecord())
    cost = PAD_COST * (table.features + table.targets + 4)
    step = task_size(count * length, cost) if cost * count * length > 2 * routing.THREAD_COST else count * length + 1
    job = PaddingRecord(x_record, y_record, record, *(t.data_ptr() for t in (*rows, members)), count, length, step)
    run("groups.padding.pad_groups", job, max(1, -(-count * length // step)), cost * step, 0)
    return batch.problem(table, X, y, weights)
