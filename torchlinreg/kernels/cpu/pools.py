"""The kernel that turns pools of few features into packed triangles. See `solvers.pooling.to_triangle`."""

import ctypes
import math
from typing import Annotated, Any

from .simd.job import UNSETTLED_COUNT, integer_fields, record_type
from .simd.stage import stage
from .simd.vector import Vectors, doubles, fetch_add, integers


class PoolsRecord(ctypes.Structure):
    """`pools` is (count, size), and is overwritten. The diagonal grows by the share `noise`."""

    _fields_ = [*integer_fields("failed count task_size features width size pools"), ("noise", ctypes.c_double)]


Pools = Annotated[Any, record_type(PoolsRecord)]


@stage
def factor_pools(job: Pools, unused: Vectors, task: int, fresh: bool) -> None:
    """Cholesky, line by line. A column without any spread gets zeros."""
    width = job.width
    for problem in range(task * job.task_size, min((task + 1) * job.task_size, job.count)):
        R = doubles(job.pools) + (problem * job.size + width)
        for j in range(job.features):
            line = R + j * width
            spread = line[j] > 0.0
            line[j] += line[j] * job.noise
            for i in range(j):
                above = R + i * width
                above[j] = share = above[j] if spread else 0.0
                for c in range(j, width):
                    line[c] -= share * above[c]
            if spread and not line[j] > 0.0:
                fetch_add(integers(job) + UNSETTLED_COUNT, 1)
                return
            scale = 1 / math.sqrt(line[j]) if spread else 0.0
            for c in range(j, width):
                line[c] *= scale
